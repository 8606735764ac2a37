"""Appends ops to a graph, working out each result's shape."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from pipeline.graph.ir import Array, Graph, Op, Param, Projection, Shape, Tensor

# The compiler tiles wider projections badly, and spills. Slices of rows give the same numbers.
WIDEST_PROJECTION = 1024


class Builder:
    """Results are named `<kind>_<n>`, so that a report can say what computed a tensor."""

    def __init__(self, name: str) -> None:
        self.graph = Graph(name)

    def input(self, name: str, shape: Shape, dtype: str) -> Tensor:
        tensor = Tensor(name, shape, dtype)
        self.graph.inputs.append(tensor)
        return tensor

    def output(self, name: str, tensor: Tensor) -> Tensor:
        """Makes the result of the latest op a graph output, under a name of the caller's."""
        last = self.graph.ops[-1]
        assert last.outputs == (tensor,)
        named = replace(tensor, name=name)
        self.graph.ops[-1] = Op(last.kind, last.inputs, (named,), last.params)
        self.graph.outputs.append(named)
        return named

    def tap(self, name: str, pieces: list[Tensor]) -> None:
        """Marks a value for the numerical check. Its pieces join along axis 1."""
        self.graph.taps[name] = pieces

    def constant(self, name: str, values: Array) -> Tensor:
        with np.errstate(over="ignore"):
            return Tensor(name, values.shape, data=values.astype(np.float16))

    def op(
        self, kind: str, inputs: Sequence[Tensor], shape: Shape, dtype: str = "float16", **params: Param
    ) -> Tensor:
        result = Tensor(f"{kind}_{len(self.graph.ops)}", shape, dtype)
        self.graph.ops.append(Op(kind, tuple(inputs), (result,), params))
        return result

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return self.op("Cast", [x], x.shape, dtype)

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        assert math.prod(shape) == math.prod(x.shape)
        return self.op("Reshape", [x], shape, x.dtype)

    def transpose(self, x: Tensor, *perm: int) -> Tensor:
        return self.op("Transpose", [x], tuple(x.shape[axis] for axis in perm), perm=perm)

    def tile(self, x: Tensor, *multiples: int) -> Tensor:
        shape = tuple(size * times for size, times in zip(x.shape, multiples, strict=True))
        return x if shape == x.shape else self.op("Tile", [x], shape, multiples=multiples)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        return self.op(
            "Concat", parts, _resized(parts[0].shape, axis, sum(p.shape[axis] for p in parts)), axis=axis
        )

    def split(self, x: Tensor, count: int, axis: int) -> list[Tensor]:
        """`count` equal pieces."""
        return self.cut(x, [x.shape[axis] // count] * count, axis)

    def cut(self, x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        """Pieces of these sizes."""
        if len(sizes) == 1:
            return [x]
        stem = f"Split_{len(self.graph.ops)}"
        pieces = [
            Tensor(f"{stem}_{index}", _resized(x.shape, axis, size)) for index, size in enumerate(sizes)
        ]
        cuts = tuple(accumulate(sizes[:-1]))
        self.graph.ops.append(Op("Split", (x,), tuple(pieces), {"axis": axis, "split_index": cuts}))
        return pieces

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self.op("ElementWiseAdd", [a, b], np.broadcast_shapes(a.shape, b.shape))

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        return self.op("ElementWiseMultiply", [a, b], np.broadcast_shapes(a.shape, b.shape))

    def matmul(self, a: Tensor, b: Tensor, *, transposed: bool = False) -> Tensor:
        columns = b.shape[-2 if transposed else -1]
        return self.op("MatMul", [a, b], (*a.shape[:-1], columns), transpose_in1=transposed)

    def softmax(self, x: Tensor) -> Tensor:
        return self.op("Softmax", [x], x.shape, axis=len(x.shape) - 1)

    def silu(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.op("Sigmoid", [x], x.shape))

    def rms_norm(self, x: Tensor, name: str, gamma: Array, eps: float) -> Tensor:
        """Over the last axis."""
        constants = [self.constant(name, gamma), self.constant(f"{name}_beta", np.zeros_like(gamma))]
        return self.op("RmsNorm", [x, *constants], x.shape, epsilon=eps, axes=(len(x.shape) - 1,))

    def linear(self, x: Tensor, name: str, weights: Projection) -> Tensor:
        """Rows of `x` times weights of shape [out, in], plus their bias. The scheme stores the weights."""
        matrix = weights.matrix
        width = len(range(matrix.rows)[weights.rows])
        inputs = [x, Tensor(name, (width, matrix.columns), source=weights)]
        if matrix.bias is not None:
            inputs.append(self.constant(f"{name}_bias", matrix.bias[weights.rows] * weights.factor))
        return self.op("FullyConnected", inputs, (math.prod(x.shape[:-1]), width))

    def slices(
        self, x: Tensor, name: str, weights: Projection, width: int = WIDEST_PROJECTION
    ) -> list[Tensor]:
        """A whole matrix's projection, `width` outputs at a time."""
        pieces = []
        for start in range(0, weights.matrix.rows, width):
            rows = slice(start, start + width)
            factor = weights.factor[rows] if np.ndim(weights.factor) else weights.factor
            pieces.append(self.linear(x, f"{name}_{start}", replace(weights, rows=rows, factor=factor)))
        return pieces


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
