"""What a build has to do for one pack: its CPU model, its spec, and the chips that it still lacks."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pipeline.build.calibrate import read_text
from pipeline.build.conversion import as_download
from pipeline.chips import Chip
from pipeline.errors import BadInput
from pipeline.jobs.cache import digest
from pipeline.jobs.keys import job_key
from pipeline.jobs.runner import Runner
from pipeline.layouts.choose import SCHEMES, plan_spec
from pipeline.pack.assemble import existing_manifest
from pipeline.pack.manifest import SCHEMA_VERSION, ChipEntry, CpuEntry, Manifest, merge, version_key
from pipeline.pack.tree import LocalTree, compare
from pipeline.qnn.compiler import Compiler, runtime_of
from pipeline.recipe import Recipe
from pipeline.settings import OLDEST_RUNTIME
from pipeline.source.locate import Say, Source
from pipeline.spec import CpuModel, PackSpec


@dataclass(frozen=True)
class Request:
    """What holds for every pack of a build."""

    chips: list[Chip]
    out: Path
    compiler: Compiler
    check: bool = True
    replace_foreign: bool = False


@dataclass(frozen=True)
class Plan:
    """`cpu_entry` is set if the CPU model was converted here.

    With no `chips` to build, there is no `spec`. `text` is the calibration's, if the scheme has one.
    """

    recipe: Recipe
    source: Source
    request: Request
    cpu: CpuModel
    cpu_entry: CpuEntry | None = None
    chips: tuple[Chip, ...] = ()
    spec: PackSpec | None = None
    text: list[str] | None = None

    @property
    def folder(self) -> Path:
        return self.request.out / self.recipe.pack

    def manifest(self, chips: dict[str, ChipEntry]) -> Manifest:
        recipe, compiler_runtime = self.recipe, runtime_of(self.request.compiler.build_id)
        manifest: Manifest = {
            "schema_version": SCHEMA_VERSION,
            "pack": recipe.pack,
            "pairs_with": self.source.pairing,
            "target_runtime": recipe.runtime or compiler_runtime.removesuffix(".0"),
            "license": recipe.license,
            "credits": recipe.credits,
            "chips": chips,
        }
        return {**manifest, "cpu": self.cpu_entry} if self.cpu_entry else manifest

    def chip_key(self, chip: Chip) -> str:
        """Under this key the cache remembers the entry that this build gives the chip."""
        from pipeline.build.assemble import assemble

        recipe, request = self.recipe, self.request
        return job_key(
            "chip",
            assemble,
            chip,
            self.cpu,
            recipe.settings,
            recipe.limits,
            request.compiler,
            request.check,
            self.text,
        )


def require_runtime(recipe: Recipe, compiler: Compiler) -> None:
    """A binary loads only on a runtime at least as new as its compiler, and as its scheme."""
    needed, scheme = runtime_of(compiler.build_id), recipe.settings.scheme
    oldest = OLDEST_RUNTIME.get(scheme, "0.0")
    if version_key(recipe.runtime or oldest) < version_key(oldest):
        raise BadInput(
            f"{recipe.name} is for apps that ship QAIRT {recipe.runtime}, and the scheme {scheme} needs "
            f"{oldest} or newer. Choose another scheme, or for an app that ships {oldest} or newer, add "
            f"RUNTIME={oldest} to `make pack` (--set runtime={oldest} to `npupack build`)."
        )
    if version_key(needed) < version_key(oldest):
        raise BadInput(
            f"The scheme {scheme} needs QAIRT {oldest} or newer, and this is {compiler}. Choose another "
            "scheme, a newer SDK, or the embedded compiler (unset QNN_SDK_ROOT)."
        )
    if recipe.runtime and version_key(needed) > version_key(recipe.runtime):
        release = needed.removesuffix(".0")
        raise BadInput(
            f"{recipe.name} is for apps that ship QAIRT {recipe.runtime}, which cannot load binaries from "
            f"{compiler}. There are two ways on:\n"
            f"  - set QNN_SDK_ROOT (or --sdk) to a QAIRT {recipe.runtime} SDK, or\n"
            f"  - for an app that ships QAIRT {release} or newer, add RUNTIME={release} to `make pack` "
            f"(--set runtime={release} to `npupack build`)."
        )


def require_limits(recipe: Recipe) -> None:
    """A recipe can make the check stricter, and never looser."""
    limits = asdict(SCHEMES[recipe.settings.scheme].limits.tightened(recipe.limits))
    for name, value in recipe.limits.items():
        if limits[name] != value:
            raise BadInput(
                f"{recipe.name}: check.{name} is {value}, which is looser than the {limits[name]} of the "
                "scheme "
                f"{recipe.settings.scheme}. A recipe can only tighten a limit: correct it or take it out."
            )


def calibration_text(recipe: Recipe) -> list[str] | None:
    return read_text(recipe.calibration) if SCHEMES[recipe.settings.scheme].calibrates else None


def plan_pack(recipe: Recipe, source: Source, request: Request, runner: Runner, say: Say) -> Plan:
    """All that can be refused without compiling is refused here."""
    plan = Plan(recipe, source, request, CpuModel(source.folder, source.files), text=calibration_text(recipe))
    old = existing_manifest(plan.folder, replace_foreign=request.replace_foreign, source=source.folder)
    # Another source is refused before a conversion, and another CPU model right after it.
    _require_merge(plan, old, ())
    download = as_download(source, recipe.quantization, runner, say)
    plan = replace(plan, cpu=CpuModel(download.folder, download.files), cpu_entry=download.cpu)
    _require_merge(plan, old, old["chips"].keys() - {chip.name for chip in request.chips} if old else ())
    current = _current_chips(plan, old, runner)
    chips = tuple(chip for chip in request.chips if chip not in current)
    return replace(plan, chips=chips, spec=plan_spec(plan.cpu, recipe.settings) if chips else None)


def _require_merge(plan: Plan, old: Manifest | None, kept: Iterable[str]) -> None:
    if old:
        merge({**old, "chips": {name: old["chips"][name] for name in kept}}, plan.manifest({}))


def _current_chips(plan: Plan, old: Manifest | None, runner: Runner) -> list[Chip]:
    """Those whose folder already holds what this build would write."""
    if not old or old.get("cpu") != plan.cpu_entry:
        return []
    tree, current = LocalTree(plan.folder), []
    if plan.cpu_entry and compare(tree, plan.cpu_entry["files"]):
        return []
    for chip in plan.request.chips:
        entry, finished = old["chips"].get(chip.name), runner.cache.get(plan.chip_key(chip))
        if entry and finished and finished.result == digest(entry) and not compare(tree, entry["files"]):
            current.append(chip)
    return current
