"""`npupack check`: a build's check of a finished pack, with its real files driven on the emulator."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from pipeline import __version__, costs
from pipeline.check import verdict
from pipeline.check.emulator import ON_HOST, emulate_calls, interpret_calls
from pipeline.check.folder import host_figures, open_chip
from pipeline.check.replies import reply_jobs
from pipeline.chips import Chip, find_chip
from pipeline.errors import BadInput, CheckFailed, CouldNotFinish
from pipeline.files.hashing import FileEntry, sha256_file
from pipeline.jobs.cache import Cache
from pipeline.jobs.graph import File
from pipeline.jobs.progress import Progress
from pipeline.jobs.runner import Runner
from pipeline.jobs.workers import time_limit
from pipeline.mnn.driver import Plugin
from pipeline.mnn.simulate import Call, DriverFault, Feeds
from pipeline.pack.assemble import record_checks
from pipeline.pack.audit import audit_folder
from pipeline.pack.discover import Pack
from pipeline.pack.manifest import (
    CPU,
    MANIFEST,
    ChipEntry,
    Manifest,
    differing_sources,
    read_manifest,
    version_key,
)
from pipeline.pack.pairing import with_config
from pipeline.pack.tree import LocalTree
from pipeline.qnn.compiler import Compiler, runtime_of
from pipeline.recipe import Origin, parse_origin, recorded_problems
from pipeline.source.locate import Say, locate
from pipeline.spec import CpuModel, Part

PRELOAD = ["pipeline.check.emulator", "pipeline.check.decoder", "torch"]


@dataclass(frozen=True)
class Scope:
    """What to run. None means all chips, all parts, and a prompt of a chunk and a quarter.

    `prompts` are the user's own, which the host answers with the pack and without it.
    """

    chips: Sequence[Chip] | None = None
    parts: Collection[int] | None = None
    tokens: int | None = None
    prompts: Sequence[str] = ()


def check_pack(pack: Path, source: str | None, scope: Scope, compiler: Compiler, say: Say) -> dict[str, Any]:
    """The report. It holds the first fault, if there is one, and all that was measured before it."""
    manifest = read_manifest(pack)
    chips = scope.chips or [find_chip(name) for name in manifest["chips"]]
    if absent := [chip.name for chip in chips if chip.name not in manifest["chips"]]:
        raise BadInput(f"{pack} has no {absent[0]}. Choose from: {', '.join(manifest['chips'])}.")
    time_limit()
    report: dict[str, Any] = {
        "pack": manifest["pack"],
        "passed": False,
        "complete": False,
        "fault": None,
        "npupack": __version__,
        "manifest_sha256": sha256_file(pack / MANIFEST),
        "pairs_with": manifest["pairs_with"],
        "chips": {},
    }
    try:
        audit_folder(pack).require_pass(f"{pack} does not match its manifest.")
        cpu = find_cpu_model(pack, manifest, source, say)
        with Cache().in_use() as cache:
            runner = Runner(cache, preload=PRELOAD)
            drives = [
                Drive(pack, chip, manifest["chips"][chip.name], cpu, scope, compiler, runner)
                for chip in chips
            ]
            seconds = sum(each.seconds(part) for each in drives for part in each.shipped.spec.parts)
            say(
                f"Estimated time on the emulator: {timedelta(seconds=round(seconds))}. "
                "--chip, --parts and --tokens limit it."
            )
            for chip, each in zip(chips, drives, strict=True):
                summary, detail = runner.run(host_figures(each.shipped))
                entry = {
                    "files": manifest["chips"][chip.name]["files"],
                    "host": summary,
                    "host_detail": detail,
                }
                report["chips"][chip.name] = entry
                if scope.prompts:
                    entry["replies"] = each.answer(scope.prompts)
                    for number, reply in enumerate(entry["replies"], 1):
                        verdict.require_reply_kl(
                            f"the reply to prompt {number}", reply["kl"], each.shipped.limits
                        )
                entry["driven"] = each.run()
        report["passed"] = True
        report["complete"] = all(len(each.emulated) == len(each.shipped.spec.parts) for each in drives)
        earned = {
            chip.name: each.checked_entry(manifest["chips"][chip.name], report["chips"][chip.name])
            for chip, each in zip(chips, drives, strict=True)
            if not manifest["chips"][chip.name]["check"] and each.is_full
        }
        if earned and record_checks(pack, manifest, earned, say):
            report["manifest_sha256"] = sha256_file(pack / MANIFEST)
    except CheckFailed as fault:
        report["fault"] = str(verdict.driver_fault(fault) if isinstance(fault, DriverFault) else fault)
    return report


def find_cpu_model(pack: Path, manifest: Manifest, source_name: str | None, say: Say) -> CpuModel:
    """The MNN model that the pack was built from."""
    pairing = with_config(LocalTree(pack), Pack("", manifest))["pairs_with"]
    if source_name or "cpu" not in manifest:
        if not source_name and not pairing["repo"]:
            raise BadInput(f"{pack} was built from a local folder. Name that folder with --source.")
        origin = parse_origin(source_name) if source_name else Origin(pairing["repo"], pairing["revision"])
        source = locate(origin, say)
        if different := differing_sources(pairing, source.pairing):
            raise BadInput(
                f"{origin} is not the source of {pack}: {', '.join(different)} differ. Name the right one."
            )
        if "cpu" not in manifest:
            return CpuModel(source.folder.absolute(), source.files)
    files: list[FileEntry] = [
        {**file, "path": file["path"].removeprefix(f"{CPU}/")} for file in manifest["cpu"]["files"]
    ]
    return CpuModel((pack / CPU).absolute(), files)


class Drive:
    """One chip's folder on a prompt. Each binary gets what the binaries before it gave."""

    def __init__(
        self,
        pack: Path,
        chip: Chip,
        entry: ChipEntry,
        cpu: CpuModel,
        scope: Scope,
        compiler: Compiler,
        runner: Runner,
    ) -> None:
        self.folder, self.compiler, self.runner = pack / chip.name, compiler, runner
        limits = (entry["check"] or {}).get("limits", {})
        self.shipped = open_chip(
            self.folder, chip, entry, cpu, compiler, {} if recorded_problems("check", limits) else limits
        )
        spec, target = self.shipped.spec, self.shipped.target
        if unknown := sorted(set(scope.parts or ()) - {part.index for part in spec.parts}):
            raise BadInput(f"{pack} has no part {unknown[0]}. Its parts are 0 to {len(spec.parts) - 1}.")
        self.emulated = [part for part in spec.parts if scope.parts is None or part.index in scope.parts]
        self._require_compiler(entry)
        # A manifest that was written after the build cannot say which options the compiler had.
        known = "compiler_options" in entry["build"] or not target.share_weights
        self.targets = [target] if known else [replace(target, fuse_activations=False), target]
        self.tokens, self.calls = self._call("tokenizing", self.shipped.check.calls, spec, scope.tokens)
        sizes = {len(call.feeds["input_ids"]) for call in self.calls}
        every_size = scope.tokens is None or sizes >= set(spec.settings.chunks)
        self.is_full = every_size and len(self.emulated) == len(spec.parts)

    def checked_entry(self, entry: ChipEntry, figures: dict[str, Any]) -> ChipEntry:
        """The manifest entry of a chip that had no check and has now passed all of this one."""
        build = {"settings": self.shipped.spec.settings.recorded(), **entry["build"]}
        worst = max(part["error"] or 0 for part in figures["driven"]["parts"])
        return {**entry, "build": build, "check": {**figures["host"], "all_parts": {"emulator_error": worst}}}

    def _require_compiler(self, entry: ChipEntry) -> None:
        """A shared binary is run by compiling it again. Any other only has to load."""
        built_with = (entry["build"].get("compiler", self.compiler.kind), entry["build"].get("build_id"))
        ours = runtime_of(self.compiler.build_id)
        same = built_with[0] == self.compiler.kind and entry["min_runtime"] == ours
        loads = version_key(ours) >= version_key(entry["min_runtime"])
        if self.emulated and not (same if self.shipped.target.share_weights else loads):
            raise BadInput(
                f"{self.folder} was compiled by {built_with[0]} {built_with[1]}, and cannot be emulated with "
                f"{self.compiler}. Choose that compiler (--sdk, QNN_SDK_ROOT), or leave the emulator out: "
                "--parts none."
            )

    def seconds(self, part: Part) -> float:
        seconds = 1.0
        for call in self.calls if part in self.emulated else ():
            rows = len(call.feeds["input_ids"])
            rows = part.rows_for(rows) if rows == call.count else rows
            seconds += costs.emulation_seconds(
                part, min(part.graphs, key=lambda graph: abs(graph.rows - rows))
            )
        return seconds

    def answer(self, prompts: Sequence[str]) -> list[dict[str, Any]]:
        shipped = self.shipped
        jobs = reply_jobs(shipped.check, shipped.spec, shipped.driver, shipped.limits, prompts)
        return [entry.result for entry in self.runner.run(jobs)]

    def run(self) -> dict[str, Any]:
        shipped, lines = self.shipped, []
        with Progress(sum(map(self.seconds, shipped.spec.parts))) as progress:

            def run_plugin(plugin: Plugin, calls: list[Call]) -> list[Feeds]:
                part, label = shipped.spec.part_at(plugin.path), f"{shipped.target}/{plugin.path}"
                progress.show([label])
                outputs, how, error = self._run_part(part, plugin, calls)
                lines.append({"path": part.path, "holds": part.label, "ran": how, "error": error})
                progress.finish(label, self.seconds(part))
                return outputs

            outputs = shipped.spec.layout.drive(shipped.spec, shipped.driver, self.calls, run_plugin)
        arguments = (shipped.spec, shipped.limits, self.tokens, self.calls, outputs)
        figures = self._call("running the CPU model", shipped.check.compare, *arguments)
        return {
            "chunks": [[call.count, len(call.feeds["input_ids"])] for call in self.calls],
            "parts": lines,
            **figures,
        }

    def _run_part(
        self, part: Part, plugin: Plugin, calls: list[Call]
    ) -> tuple[list[Feeds], str, float | None]:
        binary, limit = self.shipped.binary(part), self.shipped.limits.emulator_error
        assert isinstance(binary, File)
        what = f"running {binary.path}"
        if part not in self.emulated:
            return self._call(what, interpret_calls, part, plugin, calls), ON_HOST, None
        for target in self.targets:
            arguments = (part, target, self.compiler, binary, limit, plugin, calls)
            if result := self._call(
                what, emulate_calls, *arguments, time_limit=time_limit() * (1 + len(calls))
            ):
                self.targets = [target]
                return result
        raise CouldNotFinish(
            f"{binary.path} ({part.label}) could not be run, so nothing is known of it. The emulator "
            "cannot load "
            "a file whose graphs share weights, and compiling this part again gives other bytes. Check "
            "the pack "
            "with the npupack version that built it, build it again, or leave the emulator out: --parts none."
        )

    def _call(self, what: str, *call: Any, time_limit: float | None = None) -> Any:
        with self.runner.call(what, *call, time_limit=time_limit) as (result, _):
            return result
