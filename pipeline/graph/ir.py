"""A graph as plain data: named tensors, and ops in the order they run.

Op kinds and parameters are spelled as Qualcomm's op definitions spell them.
"""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Param = bool | int | float | tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    """A constant when it has `data`. An int8 constant has one scale per row."""

    name: str
    shape: Shape
    dtype: str = "float16"
    data: Array | None = field(default=None, repr=False)
    scales: Array | None = field(default=None, repr=False)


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
