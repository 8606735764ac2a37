"""A chip's files and its manifest entry, from its finished binaries."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.build.tasks import BINARY
from pipeline.build.toolchain import tool_versions
from pipeline.chips import Chip
from pipeline.graph.parts import cut
from pipeline.jobs.cache import Entry
from pipeline.mnn.model import Model
from pipeline.pack.assemble import describe_bytes
from pipeline.pack.driver import write_driver
from pipeline.pack.manifest import ChipEntry
from pipeline.pack.runtime_config import DRIVER, minimum_mnn, runtime_configs
from pipeline.qnn.compiler import HVX_THREADS, OPTIMIZATION, Compiler, runtime_of
from pipeline.settings import Settings


def chip_folder(
    chip: Chip,
    model: Model,
    settings: Settings,
    compiler: Compiler,
    binaries: Sequence[Entry],
    check: dict[str, Any] | None,
) -> tuple[ChipEntry, dict[str, Path | bytes]]:
    """`binaries` has one cache entry for each part. The files are by their paths in the pack."""
    parts, configs = cut(model.arch), model.configs
    orders = [[graph["name"] for graph in binary.result["graphs"]] for binary in binaries]
    small = runtime_configs(configs.config, configs.llm_config, settings)
    small[DRIVER] = write_driver(model.arch, model.frequencies, settings, orders)
    files: dict[str, Path | bytes] = {f"{chip.name}/{name}": content for name, content in small.items()}
    listed = [describe_bytes(f"{chip.name}/{name}", content) for name, content in small.items()]
    for part, binary in zip(parts, binaries, strict=True):
        files[f"{chip.name}/{part.path}"] = binary.folder / BINARY
        listed.append({**binary.files[0], "path": f"{chip.name}/{part.path}"})
    build_id = max(binary.result["build_id"] for binary in binaries)
    entry: ChipEntry = {
        "soc": chip.soc,
        "min_runtime": runtime_of(build_id),
        "min_mnn": minimum_mnn(configs.llm_config),
        "files": sorted(listed, key=lambda file: file["path"]),
        "build": {
            "compiler": compiler.kind,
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
        },
        "check": check,
    }
    return entry, files
