"""Write and read a pack's driver, qnn/llm.mnn: the MNN graph whose Plugin ops call the binaries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from pipeline.graph import interface
from pipeline.graph.ir import Array, Graph, Shape
from pipeline.mnn.flat import DAMAGE, serialize
from pipeline.mnn.net import Net, NetOp, read_blob
from pipeline.mnn.program import Node, blob, ints
from pipeline.mnn.schema import BLOB_TYPES, PARAMETER_TAGS, OpType

NCHW, FROM_ONNX = np.uint8(0), np.uint8(3)
FLOAT, INT = BLOB_TYPES["float32"][0], BLOB_TYPES["int32"][0]
MAX_DRIVER_BYTES = 64 << 20


@dataclass(frozen=True)
class Plugin:
    """One Plugin op. `graphs`, `input_dims`, `output_shapes` and `rows` have one entry per graph.

    MNN keeps a history of two-byte values for each of `state_shapes`, whose slots lie along `state_axis`.
    """

    path: str
    inputs: list[str]
    outputs: list[str]
    graphs: list[str]
    input_dims: list[list[int]]
    output_shapes: list[list[Shape]]
    state_shapes: list[Shape]
    state_axis: int
    rows: list[int]

    @classmethod
    def calling(cls, path: str, graphs: Sequence[Graph], state_bytes: int = 2) -> "Plugin":
        """For a binary that holds these graphs in this order."""
        inputs, outputs = (
            [
                [t for t in getattr(graph, side) if not t.name.startswith(interface.STATE_PREFIX)]
                for graph in graphs
            ]
            for side in ("inputs", "outputs")
        )
        states = [t.shape for t in graphs[0].inputs if t.name.startswith(interface.STATE_IN.format(""))]
        # MNN counts a history in two-byte values, and gives garbage with no message if the count is wrong.
        states = [(*shape[:-1], shape[-1] * state_bytes // 2) for shape in states]
        return cls(
            path,
            [tensor.name for tensor in inputs[0]],
            [tensor.name for tensor in outputs[0]],
            [graph.name for graph in graphs],
            [[dim for tensor in own for dim in tensor.shape] for own in inputs],
            [[tensor.shape for tensor in own] for own in outputs],
            states,
            2,
            [own[0].shape[0] for own in inputs] if states else [],
        )

    @classmethod
    def read(cls, op: NetOp | Node) -> "Plugin":
        attributes = {attribute.text(3): attribute for attribute in op.params.tables(1)}
        inputs, outputs, graphs = (
            attributes[key].table(7).texts(0) for key in ("inputs", "outputs", "allGraphName")
        )
        dims = attributes["allInputShape"].table(7).array(1).reshape(len(graphs), -1).tolist()
        shapes = [
            [
                tuple(attributes[f"o_{graph}_{index}"].table(6).array(0).tolist())
                for index in range(len(outputs))
            ]
            for graph in range(len(graphs))
        ]
        states, axis, rows = [], 2, list[int]()
        if "state" in attributes:
            state = flexbuffers.Loads(read_blob(attributes["state"].table(6)).tobytes())
            axis, kept = state["axis"], state["shape"][: state["number"]]
            states = [(*shape[:axis], state["max_length"], *shape[axis + 1 :]) for shape in kept]
            rows = attributes["seq_len"].table(7).array(1).tolist() if "seq_len" in attributes else []
        return cls(attributes["path"].text(0), inputs, outputs, graphs, dims, shapes, states, axis, rows)

    @property
    def history(self) -> int:
        """Its slots, or 0 if it keeps none."""
        return self.state_shapes[0][self.state_axis] if self.state_shapes else 0

    def parameters(self) -> dict[int, Any]:
        """The op's parameter table."""
        attributes: list[Any] = [
            {3: "path", 0: self.path},
            {3: "inputs", 7: {0: self.inputs}},
            {3: "outputs", 7: {0: self.outputs}},
            {3: "allGraphName", 7: {0: self.graphs}},
            {3: "allInputShape", 7: {1: ints(*(dim for dims in self.input_dims for dim in dims))}},
        ]
        for number, shapes in enumerate(self.output_shapes):
            for index, shape in enumerate(shapes):
                attributes.append({3: f"o_{number}_{index}", 6: {0: ints(*shape), 1: NCHW, 2: FLOAT}})
        if self.state_shapes:
            # Lists become untyped FlexBuffer vectors; MNN crashes on typed ones.
            axis = self.state_axis
            slots = [[*shape[:axis], 1, *shape[axis + 1 :]] for shape in self.state_shapes]
            state = {"number": len(slots), "max_length": self.history, "axis": axis, "shape": slots}
            attributes.append({3: "seq_len", 7: {1: ints(*self.rows)}})
            attributes.append({3: "state", 6: blob(np.frombuffer(flexbuffers.Dumps(state), np.uint8))})
        return {0: "QNN", 1: attributes}


@dataclass(frozen=True)
class Driver:
    """A driver's bytes, its graph, and its calls to the NPU in the order they run."""

    content: bytes
    net: Net
    plugins: list[Plugin]

    @classmethod
    def parse(cls, content: bytes) -> "Driver | None":
        """None for anything but an MNN graph that calls the NPU."""
        try:
            net = Net(content)
            plugins = [Plugin.read(op) for op in (*net.ops, *net.inner_ops) if op.kind == OpType.PLUGIN]
        except (*DAMAGE, TypeError):
            return None
        return cls(content, net, plugins) if plugins else None

    @classmethod
    def read(cls, path: Path) -> "Driver | None":
        return (
            cls.parse(path.read_bytes())
            if path.is_file() and path.stat().st_size <= MAX_DRIVER_BYTES
            else None
        )

    def key(self) -> bytes:
        return self.content

    def __reduce__(self) -> tuple[Any, ...]:
        return Driver.parse, (self.content,)


class NetWriter:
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
        reads, writes = (ints(*map(self.tensors.index, side)) for side in (inputs, outputs))
        parameter = {1: np.uint8(PARAMETER_TAGS[kind]), 2: params} if params else {}
        self.ops.append({0: reads, **parameter, 3: name, 4: writes, 5: kind})
        return outputs[0]

    def input(self, name: str, data_type: int, *dims: int) -> str:
        return self.op(OpType.INPUT, name, [], {0: ints(*dims), 1: data_type, 2: NCHW})

    def constant(self, name: str, values: Array) -> str:
        return self.op(OpType.CONST, name, [], blob(values))

    def reshape(self, name: str, x: str, *dims: int) -> str:
        return self.op(OpType.RESHAPE, name, [x], {0: ints(*dims), 1: NCHW})

    def binary(self, name: str, operation: int, a: str, b: str) -> str:
        """Of float32 tensors."""
        return self.op(OpType.BINARY, name, [a, b], {0: operation, 1: FLOAT})

    def slice(
        self, name: str, x: str, begin: str | int, end: str | int, axis: int, data_type: int = FLOAT
    ) -> str:
        """`x[begin:end]` along one axis. A bound is a number, or a tensor that holds one."""
        stem = name.removeprefix("wanted_")
        given = {"begin": begin, "end": end, "axis": axis, "step": 1}
        bounds = [
            v if isinstance(v, str) else self.constant(f"{stem}_{key}", ints(v)) for key, v in given.items()
        ]
        return self.op(OpType.STRIDED_SLICE, name, [x, *bounds], {0: INT, 1: data_type, 7: 1})

    def finish(self, outputs: list[str]) -> bytes:
        return serialize({0: "npupack", 3: self.ops, 4: outputs, 6: FROM_ONNX, 7: self.tensors})
