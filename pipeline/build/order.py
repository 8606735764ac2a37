"""One pack of a build: its source, the chips that it still lacks, their jobs, and its manifest."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pipeline.build import costs, tasks
from pipeline.build.checking import Checking
from pipeline.build.compiling import Compiling
from pipeline.build.download import as_download
from pipeline.build.runner import Runner, job_key
from pipeline.build.scheduler import Job
from pipeline.build.toolchain import tool_versions
from pipeline.cache import digest
from pipeline.chips import Chip
from pipeline.errors import BadInput
from pipeline.graph.parts import cut
from pipeline.hashing import FileEntry
from pipeline.pack.assemble import add_chips, describe_bytes, existing_manifest
from pipeline.pack.driver import DRIVER, write_driver
from pipeline.pack.manifest import SCHEMA_VERSION, ChipEntry, Manifest, merge, version_key
from pipeline.pack.runtime_config import minimum_mnn, runtime_configs
from pipeline.pack.tree import LocalTree, compare
from pipeline.qnn.compiler import Compiler, runtime_of
from pipeline.qnn.target import HVX_THREADS, OPTIMIZATION
from pipeline.recipe import Recipe
from pipeline.source.locate import Say, Source
from pipeline.source.model import read_model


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
    """Everything that can be refused is refused on construction, before any compile."""

    def __init__(self, recipe: Recipe, source: Source, request: Request, runner: Runner, say: Say) -> None:
        self.recipe, self.source, self.request, self.runner = recipe, source, request, runner
        self.folder = request.out / recipe.pack
        self.old = existing_manifest(self.folder, replace_foreign=request.replace_foreign)
        if self.old:
            merge({**self.old, "chips": {}}, self._manifest({}))
        self.download = as_download(source, recipe.quantization, runner, say)
        self.current = self._current_chips()
        self.chips = [chip for chip in request.chips if chip.name not in self.current]

    def _key(self, chip: Chip) -> str:
        facts = (
            self.download.files,
            self.recipe.settings,
            self.request.compiler.identity,
            self.request.check,
        )
        return job_key("chip", chip, *facts)

    def _current_chips(self) -> dict[str, ChipEntry]:
        """Those whose folder already holds what this build would write."""
        if not self.old or self.old.get("cpu") != self.download.cpu:
            return {}
        tree, current = LocalTree(self.folder), {}
        if self.download.cpu and compare(tree, self.download.cpu["files"]):
            return {}
        for chip in self.request.chips:
            entry, finished = self.old["chips"].get(chip.name), self.runner.cache.get(self._key(chip))
            if entry and finished and finished.result == digest(entry):
                listed = sorted(file["path"] for file in entry["files"])
                if sorted(tree.files(f"{chip.name}/")) == listed and not compare(tree, entry["files"]):
                    current[chip.name] = entry
        return current

    def jobs(self, remote: Runner) -> list[Job]:
        if not self.chips:
            return []
        request, settings = self.request, self.recipe.settings
        if self.old:
            replaced = {chip.name for chip in request.chips}
            kept = {name: entry for name, entry in self.old["chips"].items() if name not in replaced}
            merge({**self.old, "chips": kept}, self._manifest({}, with_cpu=True))
        self.model = read_model(self.download.folder)
        self.compiling = Compiling(self.model, settings, self.chips, request.compiler, self.runner, remote)
        self.checking = Checking(
            self.model, self.download.files, settings, self.chips, request.compiler, self.runner, remote
        )
        return (self.checking.jobs() if request.check else []) + self.compiling.jobs()

    def disk(self) -> tuple[int, int]:
        """The bytes that are still to be written: to the cache, and to the pack folder."""
        if not self.chips:
            return 0, 0
        cpu = sum(file["size"] for file in self.download.files) if self.download.cpu else 0
        return self.compiling.missing_bytes, cpu + len(self.chips) * costs.pack_bytes(
            self.model.arch, self.recipe.settings
        )

    def finish(self) -> Manifest:
        """Write the pack, once its jobs have run."""
        files: dict[str, Path | bytes] = {}
        entries = {chip.name: self._chip_entry(chip, files) for chip in self.chips}
        if self.download.cpu and self.chips:
            listed = zip(self.download.cpu["files"], self.download.files, strict=True)
            files |= {ours["path"]: self.download.folder / theirs["path"] for ours, theirs in listed}
        new = self._manifest(entries, with_cpu=True)
        manifest = add_chips(self.folder, new, files, replace_foreign=self.request.replace_foreign)
        for chip in self.chips:
            self.runner.cache.put(self._key(chip), digest(entries[chip.name]))
        return manifest

    def _manifest(self, chips: dict[str, ChipEntry], *, with_cpu: bool = False) -> Manifest:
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
        if with_cpu and self.download.cpu:
            manifest["cpu"] = self.download.cpu
        return manifest

    def _chip_entry(self, chip: Chip, files: dict[str, Path | bytes]) -> ChipEntry:
        """Adds the chip's files to `files`."""
        model, settings, parts = self.model, self.recipe.settings, cut(self.model.arch)
        binaries = [self.compiling.entries[chip, part] for part in parts]
        orders = [[graph["name"] for graph in binary.result["graphs"]] for binary in binaries]
        small = runtime_configs(model.configs.config, model.configs.llm_config, settings, DRIVER)
        small[DRIVER] = write_driver(model.arch, model.frequencies, settings, orders)
        listed: list[FileEntry] = []
        for name, content in small.items():
            files[f"{chip.name}/{name}"] = content
            listed.append(describe_bytes(f"{chip.name}/{name}", content))
        for part, binary in zip(parts, binaries, strict=True):
            files[f"{chip.name}/{part.path}"] = binary.folder / tasks.BINARY
            listed.append({**binary.files[0], "path": f"{chip.name}/{part.path}"})
        build_id = max(binary.result["build_id"] for binary in binaries)
        build: dict[str, Any] = {
            "compiler": self.request.compiler.kind,
            "build_id": build_id,
            "settings": {**asdict(settings), "chunks": list(settings.chunks)},
            "compiler_options": {
                "optimization": OPTIMIZATION,
                "vtcm_mb": chip.vtcm_mb,
                "hvx_threads": HVX_THREADS,
            },
            "model": asdict(model.arch),
            "layer_files": [part.path for part in parts if not part.is_head],
            "tools": tool_versions(),
        }
        return {
            "soc": chip.soc,
            "min_runtime": runtime_of(build_id),
            "min_mnn": minimum_mnn(model.configs.llm_config),
            "files": sorted(listed, key=lambda file: file["path"]),
            "build": build,
            "check": self.checking.summary(chip) if self.request.check else None,
        }
