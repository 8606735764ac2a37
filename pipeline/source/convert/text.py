"""How a checkpoint reads and writes text, as Transformers has it: tokenizer, chat template and stop ids."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from transformers import AutoConfig, AutoTokenizer, TokenizersBackend

from pipeline.errors import BadInput
from pipeline.files.documents import read_json
from pipeline.source.convert.loading import one_line
from pipeline.source.convert.template import Rewriting, parse_template

# Some releases of Llama 3 and Gemma end a turn with these, and name them in no config.
TURN_ENDS = ("<|eot_id|>", "<end_of_turn>", "<turn|>")
# Transformers makes up special tokens that a tokenizer's files do not name.
TOKEN_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


@dataclass(frozen=True)
class SourceText:
    """`vocabulary` counts the embedding's rows. Tokens beyond it are ones that no text needs."""

    tokenizer: Any
    template: str | None
    stop_ids: list[int]
    vocabulary: int

    @property
    def start_ids(self) -> list[int]:
        """What MNN puts before every text. A chat starts with what its template writes, and nothing more."""
        whole, plain = (self.tokenizer.encode("A", add_special_tokens=add) for add in (True, False))
        return [] if self.template or not plain else whole[: whole.index(plain[0])]

    def templates(self) -> tuple[dict[str, str | None], list[str]]:
        """The forms of the template to try in MNN, the likelier first, and what MNN lacks even so."""
        if not self.template:
            return {"none": None}, []
        named = {key: value for key, value in self.tokenizer.special_tokens_map.items() if type(value) is str}
        rewriting = Rewriting(self.template, named | {"tools": None, "documents": None})
        forms = [("kept", self.template), ("rewritten", rewriting.text)]
        return dict(forms[::-1] if rewriting.mended else forms), sorted(rewriting.lacking)

    def jinja(self, template: str) -> dict[str, str]:
        """The `jinja` entry of llm_config.json."""
        marks = {"bos": self.tokenizer.bos_token, "eos": self.tokenizer.eos_token}
        return {"chat_template": template} | {key: mark for key, mark in marks.items() if mark}


def read_text(checkpoint: Path, shown_as: Path) -> SourceText:
    config = AutoConfig.from_pretrained(checkpoint)
    tokenizer = _load_tokenizer(checkpoint, shown_as)
    template = _template(tokenizer, checkpoint, shown_as)
    stops = _stop_ids(tokenizer, template or "", config, checkpoint, shown_as)
    text = SourceText(tokenizer, template, stops, config.get_text_config().vocab_size)
    _require_rows(text, checkpoint, shown_as)
    return text


def _load_tokenizer(checkpoint: Path, shown_as: Path) -> Any:
    # Otherwise tiktoken leaves a copy of each vocabulary in the system's temporary folder.
    os.environ["TIKTOKEN_CACHE_DIR"] = ""
    try:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        # A family's class puts its own steps in place of the file's, even over another kind of vocabulary.
        if not hasattr(tokenizer, "backend_tokenizer") or (
            (checkpoint / "tokenizer.json").exists()
            and "to a" not in tokenizer.decode(tokenizer.encode("to a"))
        ):
            tokenizer = TokenizersBackend.from_pretrained(checkpoint)
        if not tokenizer.encode("to a", add_special_tokens=False):
            raise ValueError("it has no vocabulary")
    except Exception as error:
        raise BadInput(
            f"Transformers cannot load the tokenizer of {shown_as}: {one_line(error)}. "
            "Download the whole model again, with its tokenizer.json."
        ) from None
    return tokenizer


def _template(tokenizer: Any, checkpoint: Path, shown_as: Path) -> str | None:
    """Of several named templates, MNN gets the default one."""
    template = tokenizer.chat_template
    if not template and (of_processor := checkpoint / "chat_template.json").exists():
        template = read_json(of_processor).get("chat_template")
    if template and isinstance(template, dict):
        template = template.get("default") or template[min(template)]
    try:
        parse_template(template or "")
    except (jinja2.TemplateError, TypeError, RecursionError) as error:
        raise BadInput(f"The chat template of {shown_as} is not valid Jinja ({error}). Correct it.") from None
    return template or None


def _stop_ids(tokenizer: Any, template: str, config: Any, checkpoint: Path, shown_as: Path) -> list[int]:
    """Those on which Transformers' `generate` stops, and the tokenizer's own."""
    file = checkpoint / "generation_config.json"
    generation = read_json(file) if file.exists() else {}
    sources = (generation, vars(config), vars(config.get_text_config()))
    named: Any = next((each["eos_token_id"] for each in sources if each.get("eos_token_id") is not None), [])
    ids = [*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id]
    ids += [
        number
        for token, number in tokenizer.get_added_vocab().items()
        if token in TURN_ENDS and token in template
    ]
    strings = generation.get("stop_strings") or []
    for string in strings if isinstance(strings, list) else [strings]:
        if len(found := tokenizer.encode(str(string), add_special_tokens=False)) != 1:
            raise BadInput(
                f"{shown_as / file.name} stops a reply at the text {string!r}, and MNN stops only at single "
                "tokens. Remove it from stop_strings, and have the app look for it."
            )
        ids += found
    if odd := [each for each in ids if each is not None and (type(each) is not int or each < 0)]:
        raise BadInput(f"{shown_as} gives {odd[0]!r} as an eos_token_id, which is no token's id. Correct it.")
    return sorted({each for each in ids if each is not None})


def _require_rows(text: SourceText, checkpoint: Path, shown_as: Path) -> None:
    """MNN would read the embedding of a larger id from beyond the table."""
    tokenizer, tokens = text.tokenizer, text.tokenizer.get_vocab()
    if (file := checkpoint / TOKEN_FILES[0]).exists():
        # Transformers passes over added tokens that tokenizer_config.json does not repeat.
        tokens |= {
            each["content"]: each["id"] for each in json.loads(file.read_bytes()).get("added_tokens", [])
        }
    beyond = {token: number for token, number in tokens.items() if number >= text.vocabulary}
    if beyond:
        files = "".join(
            path.read_text("utf-8") for name in TOKEN_FILES if (path := checkpoint / name).exists()
        )
        # Gemma 3's text models keep the image token of its vision models.
        pictures = getattr(tokenizer, "image_token", None), "<image_soft_token>"
        invented = [token for token in tokenizer.all_special_tokens if token.isascii() and token not in files]
        beyond = {token: number for token, number in beyond.items() if token not in (*pictures, *invented)}
    if (highest := max([*beyond.values(), *text.stop_ids], default=0)) >= text.vocabulary:
        raise BadInput(
            f"{shown_as} uses the token id {highest}, which has no embedding: its tokenizer has "
            f"{len(tokens)} tokens, and its vocab_size is {text.vocabulary}. Call resize_token_embeddings "
            "and save the model again, or use the tokenizer and the stop ids that it was trained with."
        )
