"""One pack of a build: its source, the chips that it still lacks, their jobs, and its manifest."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pipeline.build import costs
from pipeline.build.checking import Checking
from pipeline.build.chip_folder import chip_folder
from pipeline.build.compiling import Compiling
from pipeline.build.conversion import as_download
from pipeline.build.runner import Runner, job_key
from pipeline.build.scheduler import Job
from pipeline.chips import Chip
from pipeline.errors import BadInput
from pipeline.files.hashing import FileEntry
from pipeline.graph.parts import cut
from pipeline.jobs.cache import digest
from pipeline.mnn.model import read_model
from pipeline.pack.assemble import add_chips, existing_manifest
from pipeline.pack.manifest import CPU, SCHEMA_VERSION, ChipEntry, CpuEntry, Manifest, merge, version_key
from pipeline.pack.tree import LocalTree, compare
from pipeline.qnn.compiler import Compiler, runtime_of
from pipeline.recipe import Recipe
from pipeline.source.locate import Say, Source


@dataclass(frozen=True)
class Request:
    """What holds for every pack of a build."""

    chips: list[Chip]
    out: Path
    compiler: Compiler
    check: bool = True
    replace_foreign: bool = False


def require_runtime(recipe: Recipe, compiler: Compiler) -> None:
    """A binary loads only on a runtime at least as new as its compiler."""
    needed = runtime_of(compiler.build_id)
    if recipe.runtime and version_key(needed) > version_key(recipe.runtime):
        release = needed.removesuffix(".0")
        raise BadInput(
            f"{recipe.name} is for apps that ship QAIRT {recipe.runtime}, which cannot load binaries from "
            f"{compiler}. There are two ways on:\n"
            f"  - set QNN_SDK_ROOT (or --sdk) to a QAIRT {recipe.runtime} SDK, or\n"
            f"  - for an app that ships QAIRT {release} or newer, add RUNTIME={release} to `make pack` "
            f"(--set runtime={release} to `npupack build`)."
        )


class Order:
    """All that can be refused is refused on construction. `chips` are those that are not up to date."""

    def __init__(
        self, recipe: Recipe, source: Source, request: Request, runner: Runner, remote: Runner, say: Say
    ) -> None:
        self.recipe, self.source, self.request, self.runner = recipe, source, request, runner
        self.folder = request.out / recipe.pack
        self.old = existing_manifest(self.folder, replace_foreign=request.replace_foreign)
        # Another download is refused before a conversion, and another cpu/ model right after it.
        self._require_merge((), None)
        self.download = as_download(source, recipe.quantization, runner, say)
        requested = {chip.name for chip in request.chips}
        self._require_merge(self.old["chips"].keys() - requested if self.old else (), self.download.cpu)
        current = self._current_chips()
        self.chips = [chip for chip in request.chips if chip not in current]
        if self.chips:
            self.model = read_model(self.download.folder)
            shared = (recipe.settings, self.chips, request.compiler, runner, remote)
            self.compiling = Compiling(self.model, *shared)
            self.checking = Checking(self.model, self.download.files, *shared)

    def _require_merge(self, kept: Iterable[str], cpu: CpuEntry | None) -> None:
        if self.old:
            merge(
                {**self.old, "chips": {name: self.old["chips"][name] for name in kept}},
                self._manifest({}, cpu),
            )

    def _key(self, chip: Chip) -> str:
        facts = (
            self.download.files,
            self.recipe.settings,
            self.request.compiler.identity,
            self.request.check,
        )
        return job_key("chip", chip, *facts)

    def _current_chips(self) -> list[Chip]:
        """Those whose folder already holds what this build would write."""
        if not self.old or self.old.get("cpu") != self.download.cpu:
            return []
        tree, current = LocalTree(self.folder), []

        def holds(folder: str, files: list[FileEntry]) -> bool:
            return {*tree.files(f"{folder}/")} == {file["path"] for file in files} and not compare(
                tree, files
            )

        if self.download.cpu and not holds(CPU, self.download.cpu["files"]):
            return []
        for chip in self.request.chips:
            entry, finished = self.old["chips"].get(chip.name), self.runner.cache.get(self._key(chip))
            if entry and finished and finished.result == digest(entry) and holds(chip.name, entry["files"]):
                current.append(chip)
        return current

    def jobs(self) -> list[Job]:
        return (self.checking.jobs() if self.request.check else []) + self.compiling.jobs()

    def disk(self) -> tuple[int, int]:
        """The bytes that `jobs` left to be written: to the cache, and to the pack folder."""
        cpu = sum(file["size"] for file in self.download.files) if self.download.cpu else 0
        chips = len(self.chips) * costs.pack_bytes(self.model.arch, self.recipe.settings)
        return self.compiling.missing_bytes, cpu + chips

    def finish(self) -> Manifest:
        """Write the pack, once its jobs have run."""
        request, download = self.request, self.download
        entries: dict[str, ChipEntry] = {}
        files: dict[str, Path | bytes] = {}
        for chip in self.chips:
            binaries = [self.compiling.entries[chip, part] for part in cut(self.model.arch)]
            check = self.checking.summary(chip) if request.check else None
            entries[chip.name], own = chip_folder(
                chip, self.model, self.recipe.settings, request.compiler, binaries, check
            )
            files |= own
        if download.cpu and self.chips:
            files |= {f"{CPU}/{file['path']}": download.folder / file["path"] for file in download.files}
        new = self._manifest(entries, download.cpu)
        manifest = add_chips(self.folder, new, files, replace_foreign=request.replace_foreign)
        for chip in self.chips:
            self.runner.cache.put(self._key(chip), digest(entries[chip.name]))
        return manifest

    def _manifest(self, chips: dict[str, ChipEntry], cpu: CpuEntry | None) -> Manifest:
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
        return {**manifest, "cpu": cpu} if cpu else manifest
