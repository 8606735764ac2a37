"""A graph as plain data: named tensors, and ops in the order they run.

Op kinds and parameters are spelled as Qualcomm's op definitions spell them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from pipeline.mnn.weights import Matrix

Array = NDArray[Any]
Shape = tuple[int, ...]
Param = bool | int | float | tuple[int, ...]
# The ops that compute nothing, and so round nothing.
MOVES = ("Reshape", "Transpose", "Tile", "Concat", "Split")


@dataclass(frozen=True)
class PerTensor:
    """A code stands for (code + offset) * scale."""

    scale: float
    offset: int = 0

    def of_rows(self, rows: slice, factor: float = 1) -> "PerTensor":
        """The encoding of some rows, when their values are multiplied by `factor`."""
        return PerTensor(self.scale * factor, self.offset)

    def decode(self, codes: Array) -> Array:
        """The values, in float32."""
        return (codes.astype(np.float32) + self.offset) * np.float32(self.scale)

    def encode(self, values: Array, dtype: str) -> Array:
        """The nearest codes of this type."""
        limits = np.iinfo(dtype)
        return (
            (np.round(values / np.float32(self.scale)) - self.offset)
            .clip(limits.min, limits.max)
            .astype(dtype)
        )


@dataclass(frozen=True, eq=False)
class PerAxis:
    """A code stands for code * scale, with one scale for each index along `axis`."""

    scales: Array
    axis: int = 0

    def of_rows(self, rows: slice, factor: float = 1) -> "PerAxis":
        return PerAxis(self.scales[rows] * factor, self.axis)

    def decode(self, codes: Array) -> Array:
        return codes * self.scales.reshape(-1, *[1] * (codes.ndim - 1 - self.axis))


@dataclass(frozen=True, eq=False)
class PerBlock:
    """A code of `bits` bits stands for (code + offset) * scale. Both are [rows, blocks in a row]."""

    bits: int
    scales: Array
    offsets: Array

    def of_rows(self, rows: slice, factor: float = 1) -> "PerBlock":
        return PerBlock(self.bits, self.scales[rows] * factor, self.offsets[rows])

    def in_float16(self) -> "PerBlock":
        """As the NPU holds it."""
        return PerBlock(
            self.bits, *(x.astype(np.float16).astype(np.float32) for x in (self.scales, self.offsets))
        )

    def decode(self, codes: Array) -> Array:
        values = codes.reshape(*self.scales.shape, -1) + self.offsets[..., None]
        values *= self.scales[..., None]
        return values.reshape(codes.shape)


Encoding = PerTensor | PerAxis | PerBlock


@dataclass(frozen=True, eq=False)
class Projection:
    """Weights that no scheme has stored yet: `rows` of the CPU model's matrix `name`, times `factor`.

    The factor is one number, or one for each of those rows.
    """

    name: str
    matrix: "Matrix"
    rows: slice = field(default_factory=lambda: slice(None))
    factor: Any = 1


@dataclass(frozen=True, eq=False)
class Tensor:
    """A constant when it has `data`. With an `encoding`, its integers are codes that stand for values.

    A layout gives weights only a `source`. A scheme then gives them their type, data and encoding.
    """

    name: str
    shape: Shape
    dtype: str = "float16"
    data: Array | None = field(default=None, repr=False)
    encoding: Encoding | None = field(default=None, repr=False)
    source: Projection | None = field(default=None, repr=False)

    def values(self, rows: slice = slice(None)) -> Array:
        """What some rows of a constant stand for, in float32."""
        assert self.data is not None
        if self.encoding is None:
            return self.data[rows].astype(np.float32)
        return self.encoding.of_rows(rows).decode(self.data[rows])


@dataclass(frozen=True)
class Op:
    """One operation."""

    kind: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    params: dict[str, Param] = field(default_factory=dict)


@dataclass
class Graph:
    """`taps` names the inner tensors that the numerical check compares."""

    name: str
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    taps: dict[str, list[Tensor]] = field(default_factory=dict)

    @property
    def constants(self) -> list[Tensor]:
        """Each once, in the order of first use."""
        used = (tensor for op in self.ops for tensor in op.inputs)
        return list({t.name: t for t in used if t.data is not None or t.source}.values())

    def masked(self) -> set[str]:
        """The names of the masks, and of the scores that they are added to. These are huge on purpose."""
        names = {tensor.name for tensor in self.inputs if tensor.name.endswith("mask")}
        for op in self.ops:
            if op.kind != "Softmax" and any(tensor.name in names for tensor in op.inputs):
                names.update(tensor.name for tensor in op.outputs)
        return names

    def pruned(self) -> "Graph":
        """Without the ops that no output depends on."""
        needed, ops = {tensor.name for tensor in self.outputs}, []
        for op in reversed(self.ops):
            if any(tensor.name in needed for tensor in op.outputs):
                needed.update(tensor.name for tensor in op.inputs)
                ops.append(op)
        return Graph(self.name, self.inputs, self.outputs, ops[::-1], self.taps)

    def rewritten(self, change: Callable[[Tensor], Tensor]) -> "Graph":
        """The same ops on other tensors. `change` is asked once for each tensor."""
        change = cache(change)
        ops = [
            Op(op.kind, tuple(map(change, op.inputs)), tuple(map(change, op.outputs)), op.params)
            for op in self.ops
        ]
        taps = {name: list(map(change, pieces)) for name, pieces in self.taps.items()}
        return Graph(self.name, list(map(change, self.inputs)), list(map(change, self.outputs)), ops, taps)


def by_token(values: Array) -> Array:
    """[1, heads, tokens, size] as [tokens, heads * size]. Anything else has its tokens first already."""
    if values.ndim == 4:
        values = values[0].transpose(1, 0, 2)
    return values.reshape(len(values), -1).astype(np.float32, copy=False)
