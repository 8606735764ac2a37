"""The text that both runs continue."""

from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.paths import PASSAGE

CUE_WORDS = 8
SHORTEST = 4 * CUE_WORDS


def passage_words() -> list[str]:
    """The words of the passage that ships with npupack."""
    return PASSAGE.read_text(encoding="utf-8").split()


def recall_prompt(words: list[str]) -> str:
    """A text, then its opening again.

    A model finishes that sentence, some ten tokens, by copying from the far end of its history. A wrong
    history changes those tokens and rounding does not; in free writing, rounding alone parts two replies.
    """
    return " ".join(words + words[:CUE_WORDS])


def read_prompt(path: Path) -> str:
    """The user's text as one line, since llm_demo takes each line for a prompt of its own."""
    try:
        line = " ".join(path.read_text(encoding="utf-8-sig").split())
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save the prompt as UTF-8.") from None
    if not line:
        raise BadInput(f"{path} is empty. Write a prompt in it, or leave out --prompt.")
    # llm_demo skips a line that starts with #.
    return f" {line}" if line.startswith("#") else line
