"""From a plan to its jobs, and from their results to a draft that is checked and then moved into place."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline import costs
from pipeline.build.calibrate import CALIBRATION_RESULT, calibration_job
from pipeline.build.compile import BINARY, compile_job
from pipeline.build.cycles import cycles_job
from pipeline.build.plan import Plan
from pipeline.check import verdict
from pipeline.check.folder import CHECKS, Shipped, emulator_figures, host_figures, open_chip, read_small_files
from pipeline.check.layout import HOST
from pipeline.check.selftest import MADE
from pipeline.chips import Chip
from pipeline.files.hashing import describe_bytes
from pipeline.inspect.report import CYCLES
from pipeline.jobs.cache import Entry, digest
from pipeline.jobs.graph import File, Job, Later
from pipeline.jobs.keys import tool_versions
from pipeline.jobs.runner import Runner
from pipeline.layouts.calibrated import calibrated_spec
from pipeline.mnn.download import minimum_mnn
from pipeline.pack.assemble import add_chips
from pipeline.pack.manifest import CPU, ChipEntry, Manifest
from pipeline.pack.selftest import SELF_TEST
from pipeline.pack.tree import LocalTree, compare
from pipeline.qnn.compiler import Compiler, Target, runtime_of
from pipeline.source.locate import Say
from pipeline.spec import PackSpec


def pack_jobs(plan: Plan) -> dict[str, Any] | Later:
    """The jobs of `_chip_jobs`, after a calibration if the scheme needs one."""
    if not (spec := plan.spec) or plan.text is None:
        return _chip_jobs(plan)

    def once_calibrated(entry: Entry) -> dict[str, Any]:
        path = entry.folder / CALIBRATION_RESULT
        return _chip_jobs(replace(plan, spec=calibrated_spec(spec, path.read_bytes(), str(path))))

    seconds = len(plan.chips) * sum(costs.compilation(part).seconds for part in spec.parts)
    made = Later(once_calibrated, (calibration_job(spec, plan.text, len(plan.chips)),), seconds)
    # The calibration takes one core, so what does not depend on it starts on the others.
    check = CHECKS[spec.settings.layout]
    early = [check.self_test(spec)]
    if plan.request.check:
        driver = read_small_files(spec, spec.small_files(), "the draft")
        early += [job for name, job in check.jobs(spec, driver, spec.scheme.limits).items() if name != HOST]
    return Later(lambda value, _: value, (made, early))


def _chip_jobs(plan: Plan) -> dict[str, Any]:
    """Each chip's binaries, the self-test, and the check of the files that the draft is expected to hold.

    The check need not wait for the draft: its keys come from the content of what it reads, so the draft's own
    check finds these results in the cache if, and only if, the draft holds that same content.
    """
    spec, compiler, binaries, checks = plan.spec, plan.request.compiler, {}, []
    if spec is None:
        return {"spec": None, "binaries": {}, "self_test": None, "cycles": None}
    driver = read_small_files(spec, spec.small_files(), "the draft") if plan.request.check else None
    making = CHECKS[spec.settings.layout].self_test(spec)
    self_test = Later(File.of, (making, MADE)) if making else None
    for chip in plan.chips:
        target = Target(chip, spec.settings.share_weights)
        binaries[chip] = jobs = [compile_job(part, target, compiler) for part in spec.parts]
        if driver:
            limits = spec.scheme.limits.tightened(plan.recipe.limits)
            shipped = Shipped(spec, target, limits, driver, _once_compiled(jobs), self_test)
            checks.append(_check(shipped, compiler))
    cycles = cycles_job(spec, compiler)
    return {"spec": spec, "binaries": binaries, "self_test": self_test, "cycles": cycles, "checks": checks}


def _once_compiled(jobs: list[Job]) -> Any:
    return lambda part: Later(File.of, (jobs[part.index], BINARY))


def _check(shipped: Shipped, compiler: Compiler) -> Later:
    """A chip's `check` in the manifest."""
    figures = (host_figures(shipped), emulator_figures(shipped, compiler))
    return Later(lambda host, emulator: {**host[0], "emulator": emulator}, figures)


def assemble(plan: Plan, made: dict[str, Any], runner: Runner, say: Say) -> Manifest:
    """Write the pack, from the value of its `pack_jobs`."""
    request, spec, binaries, entries = plan.request, made["spec"], made["binaries"], {}
    files: dict[str, Path | bytes] = {}
    for chip, compiled in binaries.items():
        assert spec is not None
        entries[chip.name], own = _chip_files(chip, spec, request.compiler, compiled, made["self_test"])
        entries[chip.name]["build"][CYCLES] = made["cycles"]
        files |= own
    if plan.cpu_entry and binaries:
        files |= {f"{CPU}/{file['path']}": plan.cpu.folder / file["path"] for file in plan.cpu.files}

    def check_draft(draft: Path) -> Manifest:
        for chip in binaries if request.check and spec else ():
            assert spec is not None
            entry = entries[chip.name]
            for finding in compare(LocalTree(draft), entry["files"]):
                raise verdict.failure(
                    finding.path, "it is not the file that was built", "a failing disk", verdict.AGAIN
                )
            shipped = open_chip(draft / chip.name, chip, entry, spec, request.compiler, plan.recipe.limits)
            entry["check"] = runner.run(_check(shipped, request.compiler))
        return plan.manifest(entries)

    manifest = add_chips(
        plan.folder,
        plan.manifest(entries),
        files,
        replace_foreign=request.replace_foreign,
        verify=check_draft,
        say=say,
    )
    for chip in binaries:
        runner.cache.drop(plan.chip_key(chip))
        runner.cache.put(plan.chip_key(chip), digest(entries[chip.name]))
    return manifest


def _chip_files(
    chip: Chip, spec: PackSpec, compiler: Compiler, binaries: list[Entry], self_test: File | None
) -> tuple[ChipEntry, dict[str, Path | bytes]]:
    """The chip's manifest entry, and its files by their paths in the pack."""
    small = spec.small_files([[graph["name"] for graph in binary.result["graphs"]] for binary in binaries])
    if self_test:
        small[SELF_TEST] = self_test.path.read_bytes()
    files: dict[str, Path | bytes] = {f"{chip.name}/{name}": content for name, content in small.items()}
    listed = [describe_bytes(f"{chip.name}/{name}", content) for name, content in small.items()]
    for part, binary in zip(spec.parts, binaries, strict=True):
        files[f"{chip.name}/{part.path}"] = binary.folder / BINARY
        listed.append({**binary.files[0], "path": f"{chip.name}/{part.path}"})
    build_id = max(binary.result["build_id"] for binary in binaries)
    entry: ChipEntry = {
        "soc": chip.soc,
        "min_runtime": runtime_of(build_id),
        "min_mnn": minimum_mnn(spec.configs, spec.cpu.folder, spec.settings.layout),
        "files": sorted(listed, key=lambda file: file["path"]),
        "build": {
            "compiler": compiler.kind,
            "build_id": build_id,
            "settings": spec.settings.recorded(),
            "compiler_options": Target(chip, spec.settings.share_weights).options,
            **spec.layout.record(spec),
            "modifications": [*spec.scheme.modifications, *spec.layout.modifications],
            "tools": tool_versions(),
        },
        "check": None,
    }
    return entry, files
