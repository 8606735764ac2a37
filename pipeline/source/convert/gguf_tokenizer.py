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
LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken")


def write_tokenizer(file: Path, folder: Path) -> None:
    """tokenizer.json and tokenizer_config.json, where llmexport looks for the chat template."""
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
    (folder / "tokenizer_config.json").write_bytes(
        dump_json(config | {"tokenizer_class": "TokenizersBackend"})
    )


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
    split = GGUF_PRE_TOKENIZER_SPLITS.get(words)
    steps: list[Any] = [pre_tokenizers.Split(Regex(split), "isolated")] if split else []
    steps += [pre_tokenizers.Digits(individual_digits=True)] if words == "smollm" else []
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(family: str, parts: dict[str, Any]) -> Any:
    """Llama 2's kind. Spaces are marked as in its own tokenizer.json, and as llama.cpp does."""
    tokenizer, _ = convert_gguf_tokenizer(family, parts)
    prefix: list[Any] = [normalizers.Prepend("▁")] if parts.get("add_prefix_space", True) else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None
    return tokenizer
