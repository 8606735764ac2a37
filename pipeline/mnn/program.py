"""An MNN graph as ops between named tensors, which can be regrouped and written out again.

An op's parameters are never decoded on the way, so ops that npupack does not know survive unchanged.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pipeline.graph.ir import Array
from pipeline.mnn import schema
from pipeline.mnn.flat import Table, serialize
from pipeline.mnn.schema import BLOB_TYPES, PARAMETER_TAGS, OpType

NO_TABLE = Table(b"", 0)


@dataclass(frozen=True, eq=False)
class Node:
    """One op. `tag` says which table of MNN's schema `params` is."""

    kind: int
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    params: Table = NO_TABLE
    tag: int = 0
    default_format: int = schema.NHWC


@dataclass(frozen=True)
class Body:
    """Ops in the order they run, with the tensors that go in and come out."""

    nodes: Sequence[Node]
    inputs: Sequence[str]
    outputs: Sequence[str]


@dataclass(frozen=True)
class Program:
    """`subgraphs` are the bodies of If and While ops, each before any that calls it.

    `ranges` has the exporter's calibration by tensor, and `origin` is the root that it was read from.
    """

    main: Body
    subgraphs: Mapping[str, Body] = field(default_factory=dict)
    ranges: Mapping[str, Table] = field(default_factory=dict)
    origin: Table = NO_TABLE

    @classmethod
    def read(cls, buffer: bytes) -> "Program":
        root, ranges = Table.root(buffer), {}

        def nodes_of(table: Table, ops: int, tensors: int, described: int) -> tuple[list[Node], list[str]]:
            names = table.texts(tensors)
            counts = Counter(names)
            names = [name if counts[name] == 1 else f"{name}#{index}" for index, name in enumerate(names)]
            ranges.update({names[d.scalar(1)]: d.table(4) for d in table.tables(described) if d.table(4)})
            return [_read_node(op, names) for op in table.tables(ops)], names

        nodes, _ = nodes_of(root, 3, 7, 1)
        main = Body(nodes, [n.outputs[0] for n in nodes if n.kind == OpType.INPUT], root.texts(4))
        subgraphs = {}
        for graph in root.tables(10):
            nodes, names = nodes_of(graph, 4, 3, 5)
            inputs, outputs = ([names[index] for index in graph.array(slot)] for slot in (1, 2))
            subgraphs[graph.text(0)] = Body(nodes, inputs, outputs)
        return cls(main, subgraphs, ranges, root)

    def write(self) -> bytes:
        ops, index, described = self._numbered(self.main)
        # MNN takes an empty list of ranges or of subgraphs for a sign that the graph has some.
        root: dict[int, Any] = {0: "npupack", 3: ops, 4: list(self.main.outputs), 7: list(index)}
        root[6] = np.uint8(self.origin.scalar(6, "B", default=3))
        optional = {1: described, 2: self.origin.table(2), 10: list(map(self._subgraph, self.subgraphs))}
        return serialize(root | {slot: value for slot, value in optional.items() if value})

    def _subgraph(self, name: str) -> dict[int, Any]:
        body = self.subgraphs[name]
        ops, index, described = self._numbered(body)
        inputs, outputs = (ints(*map(index.__getitem__, side)) for side in (body.inputs, body.outputs))
        return {0: name, 1: inputs, 2: outputs, 3: list(index), 4: ops} | (
            {5: described} if described else {}
        )

    def _numbered(self, body: Body) -> tuple[list[Any], dict[str, int], list[Any]]:
        names = dict.fromkeys(name for node in body.nodes for name in (*node.inputs, *node.outputs))
        index = {name: number for number, name in enumerate(names)}
        ops = []
        for node in body.nodes:
            reads, writes = (ints(*map(index.__getitem__, side)) for side in (node.inputs, node.outputs))
            params = {1: np.uint8(node.tag), 2: node.params} if node.params else {}
            ops.append(
                {0: reads, **params, 3: node.name, 4: writes, 5: node.kind, 6: np.uint8(node.default_format)}
            )
        return ops, index, [{1: index[name], 4: self.ranges[name]} for name in names if name in self.ranges]

    @property
    def nodes(self) -> list[Node]:
        """Those of every body."""
        return [node for body in (self.main, *self.subgraphs.values()) for node in body.nodes]


def _read_node(op: Table, names: Sequence[str]) -> Node:
    inputs, outputs = (tuple(names[index] for index in op.array(slot).tolist()) for slot in (0, 4))
    default_format = op.scalar(6, "B", default=schema.NHWC)
    return Node(op.scalar(5), op.text(3), inputs, outputs, op.table(2), op.scalar(1, "B"), default_format)


def ints(*values: int) -> Array:
    return np.array(values, np.int32)


def new_node(
    kind: OpType, inputs: Iterable[str], outputs: Sequence[str], params: Mapping[int, Any] | Table = NO_TABLE
) -> Node:
    """An op named after its first output."""
    table = params if isinstance(params, Table) else Table.root(serialize(params))
    tag = PARAMETER_TAGS[kind] if table else 0
    return Node(kind, outputs[0], tuple(inputs), tuple(outputs), table, tag, schema.NCHW)


def input_node(name: str, dims: Iterable[int], layout: int = schema.NCHW, dtype: str = "float32") -> Node:
    return new_node(OpType.INPUT, [], [name], {0: ints(*dims), 1: BLOB_TYPES[dtype][0], 2: np.uint8(layout)})


def blob(values: Array) -> dict[int, Any]:
    data_type, slot = BLOB_TYPES[values.dtype.name]
    return {0: ints(*values.shape), 1: np.uint8(schema.NCHW), 2: data_type, slot: values}


def needed(nodes: Sequence[Node], outputs: Iterable[str]) -> list[Node]:
    """The ops that these tensors depend on, in their order. Exporters leave dead ones."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def weights_of(node: Node) -> int:
    """How many a projection has. Any other op has none."""
    if node.kind != OpType.CONVOLUTION:
        return 0
    return node.params.table(0).scalar(10) * node.params.table(0).scalar(11)


def unfused(node: Node) -> list[Node]:
    """The ops that MNN's CPU makes of a FusedLinear op, which no release on PyPI loads. Any other stays."""
    if node.kind != OpType.FUSED_LINEAR:
        return [node]
    convolutions, gated = node.params.tables(0), node.params.scalar(1, "?")
    source, nodes = node.inputs[0], []
    if node.params.scalar(2, "?"):
        source = f"{node.name}/normed"
        nodes.append(
            new_node(OpType.LAYER_NORM, node.inputs, [node.outputs[-1], source], node.params.table(3))
        )
    results = [f"{node.name}/gate", f"{node.name}/up"] if gated else node.outputs
    for table, result in zip(convolutions, results, strict=False):
        nodes.append(new_node(OpType.CONVOLUTION, [source], [result], table))
    if gated:
        nodes.append(new_node(OpType.BINARY, results[::-1], node.outputs[:1], {0: schema.MULTIPLY_SILU}))
    return [replace(member, default_format=node.default_format) for member in nodes]


def for_wheel(graph: bytes) -> bytes:
    """The same computation in ops that the `mnn` package runs."""
    program = Program.read(graph)
    if all(node.kind != OpType.FUSED_LINEAR for node in program.nodes):
        return graph

    def plain(body: Body) -> Body:
        return replace(body, nodes=[member for node in body.nodes for member in unfused(node)])

    subgraphs = {name: plain(body) for name, body in program.subgraphs.items()}
    return replace(program, main=plain(program.main), subgraphs=subgraphs).write()
