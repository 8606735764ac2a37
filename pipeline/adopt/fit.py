"""Where a source visibly is not the model of a pack. Other weights of the same shape do not show."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod

import numpy as np

from pipeline.files.documents import read_json
from pipeline.graph import interface
from pipeline.graph.ir import Array
from pipeline.graph.rotary import rotary_tables
from pipeline.layouts.dropin.model import CutModel
from pipeline.mnn.configs import CONFIG, Configs
from pipeline.mnn.driver import Driver
from pipeline.mnn.flat import DAMAGE
from pipeline.mnn.model import Model
from pipeline.mnn.net import read_blob
from pipeline.mnn.program import Node, Program, needed, unfused
from pipeline.mnn.schema import OpType
from pipeline.settings import Settings
from pipeline.source.locate import Source
from pipeline.source.selection import GGUF

# Another tool may round its frequencies otherwise. Another rope theta is off by about 1.
ROTARY_TOLERANCE = 0.05
ROTARY_ROWS, ROTARY_STEP = 2048, 16


def misfits(configs: Configs, driver: Driver, model: Model) -> Iterator[str]:
    """A chip's configs and llm.mnn against the MNN model that its CPU half would be."""
    arch = model.arch
    facts = [
        ("hidden size", configs.get("hidden_size", arch.hidden), arch.hidden),
        ("layer count", configs.get("layer_nums", arch.layers), arch.layers),
        ("tie_embeddings", _tie(configs), _tie(model.configs)),
    ]
    for op in driver.net.of_kind(OpType.INPUT):
        if op.name == "input_ids":
            facts += [("hidden size", int(n), arch.hidden) for n in op.params.array(0)[-1:] if n > 0]
    if states := [shape for plugin in driver.plugins for shape in plugin.state_shapes]:
        # A pack for the hand-off keeps no history for its last layer.
        last_has_none = driver.plugins[-1].outputs == [interface.NEW_KV]
        facts.append(("layer count", len(states) // 2 + last_has_none, arch.layers))
        if prod(states[0]) % (width := arch.kv_heads * arch.head_dim):
            yield f"the pack's history is {list(states[0])}, and the source's keys are {width} wide"
    for plugin in driver.plugins:
        if logits := dict(zip(plugin.outputs, plugin.output_shapes[0], strict=True)).get(interface.LOGITS):
            facts.append(("vocabulary", logits[-1], arch.vocabulary))
    yield from dict.fromkeys(
        f"the pack's {name} is {has}, and the source's is {wants}"
        for name, has, wants in facts
        if has != wants
    )
    if not all(_has_frequencies(table, model.frequencies) for table in _rotary_tables(driver)):
        yield "the pack's rotary tables are not those of the source's frequencies"


def dropin_misfits(configs: Configs, driver: Driver, model: CutModel) -> Iterator[str]:
    """A dropin driver keeps its CPU model's ops, which must read the same places of the weight file."""
    for name, has, wants in (
        ("hidden size", configs.get("hidden_size"), model.embedding.columns),
        ("tie_embeddings", _tie(configs), _tie(model.configs)),
    ):
        if has != wants:
            yield f"the pack's {name} is {has}, and the source's is {wants}"
    ours, theirs = Program.read(driver.content), model.cut.program
    if _numbers(ours.nodes) != _numbers(needed(theirs.main.nodes, theirs.main.outputs)):
        yield "the pack's llm.mnn has other projections or constants than the source's"


def _numbers(nodes: Sequence[Node]) -> set[bytes]:
    """Where each projection's weights lie, and the float constants, such as rotary frequencies."""
    slots = {OpType.CONVOLUTION: (6, "<i8"), OpType.CONST: (7, "<f4")}
    members = (member for node in nodes for member in unfused(node) if member.kind in slots)
    return {member.params.array(*slots[OpType(member.kind)]).tobytes() for member in members} - {b""}


def conversion_misfits(source: Source, hidden: int, layers: int) -> Iterator[str]:
    """A checkpoint or a GGUF file against the model in the pack's cpu/."""
    stated = _gguf_shape(source) if source.kind == GGUF else _checkpoint_shape(source)
    for name, has, wants in zip(("hidden size", "layer count"), (hidden, layers), stated, strict=True):
        if has != wants:
            yield f"the pack's {name} is {has}, and the source's is {wants}"


def _checkpoint_shape(source: Source) -> list[object]:
    config = read_json(source.folder / CONFIG)
    config = config.get("text_config") or config
    return [config.get("hidden_size"), config.get("num_hidden_layers")]


def _gguf_shape(source: Source) -> list[object]:
    from pipeline.source.gguf_header import read_header

    path = source.folder / source.names[0]
    config = read_header(path, path, path.stat().st_size).skeleton.config
    return [config.hidden_size, config.num_hidden_layers]


def _tie(configs: Configs) -> object:
    """The same for either spelling of `tie_embeddings`."""
    keys = ("weight_offset", "alpha_offset", "alpha_size", "quant_bit")
    return [configs.tie[key] for key in keys] if configs.tie else None


def _rotary_tables(driver: Driver) -> Iterator[Array]:
    """The float constants that are looked up by row, and whose first row is that of the angle 0."""
    for op in driver.net.of_kind(OpType.GATHER):
        with suppress(*DAMAGE):
            constant = driver.net.before(op.inputs[0])
            table = read_blob(constant.params).squeeze() if constant.kind == OpType.CONST else np.empty(0)
            if table.ndim == 2 and table.dtype == np.float32 and np.isin(np.abs(table[0]), (0, 1)).all():
                yield table


def _has_frequencies(table: Array, frequencies: Array) -> bool:
    """Each column is the cosine or the sine of one of the frequencies, in whatever order and sign."""
    if table.shape[1] not in [len(frequencies) * copies for copies in (1, 2, 4)]:
        return False
    found = np.abs(table[:ROTARY_ROWS:ROTARY_STEP])
    wanted = np.abs(np.hstack([*rotary_tables(frequencies, Settings(history=ROTARY_ROWS)).values()]))[
        ::ROTARY_STEP
    ]
    distances = np.abs(found[:, :, None] - wanted[: len(found), None, :]).max(axis=0)
    return bool(distances.min(axis=1).max() <= ROTARY_TOLERANCE)
