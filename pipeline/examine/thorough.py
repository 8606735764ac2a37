"""`npupack check`: a pack's real files, driven by its own llm.mnn, on Qualcomm's emulator."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.build import costs
from pipeline.build.checking import Checking
from pipeline.build.runner import Runner
from pipeline.build.scheduler import run_jobs
from pipeline.build.tasks import PartSpec
from pipeline.check.engine import cut_into_chunks, drive
from pipeline.check.plugin import Call, Plugin
from pipeline.chips import Chip, find_chip
from pipeline.errors import BadInput, CheckFailed
from pipeline.examine import replay
from pipeline.examine.built import BuiltChip, find_download, open_chip
from pipeline.graph.ir import Array
from pipeline.graph.parts import Part, cut
from pipeline.jobs.cache import Cache
from pipeline.jobs.machine import default_jobs
from pipeline.jobs.progress import Progress
from pipeline.mnn.model import Model, read_model
from pipeline.pack.audit import audit_folder
from pipeline.pack.manifest import ChipEntry, read_manifest, version_key
from pipeline.qnn.compiler import Compiler, runtime_of
from pipeline.source.locate import Say

SINGLE_TOKENS = 2


@dataclass(frozen=True)
class Scope:
    """What to run. None means all chips, all parts, and a prompt of a chunk and a quarter."""

    chips: Sequence[Chip] | None = None
    parts: Collection[int] | None = None
    tokens: int | None = None


def check_pack(pack: Path, source: str | None, scope: Scope, compiler: Compiler, say: Say) -> dict[str, Any]:
    """The report. It holds the first fault, if there is one, and all that was measured before it."""
    manifest = read_manifest(pack)
    chips = scope.chips or [find_chip(name) for name in manifest["chips"]]
    if absent := [chip.name for chip in chips if chip.name not in manifest["chips"]]:
        raise BadInput(f"{pack} has no {absent[0]}. Choose from: {', '.join(manifest['chips'])}.")
    report: dict[str, Any] = {"pack": manifest["pack"], "passed": False, "fault": None, "chips": {}}
    try:
        audit_folder(pack).require_pass(f"{pack} does not match its manifest.")
        folder, files = find_download(pack, manifest, source, say)
        model = read_model(folder.absolute())
        if unknown := sorted(set(scope.parts or ()) - {part.index for part in cut(model.arch)}):
            raise BadInput(f"{pack} has no part {unknown[0]}. Its parts are 0 to {len(cut(model.arch)) - 1}.")
        with Cache().in_use() as cache:
            runner = Runner(cache)
            drives = [
                Drive(model, open_chip(pack, chip, model, compiler), scope, compiler, runner)
                for chip in chips
            ]
            for each in drives:
                each.require_compiler(manifest["chips"][each.built.chip.name])
            seconds = sum(each.seconds(part) for each in drives for part in each.parts)
            say(
                f"Estimated time on the emulator: {timedelta(seconds=round(seconds))}. "
                "--chip, --parts and --tokens limit it."
            )
            for each in drives:
                checking = Checking(model, files, each.built.settings, [], compiler, runner, runner)
                jobs = checking.jobs()
                run_jobs(jobs, default_jobs([job.memory for job in jobs]), 0, runner.start().stop)
                entry = {"host": checking.host_summary(), "host_detail": checking.entries["host"].result}
                report["chips"][each.built.chip.name] = entry
                entry["driven"] = each.run()
        report["passed"] = True
    except CheckFailed as fault:
        report["fault"] = str(fault)
    return report


class Drive:
    """One chip's folder, on a prompt and a few single tokens after it."""

    def __init__(
        self, model: Model, built: BuiltChip, scope: Scope, compiler: Compiler, runner: Runner
    ) -> None:
        self.model, self.built, self.compiler, self.runner = model, built, compiler, runner
        self.parts = cut(model.arch)
        self.emulated = [part for part in self.parts if scope.parts is None or part.index in scope.parts]
        settings = built.settings
        room = settings.history - SINGLE_TOKENS
        self.prompt = scope.tokens or min(room, settings.chunks[0] + max(2, settings.chunks[0] // 4))
        if self.prompt > room:
            raise BadInput(
                f"--tokens {self.prompt} does not fit the history of {built.folder}. Give {room} or fewer."
            )

    def require_compiler(self, entry: ChipEntry) -> None:
        """A shared binary is run by compiling it again. Any other only has to load."""
        built_with = (entry["build"].get("compiler", self.compiler.kind), entry["build"].get("build_id"))
        ours = runtime_of(self.compiler.build_id)
        same = built_with[0] == self.compiler.kind and entry["min_runtime"] == ours
        loads = version_key(ours) >= version_key(entry["min_runtime"])
        if self.emulated and not (same if self.built.settings.share_weights else loads):
            raise BadInput(
                f"{self.built.folder} was compiled by {built_with[0]} {built_with[1]}, and "
                "cannot be emulated with "
                f"{self.compiler}. Choose that compiler (--sdk, QNN_SDK_ROOT), or leave the "
                "emulator out: --parts none."
            )

    def _calls(self, embeddings: Array) -> list[Call]:
        turns = np.split(embeddings, range(self.prompt, self.prompt + SINGLE_TOKENS))
        return cut_into_chunks(turns, self.built.settings.chunks)

    def seconds(self, part: Part) -> float:
        seconds = 1.0
        for call in self._calls(np.zeros((self.prompt + SINGLE_TOKENS, 1))) if part in self.emulated else ():
            rows = len(call.feeds["input_ids"])
            rows = 1 if part.is_head and rows == call.count else rows
            seconds += costs.emulation(self.model.arch, part, rows, self.built.settings).seconds
        return seconds

    def run(self) -> dict[str, Any]:
        model, built, lines = self.model, self.built, []
        tokens = np.resize(
            self._task("Tokenizing", replay.passage_tokens, model), self.prompt + SINGLE_TOKENS
        ).tolist()
        calls = self._calls(model.embed(tokens))
        with Progress(sum(map(self.seconds, self.parts))) as progress:

            def run_plugin(plugin: Plugin, plugin_calls: list[Call]) -> list[dict[str, Array]]:
                part = next(part for part in self.parts if part.path == plugin.path)
                label, binary = f"{built.chip.name}/{part.path}", built.folder / part.path
                progress.show([label])
                arguments = (PartSpec.of(model, part, built.settings), built.chip, self.compiler)
                chosen = binary if part in self.emulated else None
                outputs, line = self._task(
                    f"Running {binary}", replay.replay_part, *arguments, chosen, plugin, plugin_calls
                )
                lines.append(line)
                progress.finish(label, self.seconds(part))
                return outputs

            answers = drive(built.net, calls, run_plugin)
        figures = self._task("Running the download", replay.compare_answers, model, tokens, answers)
        chunks = [[call.count, len(call.feeds["input_ids"])] for call in calls]
        return {"chunks": chunks, "parts": lines, **figures}

    def _task(self, what: str, *call: Any) -> Any:
        with self.runner.run(what, *call) as (result, _):
            return result
