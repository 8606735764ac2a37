"""The tokenizer files of the checkpoint that a GGUF file was made from, rebuilt from its metadata."""

from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.integrations.gguf.gguf_tokenizer_mapping import (
    GGUF_PRE_TOKENIZER_SPLITS,
    convert_gguf_tokenizer,
    get_gguf_tokenizer,
)

from pipeline.errors import BadInput
from pipeline.files.documents import dump_json

ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED)
NORMALIZED_TO_NFC = ("qwen2", "deepseek-r1-qwen")
# These take a word that is in the vocabulary whole, and start with BOS unless the file says otherwise.
LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "midm-2.0", "lfm2", "tekken", "pixtral")
# A file holds only a name for its way of cutting text into words. Each way is a series of patterns, and
# then perhaps GPT-2's own.
DIGIT, GPT2, CJK = r"\p{N}", "gpt-2", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
NOT_PUNCTUATION = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
PRE_TOKENIZERS: dict[str, tuple[str, ...]] = {
    **{name: (pattern,) for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()},
    **dict.fromkeys(("stablelm2", "hunyuan", "solar-open"), (GGUF_PRE_TOKENIZER_SPLITS["qwen2"],)),
    **dict.fromkeys(("gpt-2", "phi-2", "mpt", "olmo", "jais", "trillion", "gigachat", "mellum"), (GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact", "command-r", "exaone", "minerva-7b"), (DIGIT, GPT2)),
    **dict.fromkeys(("poro-chat", "bloom", "gpt3-finnish"), (NOT_PUNCTUATION,)),
    "viking": (NOT_PUNCTUATION, DIGIT),
    "deepseek-coder": (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, DIGIT),
}
STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id", "eos_token_ids")
# llama.cpp stops at these by their names, so a file need not say so.
TURN_ENDS = ("<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")
TEMPLATE_KEY = "tokenizer.chat_template"


def write_tokenizer(file: Path, folder: Path, metadata: dict[str, Any]) -> None:
    """tokenizer.json, tokenizer_config.json, and generation_config.json for the stop ids."""
    try:
        family, parts, config = get_gguf_tokenizer(str(file))
        byte_level = parts["tokenizer_type"] == "gpt2"
        tokenizer = _byte_level(parts) if byte_level else _sentencepiece(family, parts)
    except Exception as error:  # The tokenizers library raises nothing narrower.
        raise BadInput(f"{file} holds a damaged tokenizer ({error!r:.200}). Download it again.") from None
    with_bos = config.pop("add_bos_token", parts.get("pre_tokenizer_type") in LIKE_LLAMA3)
    config.pop("add_eos_token", None)
    if with_bos and config["bos_token"]:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="bos $A",
            special_tokens=[{"id": "bos", "ids": [parts["bos_token_id"]], "tokens": [config["bos_token"]]}],
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    # The default template has the plain key, and each other one has its name after it.
    if templates := [key for key in metadata if f"{key}.".startswith(f"{TEMPLATE_KEY}.")]:
        config["chat_template"] = metadata[min(templates)]
    (folder / "tokenizer_config.json").write_bytes(
        dump_json(config | {"tokenizer_class": "TokenizersBackend"})
    )
    named = [metadata.get(f"tokenizer.ggml.{key}", []) for key in STOP_KEYS]
    stops = [each for value in named for each in (value if isinstance(value, list) else [value])]
    ends = (tokenizer.token_to_id(end) for end in TURN_ENDS if end in str(config.get("chat_template")))
    stops += [each for each in ends if each is not None]
    (folder / "generation_config.json").write_bytes(dump_json({"eos_token_id": stops}))


def _byte_level(parts: dict[str, Any]) -> Any:
    """Transformers' version loses special tokens outside Latin-1 (DeepSeek's), NFC and SmolLM's digits."""
    tokens, kinds, words = parts["tokens"], parts["token_type"], parts["pre_tokenizer_type"]
    # The list ends with the added tokens, and then fillers for the spare rows of the embedding.
    end = len(tokens)
    for trailing in ((TokenType.UNUSED,), ADDED):
        while kinds[end - 1] in trailing:
            end -= 1
    merges = [tuple(merge.split(" ")) for merge in parts["merges"]]
    vocabulary = {token: index for index, token in enumerate(tokens[:end])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=words in LIKE_LLAMA3))
    tokenizer.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind == TokenType.CONTROL)
            for token, kind in zip(tokens, kinds, strict=True)
            if kind in ADDED
        ]
    )
    if words in NORMALIZED_TO_NFC:
        tokenizer.normalizer = normalizers.NFC()
    patterns = PRE_TOKENIZERS[words]
    steps: list[Any] = [pre_tokenizers.Split(Regex(each), "isolated") for each in patterns if each != GPT2]
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=GPT2 in patterns)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(family: str, parts: dict[str, Any]) -> Any:
    """For Llama 2's kind, spaces are marked as in its own tokenizer.json, and as llama.cpp does."""
    tokenizer, _ = convert_gguf_tokenizer(family, parts)
    if parts["tokenizer_type"] != "llama":
        return tokenizer
    prefix: list[Any] = [normalizers.Prepend("▁")] if parts.get("add_prefix_space", True) else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None
    return tokenizer
