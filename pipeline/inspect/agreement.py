"""Where a chip's binaries disagree with its folder's name, with its llm.mnn and with its manifest entry."""

from collections.abc import Iterator
from math import prod
from posixpath import normpath

from pipeline.chips import CHIPS
from pipeline.errors import BadInput
from pipeline.files.documents import read_json
from pipeline.graph import interface
from pipeline.inspect.contents import Contents
from pipeline.mnn.configs import require_file
from pipeline.mnn.driver import Plugin
from pipeline.pack.discover import CHIP_NAME
from pipeline.pack.manifest import ChipEntry, version_key
from pipeline.pack.runtime_config import CONFIG_QNN, DRIVER
from pipeline.pack.tree import LocalTree
from pipeline.qnn.compiler import runtime_of
from pipeline.qnn.readback import BinaryInfo


def soc_of(binary: BinaryInfo) -> str | None:
    """None for a SoC that is not in the table."""
    return next((chip.soc for chip in CHIPS.values() if chip.soc_model == binary.soc_model), None)


def describe_target(binary: BinaryInfo) -> str:
    return f"v{binary.arch} ({soc_of(binary) or f'soc_model {binary.soc_model}'})"


def disagreements(contents: Contents) -> Iterator[str]:
    """Within the folder. Its name counts only if it is a chip's: on a phone it is the download's."""
    name = contents.folder.absolute().name
    config = {}
    try:
        config = read_json(require_file(contents.folder / CONFIG_QNN))
    except BadInput as error:
        yield str(error)
    targets = {describe_target(binary): path for path, binary in reversed(contents.binaries.items())}
    for target, path in targets.items():
        binary = contents.binaries[path]
        other_soc = name in CHIPS and binary.soc_model != CHIPS[name].soc_model
        if other_soc or (CHIP_NAME.fullmatch(name) and name != f"v{binary.arch}"):
            yield f"{path} is compiled for {target}, not for the chip of the folder {name}"
    if len(targets) > 1:
        yield f"the binaries are for several chips: {', '.join(sorted(targets))}"
    if not contents.driver:
        yield f"{DRIVER} is missing, damaged or not an MNN graph that calls the NPU"
        return
    base = config.get("npu_model_dir", "")
    called = [(normpath(f"./{base}/{plugin.path}"), plugin) for plugin in contents.driver.plugins]
    for path, plugin in called:
        if path not in contents.binaries:
            yield f"{DRIVER} calls {path}, which is missing"
        elif wrong := next(_against_plugin(plugin, contents.binaries[path]), None):
            yield f"{path} {wrong}"
    yield from (f"{DRIVER} never calls {path}" for path in contents.binaries if path not in dict(called))


def _against_plugin(plugin: Plugin, binary: BinaryInfo) -> Iterator[str]:
    """Buffers pass as plain bytes, and stock MNN reorders dimensions, so sizes count and shapes do not."""
    names = [graph.name for graph in binary.graphs]
    if names != plugin.graphs:
        yield f"holds the graphs {names}, and {DRIVER} expects {plugin.graphs}"
        return
    for graph, dims, shapes in zip(binary.graphs, plugin.input_dims, plugin.output_shapes, strict=True):
        inputs, outputs = ({t.name: prod(t.shape) for t in side} for side in (graph.inputs, graph.outputs))
        states = {interface.STATE_IN.format(n): prod(shape) for n, shape in enumerate(plugin.state_shapes)}
        passed = {name: size for name, size in inputs.items() if not name.startswith(interface.STATE_PREFIX)}
        if passed.keys() != set(plugin.inputs) or prod(passed.values()) != prod(dims):
            yield f"has other inputs in {graph.name} than {DRIVER} passes"
        if any(outputs.get(name) != prod(shape) for name, shape in zip(plugin.outputs, shapes, strict=True)):
            yield f"has other outputs in {graph.name} than {DRIVER} declares"
        # MNN counts a history in two-byte values.
        kept = {t.name: inputs[t.name] // (2 if t.dtype == "uint8" else 1) for t in graph.inputs}
        if states != {n: size for n, size in kept.items() if n not in (*passed, interface.HISTORY_MASK)}:
            yield f"has another history in {graph.name} than {DRIVER} keeps"


def against_entry(contents: Contents, entry: ChipEntry) -> Iterator[str]:
    """By names and sizes, since hashes are the audit's."""
    tree, prefix = LocalTree(contents.folder), f"{contents.folder.name}/"
    listed = {file["path"].removeprefix(prefix): file["size"] for file in entry["files"]}
    for path in sorted({*listed, *tree.files("")}):
        if path not in listed:
            yield f"the manifest does not list {path}"
        elif (size := tree.size(path)) != listed[path]:
            found = "is missing" if size is None else f"has {size}"
            yield f"the manifest gives {path} {listed[path]} bytes, and it {found}"
    if not contents.binaries:
        return
    first, build_id = next(iter(contents.binaries.values())), contents.build_id
    if entry["soc"] != soc_of(first):
        yield f"the manifest says {entry['soc']}, and the binaries are for {describe_target(first)}"
    if version_key(entry["min_runtime"]) != version_key(runtime_of(build_id)):
        yield f"the manifest says QAIRT {entry['min_runtime']}, and the binaries need {runtime_of(build_id)}"
    if entry["build"].get("build_id", build_id) != build_id:
        yield f"the manifest says build {entry['build']['build_id']}, and the binaries say {build_id}"
