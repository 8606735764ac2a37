"""An MNN graph as ops joined by tensors."""

from collections import defaultdict
from dataclasses import dataclass

from pipeline.graph.ir import Array
from pipeline.mnn.flat import Table
from pipeline.mnn.schema import BLOB_TYPES, OpType

# Ops that only change a tensor's layout.
GLUE = (OpType.RESHAPE, OpType.CONVERT_TENSOR, OpType.CAST)


@dataclass(frozen=True, eq=False)
class NetOp:
    """`inputs` is a view of the buffer. `params` is the table whose slots depend on `kind`."""

    kind: int
    name: str
    inputs: Array
    outputs: Array
    params: Table

    def is_a(self, kind: OpType, operation: int) -> bool:
        """Whether this is that unary or binary operation."""
        return self.kind == kind and self.params.scalar(0) == operation


def _read_op(op: Table) -> NetOp:
    return NetOp(op.scalar(5), op.text(3), op.array(0), op.array(4), op.table(2))


class Net:
    """Exporters leave dead ops whose inputs nothing produces, so the graph is not validated whole."""

    def __init__(self, buffer: bytes | bytearray) -> None:
        self.root = Table.root(buffer)
        self.ops = list(map(_read_op, self.root.tables(3)))
        # Those of the subgraphs, whose tensors have numbers of their own.
        self.inner_ops = [_read_op(op) for graph in self.root.tables(10) for op in graph.tables(4)]
        self.outputs = self.root.texts(4)
        self.tensors = self.root.texts(7)
        self.has_subgraphs = bool(self.root.tables(10))
        self.producers = {int(tensor): op for op in self.ops for tensor in op.outputs}
        self.consumers: dict[int, list[NetOp]] = defaultdict(list)
        for op in self.ops:
            for tensor in op.inputs:
                self.consumers[int(tensor)].append(op)

    def of_kind(self, *kinds: OpType) -> list[NetOp]:
        return [op for op in self.ops if op.kind in kinds]

    def before(self, tensor: int) -> NetOp:
        """The op that computes a tensor, looking through glue."""
        op = self.producers[int(tensor)]
        for _ in self.ops:
            if op.kind not in GLUE:
                break
            op = self.producers[int(op.inputs[0])]
        return op

    def after(self, tensor: int) -> list[NetOp]:
        """The ops that use a tensor's values, looking through glue."""
        found, waiting, seen = [], [int(tensor)], set()
        while waiting:
            current = waiting.pop()
            seen.add(current)
            for op in self.consumers[current]:
                if op.kind not in GLUE:
                    found.append(op)
                elif op.inputs[0] == current and int(op.outputs[0]) not in seen:
                    waiting.append(int(op.outputs[0]))
        return found


def read_blob(blob: Table) -> Array:
    """The values of a constant, in its shape."""
    code = blob.scalar(2, default=BLOB_TYPES["float32"][0])
    dtype, slot = {code: (dtype, slot) for dtype, (code, slot) in BLOB_TYPES.items()}[code]
    return blob.array(slot, dtype).reshape(blob.array(0))
