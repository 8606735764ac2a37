"""The check of the layouts that run whole layers, as jobs. torch is imported only inside the workers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.check import verdict
from pipeline.check.layout import HOST, LayoutCheck, Replies
from pipeline.check.passage import CHAT_TOKENS, plan_steps, positions_of, unbroken, write_passage
from pipeline.check.selftest import write_self_test
from pipeline.costs import PROCESS_BYTES
from pipeline.errors import BadInput
from pipeline.graph import interface
from pipeline.graph.rotary import rotary_tables
from pipeline.jobs.graph import Cost, Job
from pipeline.mnn.driver import Driver
from pipeline.mnn.model import read_model
from pipeline.mnn.net import read_blob
from pipeline.mnn.runtime import WINDOW_WEIGHTS
from pipeline.mnn.schema import OpType
from pipeline.mnn.simulate import Call, Feeds, cut_into_chunks
from pipeline.settings import HANDOFF, Limits
from pipeline.spec import CpuModel, PackSpec

SINGLE_TOKENS = 2


def check_on_host(spec: PackSpec, driver: Driver, limits: Limits, out: Path, work: Path) -> dict[str, Any]:
    """A job."""
    from pipeline.check.host import HostCheck

    steps = plan_steps(spec.settings)
    passage = write_passage(
        spec.configs, spec.model.arch.vocabulary, len(positions_of(steps)), unbroken(steps), work
    )
    return HostCheck(spec, driver, limits, passage).run(out)


def make_self_test(cpu: CpuModel, chat: int, out: Path, work: Path) -> None:
    """A job: the CPU model in float32, on the prompt that opens the host's passage."""
    from pipeline.check.reference import Reference

    model, states = read_model(cpu.folder), []
    passage = write_passage(model.configs, model.arch.vocabulary, chat, chat, work)
    tokens, reference = passage.tokens[: passage.prompt], Reference(model)
    hidden = model.embed(tokens)
    for layer in range(model.arch.layers):
        trace = reference.layer(layer, hidden, np.arange(len(tokens)))
        hidden = trace["hidden"]
        states += [trace["K"], trace["V"]]
    write_self_test(out, tokens, reference.logits(hidden[-1:])[0], states)


def check_reader(cpu: CpuModel, out: Path, work: Path) -> dict[str, Any]:
    """A job."""
    from pipeline.check.reader import compare_with_mnn

    return compare_with_mnn(read_model(cpu.folder), work)


@dataclass(frozen=True)
class DecoderCheck(LayoutCheck):
    """For `standalone` and `handoff`."""

    def config(self, spec: PackSpec, shipped: dict[str, Any]) -> dict[str, Any]:
        sizes, chunks = shipped.get("chunk_limits"), list(spec.settings.chunks)
        fits = (
            isinstance(sizes, list)
            and len(sizes) > 1
            and all(s in chunks for s in sizes)
            and {*sizes} == {*chunks}
        )
        own: dict[str, Any] = {"chunk_limits": sizes if fits else chunks * (2 if len(chunks) == 1 else 1)}
        if spec.settings.layout == HANDOFF:
            own |= {
                "hidden_states": True,
                "npupack_layout": HANDOFF,
                "npupack_history": spec.settings.history,
            }
        return own

    def require_driver(self, spec: PackSpec, driver: Driver, shown_as: str) -> None:
        """Every row of its tables, since the passage meets only some positions."""
        net, settings = driver.net, spec.settings
        wanted = rotary_tables(spec.model.frequencies, settings)
        for op in net.of_kind(OpType.GATHER):
            table = read_blob(net.producers[int(op.inputs[0])].params)
            if table.dtype == np.int32:
                if (
                    len(table) < settings.history
                    or not (np.isin(table, settings.tiers) & (table >= np.arange(len(table)))).all()
                ):
                    finding = "at some positions it chooses a tier that leaves out part of the history"
                    raise verdict.failure(shown_as, finding, "its table of tiers", verdict.AGAIN)
            elif not any(
                t.shape == table.shape and np.allclose(table, t, rtol=0, atol=1e-6) for t in wanted.values()
            ):
                finding = "its rotary tables are not those of the CPU model's frequencies"
                raise verdict.failure(
                    shown_as, finding, "a wrong rope theta, or angles in float16", verdict.AGAIN
                )

    def jobs(self, spec: PackSpec, driver: Driver, limits: Limits) -> dict[str, Job]:
        arch = spec.model.arch
        memory = PROCESS_BYTES + 8 * arch.layer_weights + arch.head_weights + 5000 * arch.vocabulary
        on_host = Cost(3 + arch.weights * 2e-8, memory)
        in_mnn = Cost(
            3 + arch.weights * 5e-9,
            PROCESS_BYTES + 4 * min(arch.weights, WINDOW_WEIGHTS) + 8 * arch.head_weights,
        )
        return {
            HOST: Job("check", "checking on the host", check_on_host, (spec, driver, limits), on_host),
            "mnn": Job("check", "checking against MNN's runtime", check_reader, (spec.cpu,), in_mnn),
        }

    def self_test(self, spec: PackSpec) -> Job | None:
        if spec.settings.layout != HANDOFF:
            return None
        arguments = (spec.cpu, min(CHAT_TOKENS, unbroken(plan_steps(spec.settings))))
        cost = Cost(3 + spec.model.arch.weights * 5e-9, 2 * PROCESS_BYTES)
        return Job("selftest", "making the self-test", make_self_test, arguments, cost)

    def calls(
        self, spec: PackSpec, prompt: int | None, out: Path, work: Path
    ) -> tuple[list[int], list[Call]]:
        """A prompt of a chunk and a quarter, and two single tokens if the pack writes replies."""
        chunks, history = spec.settings.chunks, spec.settings.history
        singles = (
            SINGLE_TOKENS
            if any(t.name == interface.LOGITS for t in spec.parts[-1].describe()[0].outputs)
            else 0
        )
        room = history - singles
        prompt = prompt or min(room, chunks[0] + max(2, chunks[0] // 4))
        if prompt > room:
            raise BadInput(
                f"--tokens {prompt} does not fit the pack's history of {history}. Give {room} or fewer."
            )
        tokens = write_passage(spec.configs, spec.model.arch.vocabulary, history, history, work).tokens[
            : prompt + singles
        ]
        return tokens, cut_into_chunks(np.split(spec.model.embed(tokens), range(prompt, len(tokens))), chunks)

    def compare(
        self,
        spec: PackSpec,
        limits: Limits,
        tokens: list[int],
        calls: list[Call],
        outputs: list[Feeds],
        *folders: Path,
    ) -> dict[str, Any]:
        from pipeline.check.answers import compare_answers

        return compare_answers(spec, limits, tokens, calls, outputs)

    def replies(
        self, spec: PackSpec, driver: Driver, limits: Limits, prompt: list[int], count: int, work: Path
    ) -> Replies:
        from pipeline.check.generate import greedy_replies

        return greedy_replies(spec, driver, limits, prompt, count)
