"""A pack on disk, opened for `npupack check`: its download, and each chip's own description of itself."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.check import verdict
from pipeline.check.engine import CPU_OPS
from pipeline.check.plugin import Plugin
from pipeline.chips import Chip
from pipeline.errors import BadInput
from pipeline.files.documents import parse_json, read_json
from pipeline.files.hashing import FileEntry
from pipeline.graph.parts import cut
from pipeline.graph.rotary import rotary_tables
from pipeline.mnn.configs import DEFAULT_NAMES, require_file
from pipeline.mnn.flat import DAMAGE
from pipeline.mnn.model import Model
from pipeline.mnn.net import Net, read_blob
from pipeline.mnn.schema import OpType
from pipeline.pack.manifest import CPU, Manifest, differing_files
from pipeline.pack.runtime_config import CONFIG_QNN, DRIVER, LLM_CONFIG, runtime_configs
from pipeline.qnn.compiler import Compiler
from pipeline.qnn.readback import read_binaries
from pipeline.recipe import Origin, parse_origin
from pipeline.settings import Settings
from pipeline.source.locate import Say, locate

# A wrong value for any of these gives garbage on the phone, and no error.
DECISIVE_KEYS = (
    *DEFAULT_NAMES,
    "tie_embeddings",
    "hidden_size",
    "attention_mask",
    "chunk_limits",
    "backend_type",
)


@dataclass(frozen=True)
class BuiltChip:
    """One chip's folder, whose llm.mnn npupack can drive."""

    chip: Chip
    folder: Path
    settings: Settings
    net: Net


def find_download(
    pack: Path, manifest: Manifest, source_name: str | None, say: Say
) -> tuple[Path, list[FileEntry]]:
    """The MNN model that the pack was built from, and its files."""
    pairing = manifest["pairs_with"]
    if source_name or "cpu" not in manifest:
        if not source_name and not pairing["repo"]:
            raise BadInput(f"{pack} was built from a local folder. Name that folder with --source.")
        origin = parse_origin(source_name) if source_name else Origin(pairing["repo"], pairing["revision"])
        source = locate(origin, say)
        if different := differing_files(pairing["files"], source.files):
            raise BadInput(
                f"{origin} is not the download of {pack}: {', '.join(different)} differ. Name the right one."
            )
        if "cpu" not in manifest:
            return source.folder, source.files
    return pack / CPU, [
        {**file, "path": file["path"].removeprefix(f"{CPU}/")} for file in manifest["cpu"]["files"]
    ]


def open_chip(pack: Path, chip: Chip, model: Model, compiler: Compiler) -> BuiltChip:
    """Holds the folder's configs and rotary tables to the download on the way."""
    folder, parts = pack / chip.name, cut(model.arch)
    first = require_file(folder / parts[0].path)
    binary = read_binaries(compiler.libraries, [first])[first]
    shared = any(graph.shared_weight_bytes != 0 for graph in binary.graphs)
    foreign = BadInput(
        f"{folder / DRIVER} is not laid out as this npupack lays out a pack of this download, "
        "so it cannot be "
        "driven. `npupack inspect` shows what it holds."
    )
    try:
        net = Net((folder / DRIVER).read_bytes())
        plugins = [Plugin.read(op) for op in net.of_kind(OpType.PLUGIN)]
        chunks = [dims[0] for dims in plugins[0].input_dims]
        settings = Settings.of(
            {"history": plugins[0].state_shapes[0][2], "chunks": chunks, "share_weights": shared}
        )
        tables = [read_blob(net.producers[int(op.inputs[0])].params) for op in net.of_kind(OpType.GATHER)]
    except DAMAGE:
        raise foreign from None
    expected = [(part.path, sorted(map(part.graph_name, chunks))) for part in parts]
    known_ops = all(op.kind in (*CPU_OPS, OpType.INPUT, OpType.PLUGIN) for op in net.ops)
    if (
        not known_ops
        or len(tables) != 2
        or [(each.path, sorted(each.graphs)) for each in plugins] != expected
    ):
        raise foreign

    again = "Build the pack again."
    for found, wanted in zip(tables, rotary_tables(model.frequencies, settings), strict=True):
        if found.shape != wanted.shape or not np.allclose(found, wanted, rtol=0, atol=1e-6):
            finding = "its rotary tables are not those of the download's frequencies"
            raise verdict.failure(
                str(folder / DRIVER), finding, "a wrong rope theta, or angles in float16", again
            )
    written = runtime_configs(model.configs.config, model.configs.llm_config, settings)
    wanted_keys = parse_json(written[CONFIG_QNN], CONFIG_QNN) | parse_json(written[LLM_CONFIG], LLM_CONFIG)
    found_keys = read_json(folder / CONFIG_QNN) | read_json(folder / LLM_CONFIG)
    for key in DECISIVE_KEYS:
        if found_keys.get(key) != wanted_keys.get(key):
            finding = f"{key} is {found_keys.get(key)}, and the download needs {wanted_keys.get(key)}"
            raise verdict.failure(str(folder / CONFIG_QNN), finding, "an edited config", again)
    return BuiltChip(chip, folder, settings, net)
