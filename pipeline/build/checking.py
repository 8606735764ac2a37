"""The numerical check of one pack as jobs, and the figures that they leave for the manifest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.build import costs, tasks
from pipeline.build.runner import Runner, job_key
from pipeline.build.scheduler import Job
from pipeline.check.measures import FLOAT16_MAX, rounded
from pipeline.check.sample import load_sample
from pipeline.chips import Chip
from pipeline.files.hashing import FileEntry
from pipeline.graph.parts import Part
from pipeline.jobs.cache import Entry
from pipeline.mnn.model import Model
from pipeline.qnn.compiler import Compiler
from pipeline.settings import Settings


class Checking:
    """The host half and MNN's run are done once, here. `remote` emulates for each chip."""

    def __init__(
        self,
        model: Model,
        files: list[FileEntry],
        settings: Settings,
        chips: Sequence[Chip],
        compiler: Compiler,
        runner: Runner,
        remote: Runner,
    ) -> None:
        self.model, self.files, self.settings = model, files, settings
        self.chips, self.compiler, self.runner, self.remote = chips, compiler, runner, remote
        self.entries: dict[Any, Entry] = {}

    def jobs(self) -> list[Job]:
        """Those that the cache does not answer."""
        arch, settings = self.model.arch, self.settings
        emulation = len(self.chips) * costs.compiled_check(arch, settings).seconds
        on_host = (tasks.check_on_host, self.model, settings)
        host = self._job("host", self.runner, "checking on the host", costs.host_check(arch), on_host)
        with_mnn = (tasks.check_against_mnn, self.model)
        mnn = self._job("mnn", self.runner, "checking against MNN's runtime", costs.mnn_check(arch), with_mnn)
        if not host:
            return mnn + self._emulator_jobs()

        def host_then_emulator() -> list[Job]:
            host[0].run()
            return self._emulator_jobs()

        return [replace(host[0], run=host_then_emulator, then=emulation), *mnn]

    def _emulator_jobs(self) -> list[Job]:
        host, jobs = self.entries["host"], []
        spec = tasks.PartSpec.of(self.model, Part(host.result["sample_layer"]), self.settings)
        sample = load_sample(host.folder / tasks.SAMPLE)
        cost = costs.compiled_check(spec.arch, self.settings)
        for chip in self.chips:
            label = f"emulating {spec.part.label} for {chip.name}"
            call = (tasks.check_compiled, spec, chip, self.compiler, sample)
            jobs += self._job((chip, self.compiler.identity), self.remote, label, cost, call)
        return jobs

    def _job(
        self, name: Any, runner: Runner, label: str, cost: costs.Cost, call: tuple[Any, ...]
    ) -> list[Job]:
        """None, if the cache has its entry. With the download and the settings, `name` decides the result."""
        key = job_key("check", name, self.files, self.settings)
        if entry := runner.cache.get(key):
            self.entries[name] = entry
            return []

        def run() -> None:
            self.entries[name] = runner.run_and_keep(key, label, *call)

        return [Job(label, run, cost.seconds, cost.memory, remote=runner is not self.runner)]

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
            "mean_graph_error": max(layer["mean_graph_error"] for layer in layers),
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
            **self.entries[chip, self.compiler.identity].result,
        }
        return {**self.host_summary(), "emulator": emulator}
