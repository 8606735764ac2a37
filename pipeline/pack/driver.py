"""qnn/llm.mnn: the MNN graph that looks up the rotary rows and calls each binary in turn."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from pipeline.architecture import Architecture
from pipeline.graph import interface
from pipeline.graph.ir import Array
from pipeline.graph.parts import Part, cut
from pipeline.graph.rotary import rotary_tables
from pipeline.mnn import schema
from pipeline.mnn.flat import serialize
from pipeline.mnn.schema import BLOB_TYPES, PARAMETER_TAGS, OpType
from pipeline.settings import Settings

NCHW, FROM_ONNX = np.uint8(0), np.uint8(3)
FLOAT, INT = BLOB_TYPES["float32"][0], BLOB_TYPES["int32"][0]


def write_driver(
    arch: Architecture, frequencies: Array, settings: Settings, graph_orders: Sequence[Sequence[str]]
) -> bytes:
    """`graph_orders` has each binary's graph names in the binary's own order, which MNN insists on."""
    net = _Net()
    hidden = net.input("input_ids", FLOAT, -1, 1, arch.hidden)
    mask = net.input("attention_mask", FLOAT, 1, 1, -1, -1)
    position_ids = net.input("position_ids", INT, 1, -1)
    logits_index = net.input("logits_index", INT, 1)

    positions = net.op(OpType.RESHAPE, "positions", [position_ids], {0: _ints(-1), 1: NCHW})
    shared = {}
    for name, table in zip((interface.COS, interface.SIN), rotary_tables(frequencies, settings), strict=True):
        shared[name] = net.op(OpType.GATHER, name, [net.constant(f"{name}_table", table), positions])
    floor = net.constant("mask_floor", np.array(interface.MASK_FLOOR, np.float32))
    shared[interface.CHUNK_MASK] = net.op(
        OpType.BINARY, "chunk_mask", [mask, floor], {0: schema.MAXIMUM, 1: FLOAT}
    )

    new_kv = []
    for part, order in zip(cut(arch), graph_orders, strict=True):
        if part.is_head:
            # The sampler reads row 0 unless the chunk was padded, so only the rows it asks for go on.
            bounds = {"rows_end": 2**31 - 1, "rows_axis": 0, "rows_step": 1}
            rest = [net.constant(name, _ints(value)) for name, value in bounds.items()]
            hidden = net.op(
                OpType.STRIDED_SLICE, "wanted_rows", [hidden, logits_index, *rest], {0: INT, 1: FLOAT, 7: 1}
            )
        feeds = {**shared, interface.HIDDEN_IN: hidden}
        inputs = [feeds[name] for name in interface.inputs(arch, part, 1)]
        outputs = [interface.LOGITS] if part.is_head else [f"hidden_{part.index}", f"kv_{part.index}"]
        params = {0: "QNN", 1: _plugin_attributes(arch, part, settings, order)}
        hidden = net.op(OpType.PLUGIN, f"npu_part{part.index}", inputs, params, outputs)
        new_kv += outputs[1:]
    # A host that sets "hidden_states": true reads every layer's new K and V here.
    net.op(OpType.CONCAT, "hidden_states", new_kv, {0: 0})
    return serialize(
        {0: "npupack", 3: net.ops, 4: [interface.LOGITS, "hidden_states"], 6: FROM_ONNX, 7: net.tensors}
    )


def _plugin_attributes(arch: Architecture, part: Part, settings: Settings, order: Sequence[str]) -> list[Any]:
    rows_of = {part.graph_name(rows): rows for rows in settings.chunks}
    sizes = [rows_of[name] for name in order]
    dims = [dim for rows in sizes for shape in interface.inputs(arch, part, rows).values() for dim in shape]
    attributes: list[Any] = [
        {3: "path", 0: part.path},
        {3: "inputs", 7: {0: list(interface.inputs(arch, part, 1))}},
        {3: "outputs", 7: {0: list(interface.outputs(arch, part, 1))}},
        {3: "allGraphName", 7: {0: list(order)}},
        {3: "allInputShape", 7: {1: _ints(*dims)}},
    ]
    for number, rows in enumerate(sizes):
        for index, shape in enumerate(interface.outputs(arch, part, rows).values()):
            attributes.append({3: f"o_{number}_{index}", 6: {0: _ints(*shape), 1: NCHW, 2: FLOAT}})
    if not part.is_head:
        # Lists become untyped FlexBuffer vectors; MNN crashes on typed ones.
        shapes = [list(interface.state_shape(arch, 1))] * 2
        state = {"number": len(shapes), "max_length": settings.history, "axis": 2, "shape": shapes}
        attributes.append({3: "seq_len", 7: {1: _ints(*sizes)}})
        attributes.append({3: "state", 6: _blob(np.frombuffer(flexbuffers.Dumps(state), np.uint8))})
    return attributes


def _ints(*values: int) -> Array:
    return np.array(values, np.int32)


def _blob(values: Array) -> dict[int, Any]:
    data_type, slot = BLOB_TYPES[values.dtype.name]
    return {0: _ints(*values.shape), 1: NCHW, 2: data_type, slot: values}


class _Net:
    """Ops in the order they run. A tensor is known by its name."""

    def __init__(self) -> None:
        self.ops: list[dict[int, Any]] = []
        self.tensors: list[str] = []

    def op(
        self,
        kind: OpType,
        name: str,
        inputs: Sequence[str],
        params: Mapping[int, Any] | None = None,
        outputs: Sequence[str] = (),
    ) -> str:
        """Returns its first output, which by default has the op's own name."""
        outputs = outputs or [name]
        self.tensors += outputs
        reads, writes = (_ints(*map(self.tensors.index, side)) for side in (inputs, outputs))
        parameter = {1: np.uint8(PARAMETER_TAGS[kind]), 2: params} if params else {}
        self.ops.append({0: reads, **parameter, 3: name, 4: writes, 5: kind})
        return outputs[0]

    def input(self, name: str, data_type: int, *dims: int) -> str:
        return self.op(OpType.INPUT, name, [], {0: _ints(*dims), 1: data_type, 2: NCHW})

    def constant(self, name: str, values: Array) -> str:
        return self.op(OpType.CONST, name, [], _blob(values))
