"""The numerical check of one pack as jobs, and the figures that they leave for the manifest."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pipeline.build import costs, tasks
from pipeline.build.runner import Runner, job_key
from pipeline.build.scheduler import Job
from pipeline.cache import Entry
from pipeline.check.measures import FLOAT16_MAX, rounded
from pipeline.chips import Chip
from pipeline.graph.parts import Part
from pipeline.hashing import FileEntry
from pipeline.qnn.compiler import Compiler
from pipeline.settings import Settings
from pipeline.source.model import Model


class Checking:
    """The host half and MNN's run are done once. The emulator runs once per chip and chunk size."""

    def __init__(
        self,
        model: Model,
        files: list[FileEntry],
        settings: Settings,
        chips: Sequence[Chip],
        compiler: Compiler,
        runner: Runner,
    ) -> None:
        self.model, self.files, self.settings = model, files, settings
        self.chips, self.compiler, self.runner = chips, compiler, runner
        self.entries: dict[Any, Entry] = {}

    def jobs(self) -> list[Job]:
        """Those that the cache does not answer."""
        arch, settings = self.model.arch, self.settings
        emulation = len(self.chips) * sum(
            costs.emulation(arch, Part(0), rows, settings).seconds for rows in settings.chunks
        )
        host = self._job(
            "host", (settings,), "checking on the host", costs.host_check(arch),
            (tasks.check_on_host, self.model, settings), self._emulator_jobs, emulation,
        )  # fmt: skip
        mnn = self._job(
            "mnn",
            (),
            "checking against MNN's runtime",
            costs.mnn_check(arch),
            (tasks.check_against_mnn, self.model),
        )
        return host + mnn

    def _emulator_jobs(self) -> list[Job]:
        host, jobs = self.entries["host"], []
        layer = host.result["sample_layer"]
        spec = tasks.PartSpec.of(self.model, Part(layer), self.settings)
        for chip in self.chips:
            for rows in self.settings.chunks:
                jobs += self._job(
                    (chip.name, rows), (self.settings, chip, self.compiler.identity),
                    f"emulating layer {layer} for {chip.name}, chunk {rows}",
                    costs.emulation(spec.arch, spec.part, rows, self.settings),
                    (tasks.check_compiled, spec, chip, self.compiler, host.folder / tasks.SAMPLE, rows),
                )  # fmt: skip
        return jobs

    def _job(
        self, name: Any, facts: tuple[Any, ...], label: str, cost: costs.Cost, call: tuple[Any, ...],
        further: Callable[[], list[Job]] = list, then: float = 0,
    ) -> list[Job]:  # fmt: skip
        key = job_key("check", name, self.files, *facts)
        if entry := self.runner.cache.get(key):
            self.entries[name] = entry
            return further()

        def run() -> Iterable[Job]:
            self.entries[name] = self.runner.run_and_keep(key, label[0].upper() + label[1:], *call)
            return further()

        return [Job(label, run, cost.seconds, cost.memory, then)]

    def host_summary(self) -> dict[str, Any]:
        """The figures that hold for every chip."""
        host = self.entries["host"].result
        layers, logits, positions = host["layers"], host["logits"], host["positions"]["position"]
        peak = max(layer["peak"] for layer in layers)

        def worst(figure: str) -> dict[str, float]:
            return {name: max(layer[figure][name] for layer in layers) for name in layers[0][figure]}

        return {
            "passed": True,
            "tokens": len(positions),
            "last_position": positions[-1],
            "graph_error": worst("graph_error") | {"logits": logits["graph_error"]},
            "against_download": {"drift": worst("drift"), "kl": logits["kl"], "top1": logits["top1"]},
            "float16": {
                "layer": host["sample_layer"],
                "peak": peak,
                "headroom": rounded(FLOAT16_MAX / max(peak, 1)),
            },
            "mnn_runtime": self.entries["mnn"].result,
        }

    def summary(self, chip: Chip) -> dict[str, Any]:
        """A chip's `check` in the manifest."""
        emulator = {
            "layer": self.entries["host"].result["sample_layer"],
            "weights_shared": self.settings.share_weights and self.compiler.generator is None,
            "error_by_chunk": {
                str(rows): self.entries[chip.name, rows].result for rows in self.settings.chunks
            },
        }
        return {**self.host_summary(), "emulator": emulator}
