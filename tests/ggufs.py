"""Tiny GGUF files, laid out as llama.cpp's converter lays them out, and what MNN makes of a tokenizer."""

import json

import gguf
import numpy as np
from transformers import AutoModelForCausalLM

from pipeline.jobs.workers import Workers
from pipeline.mnn import runtime
from pipeline.mnn.model import read_model

TEXTS = [
    "In 2024, 1234567 x 3.14 = 12",
    "café naïve Ångström e\u0301 日本語 😀",
    "<|im_start|>user\nHi<|im_end|>\n<|endoftext|>",
    "  it's\n\n\tthe end   ",
]


def write_gguf(checkpoint, file, kind="F32", *, metadata=None, tensors=None):
    """`metadata` (keys without the family) and `tensors` add or replace entries; None removes one."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    config = model.config
    writer = gguf.GGUFWriter(file, config.model_type)
    for key, value in (_shape(config) | _vocabulary(checkpoint, config) | (metadata or {})).items():
        own = key if key.startswith(("tokenizer.", "general.", "split.")) else f"{config.model_type}.{key}"
        if value is not None:
            writer.add_key_value(own, value, gguf.GGUFValueType.get_type(value))
    for name, weight in (_tensors(model) | (tensors or {})).items():
        if weight is not None:
            stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
            writer.add_tensor(name, gguf.quantize(weight.astype(np.float32), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _shape(config):
    rope = config.rope_parameters
    linear = rope["rope_type"] == "linear"
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.scaling.type": "linear" if linear else None,
        "rope.scaling.factor": rope["factor"] if linear else None,
    }


def _vocabulary(checkpoint, config):
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_text())
    settings = json.loads((checkpoint / "tokenizer_config.json").read_text())
    tokens = [f"[PAD{index}]" for index in range(config.vocab_size)]
    kinds = [gguf.TokenType.UNUSED] * len(tokens)
    for token, index in tokenizer["model"]["vocab"].items():
        tokens[index], kinds[index] = token, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], kinds[added["id"]] = added["content"], kind
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokenizer["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": tokens.index(settings["eos_token"]),
        "tokenizer.ggml.bos_token_id": settings["bos_token"] and tokens.index(settings["bos_token"]),
        "tokenizer.chat_template": settings["chat_template"],
    }


def _tensors(model):
    config = model.config
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    tensors = {}
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if config.model_type == "llama" and ("q_proj" in name or "k_proj" in name):
            # llama.cpp rotates neighbouring pairs, where Transformers pairs the two halves of a head.
            weight = weight[
                np.arange(len(weight)).reshape(-1, 2, config.head_dim // 2).swapaxes(1, 2).ravel()
            ]
        tensors[names.get_name(name, (".weight", ".bias"))] = weight
    if config.rope_parameters["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq.numpy()
        plain = config.rope_parameters["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = np.maximum(plain / scaled, 1)
    return tensors


def _encode(model, folder, texts):
    llm = runtime.open_llm(model.configs, runtime.NO_GRAPH, folder)
    return [llm.tokenizer_encode(text) for text in texts]


def mnn_tokenizer(export, texts=TEXTS):
    """What a phone would get from an exported model: token ids, stop tokens and the chat template."""
    model, folder = read_model(export), export.with_name(f"{export.name}-run")
    folder.mkdir()
    _, counts, ids, _ = (export / "tokenizer.mtok").read_bytes().split(b"\n", 3)
    special, stops, _ = map(int, counts.split())
    return {
        "ids": Workers("fork").run("MNN's tokenizer", _encode, model, folder, texts),
        "stops": sorted(map(int, ids.split()[special : special + stops])),
        "template": model.configs.get("jinja"),
    }
