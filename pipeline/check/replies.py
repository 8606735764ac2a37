"""Do replies get worse? The user's own prompts, answered greedily with the pack and without it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.check.layout import HOST, LayoutCheck, Replies
from pipeline.check.measures import rounded
from pipeline.errors import BadInput
from pipeline.jobs.graph import Cost, Job
from pipeline.mnn.driver import Driver
from pipeline.mnn.tokenizer import ChatTokenizer, with_tokenizer
from pipeline.settings import Limits
from pipeline.spec import PackSpec

REPLY_TOKENS = 32
MAX_BYTES, MAX_PROMPTS = 1 << 20, 16
SEPARATOR = re.compile(r"^---[ \t]*$", re.MULTILINE)


def read_prompts(path: Path) -> list[str]:
    """A text file's prompts, which lines of three dashes separate."""
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is larger than the limit of 1 MiB for prompts. Shorten it.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.")
    prompts = [prompt.strip() for prompt in SEPARATOR.split(text) if prompt.strip()]
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise BadInput(
            f"{path} holds {len(prompts)} prompts. Give from 1 to {MAX_PROMPTS}, with a line of three "
            "dashes between two."
        )
    return prompts


def reply_jobs(
    check: LayoutCheck, spec: PackSpec, driver: Driver, limits: Limits, prompts: Sequence[str]
) -> list[Job]:
    weights = sum(part.weights for part in spec.parts)
    cost = Cost(5 + weights * 1e-7, check.jobs(spec, driver, limits)[HOST].cost.memory * 2)
    return [
        Job("check", f"answering prompt {number}", answer, (check, spec, driver, limits, prompt), cost)
        for number, prompt in enumerate(prompts, 1)
    ]


def answer(
    check: LayoutCheck, spec: PackSpec, driver: Driver, limits: Limits, text: str, out: Path, work: Path
) -> dict[str, Any]:
    """A job. A prompt that is longer than the history is cut at the end of its text."""
    tokenizer = (spec.configs, spec.model.embedding.rows, work)
    prompt, taken = with_tokenizer(*tokenizer, ChatTokenizer.fit_prompt, text, spec.settings.history)
    replies = check.replies(spec, driver, limits, prompt, REPLY_TOKENS, work)
    return {
        "prompt": text[:taken],
        "prompt_tokens": len(prompt),
        "cut": taken < len(text),
        **with_tokenizer(*tokenizer, _in_words, replies),
    }


def _in_words(tokenizer: ChatTokenizer, replies: Replies) -> dict[str, Any]:
    """Each reply ends at its stop token, and so do the figures."""

    def length(tokens: list[int]) -> int:
        return next((index for index, token in enumerate(tokens) if tokenizer.is_stop(token)), len(tokens))

    alone, with_pack = (tokens[: length(tokens)] for tokens in (replies.alone, replies.with_pack))
    chosen = slice(len(alone) + 1)
    return {
        "reply_tokens": len(replies.kl[chosen]),
        "kl": rounded(float(np.mean(replies.kl[chosen]))),
        "top1": rounded(float(np.mean(replies.same[chosen]))),
        "identical": alone == with_pack,
        "cpu_alone": tokenizer.decode(alone),
        "with_pack": tokenizer.decode(with_pack),
    }
