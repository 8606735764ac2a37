"""The check's fixed work: its tokens, the chunks that they run in, and their positions."""

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np

from pipeline.costs import TILE_ROWS
from pipeline.files.paths import PASSAGE
from pipeline.graph.ir import Array
from pipeline.mnn.configs import Configs
from pipeline.mnn.tokenizer import ChatTokenizer, with_tokenizer
from pipeline.settings import Settings

TOKENS = 512
# The passage opens with a chat of up to this many tokens, of which a quarter are the reply.
CHAT_TOKENS = 256
REQUEST = "Continue this text.\n\n"
# Above this many weights in a part, the two costliest comparisons take only some rows of a chunk.
LARGE_PART = 20_000_000


@dataclass(frozen=True)
class Passage:
    """The first `prompt` tokens are a whole prompt in the model's chat template. `reply` more answer it."""

    tokens: list[int]
    prompt: int
    reply: int


def write_passage(configs: Configs, vocabulary: int, count: int, chat: int, work: Path) -> Passage:
    """`count` tokens by the CPU model's own tokenizer, of which the chat takes at most `chat`."""
    return with_tokenizer(configs, vocabulary, work, _write_passage, count, min(chat, CHAT_TOKENS))


def _write_passage(tokenizer: ChatTokenizer, count: int, chat: int) -> Passage:
    text, reply = REQUEST + PASSAGE.read_text(encoding="utf-8"), max(1, chat // 4)
    prompt, taken = tokenizer.fit_prompt(text, chat - reply)
    rest = tokenizer.encode(text[max(taken, len(REQUEST)) :].lstrip(), alone=False)
    return Passage(prompt + np.resize(rest, count - len(prompt)).tolist(), len(prompt), reply)


@dataclass(frozen=True)
class PassageStep:
    """`count` tokens from the passage's token `first`, at `position` and on, in a chunk of `rows`."""

    first: int
    count: int
    rows: int
    position: int

    @property
    def tokens(self) -> slice:
        return slice(self.first, self.first + self.count)


def plan_steps(settings: Settings) -> list[PassageStep]:
    """About 512 tokens in the largest chunks, and a chunk of each size in each tier, after a history.

    The chat stands at the start. Then the positions jump, and the last chunks end on the history's last
    slot, so that the run meets the largest positions and distances without the cost of filling the history.
    """
    (largest, *others), steps = settings.chunks, list[PassageStep]()

    def add(rows: int, count: int | None = None, position: int = 0) -> None:
        first, end = (
            (steps[-1].first + steps[-1].count, steps[-1].position + steps[-1].count) if steps else (0, 0)
        )
        steps.append(PassageStep(first, count or rows, rows, max(end, position)))

    def end() -> int:
        return steps[-1].position + steps[-1].count

    def go_on_with_the_chat(before: int) -> None:
        while end() < CHAT_TOKENS and end() + largest <= before:
            add(largest)

    room = settings.history - sum(others)
    # Where two whole chunks do not fit, the first is padded, so that the second still meets a history.
    add(largest, min(largest, max(room - largest, -(-largest // 16))))
    for tier in settings.tiers[:-1]:
        known, start = len(steps), tier - sum(settings.chunks[:-1])
        go_on_with_the_chat(start)
        met = len(steps) > known and tier == settings.tiers[0]
        for rows in settings.chunks[met:]:
            add(rows, position=start if end() >= CHAT_TOKENS else 0)
    go_on_with_the_chat(room - largest)
    done = sum(step.rows == largest for step in steps)
    more = max(1, min(-(-TOKENS // largest) - done, (room - end()) // largest))
    for _ in range(more):
        add(largest, min(largest, room - end()), room - more * largest)
    for rows in others:
        add(rows)
    return steps


def positions_of(steps: list[PassageStep]) -> Array:
    """Each token's position."""
    return np.concatenate([np.arange(step.position, step.position + step.count) for step in steps])


def unbroken(steps: list[PassageStep]) -> int:
    """How many tokens come before the first jump."""
    return sum(step.count for step in takewhile(lambda step: step.first == step.position, steps))


def chosen_rows(weights: int, rows: int) -> Array:
    """All rows of a chunk, or for a large part some in every tile and at every place within a tile."""
    tiles = rows // TILE_ROWS
    if weights <= LARGE_PART or tiles < 2:
        return np.arange(rows)
    tile, place = np.divmod(np.arange(rows), TILE_ROWS)
    return np.flatnonzero((place % tiles == tile) | (tile == tiles))
