"""The binaries of one pack as jobs: one for each part that the cache lacks for any chip."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pipeline.build import costs, tasks
from pipeline.build.runner import Runner, job_key
from pipeline.build.scheduler import Job
from pipeline.chips import Chip
from pipeline.graph.parts import Part, cut
from pipeline.jobs.cache import Entry
from pipeline.jobs.machine import usable_cores
from pipeline.mnn.model import Model
from pipeline.qnn.compiler import Compiler
from pipeline.settings import Settings


class Compiling:
    """A binary is a function of its tensors' hashes, its graphs, the chip and the compiler's build."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        chips: Sequence[Chip],
        compiler: Compiler,
        runner: Runner,
        remote: Runner,
    ) -> None:
        self.chips, self.compiler, self.runner, self.remote = chips, compiler, runner, remote
        self.specs = [tasks.PartSpec.of(model, part, settings) for part in cut(model.arch)]
        self.entries: dict[tuple[Chip, Part], Entry] = {}
        self.missing_bytes = 0

    def jobs(self) -> list[Job]:
        with ThreadPoolExecutor(usable_cores()) as threads:
            missing = list(threads.map(self._look_up, self.specs))
        jobs = []
        for spec, keys in zip(self.specs, missing, strict=True):
            if keys:
                cost = costs.compilation(spec.arch, spec.part, len(keys))
                label = f"compiling {spec.part.label} for {', '.join(chip.name for chip in keys)}"
                run = partial(self._compile, spec, keys, label)
                jobs.append(Job(label, run, cost.seconds, cost.memory, remote=self.remote is not self.runner))
                share = spec.part.weights(spec.arch) / spec.arch.weights
                self.missing_bytes += int(len(keys) * share * costs.pack_bytes(spec.arch, spec.settings))
        return jobs

    def _look_up(self, spec: tasks.PartSpec) -> dict[Chip, str]:
        """The keys that the cache lacks."""
        facts = (spec.tensors.digests(), spec.arch, spec.part, spec.settings, self.compiler.identity)
        missing = {}
        for chip in self.chips:
            key = job_key("binary", chip, *facts)
            if entry := self.runner.cache.get(key):
                self.entries[chip, spec.part] = entry
            else:
                missing[chip] = key
        return missing

    def _compile(self, spec: tasks.PartSpec, keys: dict[Chip, str], label: str) -> None:
        with self.remote.run(label, tasks.compile_part, spec, list(keys), self.compiler) as (results, out):
            for chip, key in keys.items():
                self.entries[chip, spec.part] = self.runner.cache.put(
                    key, results[chip.name], out / chip.name
                )
