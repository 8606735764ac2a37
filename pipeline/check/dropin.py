"""The check of the dropin layout, as jobs. torch is imported only inside the workers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.check import measures, verdict
from pipeline.check.layout import HOST, LayoutCheck, Replies
from pipeline.check.measures import rounded
from pipeline.check.passage import CHAT_TOKENS, Passage, write_passage
from pipeline.check.selftest import write_self_test
from pipeline.costs import PROCESS_BYTES
from pipeline.errors import BadInput
from pipeline.files.atomic import scratch
from pipeline.graph.ir import Array
from pipeline.jobs.graph import Cost, Job
from pipeline.jobs.workers import Crashed, Workers, time_limit
from pipeline.layouts.dropin.driver import fewest_rows
from pipeline.layouts.dropin.model import LOGITS
from pipeline.mnn.branches import Simulation, engine_feeds
from pipeline.mnn.configs import Configs
from pipeline.mnn.download import read_download
from pipeline.mnn.driver import Driver
from pipeline.mnn.program import Program, for_wheel
from pipeline.mnn.runtime import open_llm
from pipeline.mnn.simulate import Call, Feeds, cut_into_chunks
from pipeline.settings import DROPIN, Limits
from pipeline.spec import CpuModel, PackSpec

# The CPU branch reads a prompt of up to this many tokens, and then some one at a time.
SHORT_PROMPT, SINGLE_TOKENS = 8, 3
MOST_TOKENS = 4096
# A stretch treats every token alike, so a longer prompt than one usual chunk would show nothing new.
PROMPT_TOKENS, REPLY_TOKENS = 128, 64


def _chat(configs: Configs, vocabulary: int, work: Path) -> Passage:
    passage = write_passage(configs, vocabulary, PROMPT_TOKENS + REPLY_TOKENS, PROMPT_TOKENS * 4 // 3, work)
    return replace(passage, reply=REPLY_TOKENS)


def check_stretches(spec: PackSpec, driver: Driver, limits: Limits, out: Path, work: Path) -> dict[str, Any]:
    """A job."""
    from pipeline.check.stretches import StretchCheck

    passage = _chat(spec.configs, spec.model.vocabulary, work)
    return StretchCheck(spec, driver, limits, passage, work).run(out)


def choose_samples(spec: PackSpec, driver: Driver, limits: Limits, out: Path, work: Path) -> dict[str, Any]:
    """A job."""
    from pipeline.check.samples import write_samples

    passage = _chat(spec.configs, spec.model.vocabulary, work)
    parts = write_samples(spec, driver, limits, passage.tokens[: passage.prompt], out, work)
    return {"samples": [part.index for part in parts]}


def check_cpu_branch(
    cpu: CpuModel, vocabulary: int, chunks: tuple[int, ...], driver: Driver, out: Path, work: Path
) -> dict[str, Any]:
    """A job: MNN's engine must give the same logits, bit for bit, with the driver as with the CPU model."""
    configs, prompt = read_download(cpu.folder).configs, min(SHORT_PROMPT, fewest_rows(chunks) - 1)
    tokens = np.random.default_rng(0).integers(vocabulary, size=prompt + SINGLE_TOKENS).tolist()
    turns = [tokens[:prompt], *([token] for token in tokens[prompt:])]

    wanted = _own_logits(configs, {}, turns, work)
    found = _logits(configs, driver.content, {"attention_mask": "float"}, turns, work)
    if found is None or not np.array_equal(found, wanted):
        finding = (
            "MNN cannot run a reply with it"
            if found is None
            else "a reply has other logits than the CPU model's"
        )
        raise verdict.failure(
            "llm.mnn", finding, "ops of the CPU model that were changed or miswired", verdict.AGAIN
        )
    return {"ran": True, "tokens": prompt + SINGLE_TOKENS}


def make_self_test(cpu: CpuModel, vocabulary: int, out: Path, work: Path) -> None:
    """A job: the CPU model in MNN, on the prompt that opens the host's passage."""
    configs = read_download(cpu.folder).configs
    passage = _chat(configs, vocabulary, work)
    tokens = passage.tokens[: passage.prompt]
    # With weights as stored, MNN rounds activations to 8 bits. A scale for each block makes that far finer.
    keys = {"dynamic_option": 2, "attention_mode": 8, "chunk": 0}
    write_self_test(out, tokens, _own_logits(configs, keys, [tokens], work)[0, -vocabulary:])


def _own_logits(configs: Configs, keys: dict[str, Any], turns: list[list[int]], work: Path) -> Array:
    if (logits := _logits(configs, configs.path("llm_model").read_bytes(), keys, turns, work)) is None:
        raise BadInput(f"MNN's own runtime cannot run {configs.folder}. Download the whole model again.")
    return logits


def _logits(
    configs: Configs, graph: bytes, keys: dict[str, Any], turns: list[list[int]], work: Path
) -> Array | None:
    """After each turn, or None if MNN crashes."""
    try:
        with scratch(work) as folder:
            arguments = (configs, for_wheel(graph), keys, turns, folder)
            return Workers("fork").run("MNN's CPU runtime", _forward, *arguments, time_limit=time_limit())
    except Crashed:
        return None


def _forward(
    configs: Configs, graph: bytes, keys: dict[str, Any], turns: list[list[int]], folder: Path
) -> Array:
    llm = open_llm(configs, graph, folder, memory="low", **keys)
    return np.stack([np.array(llm.forward(tokens).read(), np.float32).ravel() for tokens in turns])


@dataclass(frozen=True)
class DropinCheck(LayoutCheck):
    """MNN's own CPU is the reference, so it knows no family."""

    def config(self, spec: PackSpec, shipped: dict[str, Any]) -> dict[str, Any]:
        return {"chunk_limits": None, "npupack_layout": DROPIN}

    def require_driver(self, spec: PackSpec, driver: Driver, shown_as: str) -> None:
        """It has no tables of its own."""

    def jobs(self, spec: PackSpec, driver: Driver, limits: Limits) -> dict[str, Job]:
        weights, vocabulary = spec.model.layer_weights, spec.model.vocabulary
        largest = max(part.weights for part in spec.parts)
        on_host = Cost(2 + weights * 3e-8, PROCESS_BYTES + 12 * largest + 4000 * vocabulary)
        in_mnn = Cost(1 + weights * 5e-9, PROCESS_BYTES + 2 * spec.configs.path("llm_weight").stat().st_size)
        # Not the whole spec, which a calibration changes: this job runs beside that, and only once.
        branch = (spec.cpu, vocabulary, spec.settings.chunks, driver)
        return {
            HOST: Job("check", "checking on the host", check_stretches, (spec, driver, limits), on_host),
            "mnn": Job("check", "checking the CPU branch in MNN", check_cpu_branch, branch, in_mnn),
        }

    def sampling(self, spec: PackSpec, driver: Driver, limits: Limits) -> Job:
        memory = PROCESS_BYTES + 4 * max(part.weights for part in spec.parts)
        cost = Cost(1 + spec.model.layer_weights * 8e-9, memory)
        return Job("check", "choosing what to emulate", choose_samples, (spec, driver, limits), cost)

    def self_test(self, spec: PackSpec) -> Job:
        memory = PROCESS_BYTES + int(1.3 * spec.configs.path("llm_weight").stat().st_size)
        cost = Cost(1 + spec.model.layer_weights * 5e-9, memory)
        return Job(
            "selftest", "making the self-test", make_self_test, (spec.cpu, spec.model.vocabulary), cost
        )

    def summary(self, results: dict[str, Any]) -> dict[str, Any]:
        in_mnn = {**results["mnn"], "error": results[HOST]["reader_error"], "cpu_branch_exact": True}
        return super().summary({**results, "mnn": in_mnn})

    def calls(
        self, spec: PackSpec, prompt: int | None, out: Path, work: Path
    ) -> tuple[list[int], list[Call]]:
        """A prompt of a chunk and a quarter."""
        chunks = spec.settings.chunks
        prompt = prompt or chunks[0] + max(2, chunks[0] // 4)
        if not fewest_rows(chunks) <= prompt <= MOST_TOKENS:
            raise BadInput(
                f"--tokens is {prompt}. Give {fewest_rows(chunks)} to {MOST_TOKENS}: the pack leaves a "
                "shorter prompt to the CPU, and a longer one shows nothing new."
            )
        tokens = write_passage(
            spec.configs, spec.model.vocabulary, max(prompt, CHAT_TOKENS), CHAT_TOKENS, work
        ).tokens
        sizes = chunks if prompt <= chunks[0] else chunks[:1]
        return tokens[:prompt], cut_into_chunks([spec.model.embed(tokens[:prompt])], sizes)

    def compare(
        self,
        spec: PackSpec,
        limits: Limits,
        tokens: list[int],
        calls: list[Call],
        outputs: list[Feeds],
        *folders: Path,
    ) -> dict[str, Any]:
        """The logits of the prompt's last tokens, against those of the CPU model's own graph."""

        configs = spec.configs
        own = Simulation(
            Program.read(configs.path("llm_model").read_bytes()), configs.path("llm_weight"), folders[-1]
        )
        found = outputs[0][LOGITS].reshape(-1, spec.model.vocabulary)
        feeds = engine_feeds(configs, spec.model.embed(tokens), logits=len(found))
        wanted = own.drive([feeds], lambda *_: [], [LOGITS])[0][LOGITS].reshape(found.shape)
        kl = float(measures.kl_divergence(found, wanted).mean())
        if kl > limits.kl:
            finding = f"the driven pack's KL divergence from the CPU model is {kl:.2g}"
            raise verdict.failure(
                "the logits", finding, "llm.mnn, or a binary that is not this CPU model's", verdict.AGAIN
            )
        figures = {
            "kl": kl,
            "top1": measures.top1_agreement(found, wanted),
            "largest_logit_error": float(np.abs(found - wanted).max()),
        }
        return {"logit_rows": len(found), **{name: rounded(value) for name, value in figures.items()}}

    def replies(
        self, spec: PackSpec, driver: Driver, limits: Limits, prompt: list[int], count: int, work: Path
    ) -> Replies:
        from pipeline.check.side_by_side import greedy_replies

        return greedy_replies(spec, driver, limits, prompt, count, work)
