"""Do replies get worse? The user's own prompts, answered greedily with the pack and without it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.check.layout import HOST, LayoutCheck, Replies
from pipeline.check.measures import rounded
from pipeline.jobs.graph import Cost, Job
from pipeline.mnn.driver import Driver
from pipeline.mnn.tokenizer import ChatTokenizer, with_tokenizer
from pipeline.settings import Limits
from pipeline.spec import PackSpec

REPLY_TOKENS = 32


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
        "clipped_activations": replies.clipped["uint16"],
        "clipped_keys_and_values": replies.clipped["uint8"],
        "identical": alone == with_pack,
        "cpu_alone": tokenizer.decode(alone),
        "with_pack": tokenizer.decode(with_pack),
    }
