"""A CPU model's tokenizer and chat template, as MNN itself applies them."""

from bisect import bisect_right
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pipeline.errors import BadInput
from pipeline.files.atomic import scratch
from pipeline.files.paths import PASSAGE
from pipeline.jobs.workers import Crashed, Workers
from pipeline.mnn.configs import Configs
from pipeline.mnn.model import Model
from pipeline.mnn.runtime import NO_GRAPH, open_llm

T = TypeVar("T")
SECONDS = 120
# On average over a prompt, in characters. It spares MNN a text that is far too long.
LONGEST_TOKEN = 32


class ChatTokenizer:
    """Only for use inside `with_tokenizer`, since MNN crashes on a tokenizer that it cannot read."""

    def __init__(self, configs: Configs, vocabulary: int, folder: Path) -> None:
        self.configs, self.vocabulary, self.llm = configs, vocabulary, open_llm(configs, NO_GRAPH, folder)

    def encode(self, text: str, *, alone: bool = True) -> list[int]:
        """Unless the text stands `alone`, the tokens that open every text are left out."""
        tokens = list(self.llm.tokenizer_encode(text))
        if (text and not tokens) or not all(0 <= token < self.vocabulary for token in tokens):
            raise _damaged(self.configs)
        return tokens if alone else tokens[len(self.encode("")) :]

    def prompt(self, text: str) -> list[int]:
        """A user's first message in the chat template, up to where the reply begins."""
        plain = self.configs.get("prompt_template")
        if not self.configs.get("jinja") and isinstance(plain, str) and "%s" in plain:
            # The form of the older exporters.
            return self.encode(plain.replace("%s", text, 1))
        return self.encode(self.llm.apply_chat_template(text))

    def fit_prompt(self, text: str, room: int) -> tuple[list[int], int]:
        """The prompt of as many words as fit in `room` tokens, and how many characters they have."""
        if len(text) <= LONGEST_TOKEN * room and len(whole := self.prompt(text)) <= room:
            return whole, len(text)
        sizes = range(min(len(text), LONGEST_TOKEN * room))
        taken = max(0, bisect_right(sizes, room, key=lambda size: len(self.prompt(text[:size]))) - 1)
        word_end = text.rfind(" ", max(0, taken - 30), taken + 1)
        taken = taken if word_end < 0 else word_end
        return self.prompt(text[:taken])[-room:], taken

    def decode(self, tokens: list[int]) -> str:
        return b"".join(map(self._bytes_of, tokens)).decode(errors="replace")

    def _bytes_of(self, token: int) -> bytes:
        try:
            return self.llm.tokenizer_decode(token).encode()
        except UnicodeDecodeError as error:
            # A token may hold part of a character, which MNN's binding can give only in this way.
            return error.object

    def is_stop(self, token: int) -> bool:
        self.llm._c_obj.set_context({"current_token": token, "status": 0})
        return bool(self.llm.stoped())


def with_tokenizer(
    configs: Configs, vocabulary: int, work: Path, function: Callable[..., T], *args: Any
) -> T:
    """`function(tokenizer, *args)`, in a process of its own."""
    try:
        with scratch(work) as folder:
            return Workers("fork").run(
                "MNN's tokenizer",
                lambda: function(ChatTokenizer(configs, vocabulary, folder), *args),
                time_limit=SECONDS,
            )
    except Crashed:
        raise _damaged(configs) from None


def tokenize_passage(model: Model, work: Path) -> list[int]:
    """The built-in passage as plain text."""
    text = PASSAGE.read_text(encoding="utf-8")
    return with_tokenizer(model.configs, model.arch.vocabulary, work, ChatTokenizer.encode, text)


def _damaged(configs: Configs) -> BadInput:
    return BadInput(f"{configs.path('tokenizer_file')} is damaged or from another model. Download it again.")
