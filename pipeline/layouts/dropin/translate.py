"""Translate one MNN op into steps, if it treats every token alike and the NPU has its arithmetic.

Nothing here knows a family or a name. MNN works out each tensor's shape for two prompt lengths,
and the difference between the two shows where the tokens lie.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.graph.ir import Array, Projection, Shape
from pipeline.layouts.dropin import steps
from pipeline.layouts.dropin.steps import TokenStep
from pipeline.mnn import schema
from pipeline.mnn.program import Node, unfused
from pipeline.mnn.records import Records, Unsupported
from pipeline.mnn.schema import OpType
from pipeline.mnn.wheel import Probed

PROBED_ROWS = (5, 7)
VIEWS = (
    *(OpType.RESHAPE, OpType.FLATTEN, OpType.SQUEEZE, OpType.UNSQUEEZE, OpType.EXPAND_DIMS),
    *(OpType.CONVERT_TENSOR, OpType.CAST),
)
FUNCTIONS = {
    schema.SIGMOID: steps.SIGMOID,
    schema.TANH: steps.TANH,
    schema.GELU: steps.GELU,
    schema.GELU_EXACT: steps.GELU,
    schema.SILU: steps.SILU,
}
ARITHMETIC = {schema.ADD: steps.ADD, schema.SUBTRACT: steps.SUBTRACT, schema.MULTIPLY: steps.MULTIPLY}


@dataclass(frozen=True)
class Rows:
    """A tensor that holds one token after another. `shape` is that for one token, which grows at `axis`."""

    shape: Shape
    axis: int
    layout: int

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def dims(self) -> Shape:
        """With -1 for the size that depends on the prompt."""
        return (*self.shape[: self.axis], -1, *self.shape[self.axis + 1 :])


class StaysOnCpu(Exception):
    """The NPU would not compute this op as the CPU does."""


def rows_of(probes: Sequence[Mapping[str, Probed]]) -> dict[str, Rows]:
    """The float tensors whose outermost size is a multiple of the prompt's length, and no other is."""
    found = {}
    for name in probes[0].keys() & probes[1].keys():
        first = probes[0][name]
        axis = next((axis for axis, size in enumerate(first.shape) if size != 1), None)
        if axis is None or not first.is_float:
            continue
        before, each, after = first.shape[:axis], first.shape[axis] // PROBED_ROWS[0], first.shape[axis + 1 :]
        grows = all(
            p[name].shape == (*before, each * n, *after) for p, n in zip(probes, PROBED_ROWS, strict=True)
        )
        if grows and each and (first.layout != schema.PACKED or math.prod(first.shape[2:]) == 1):
            found[name] = Rows((*before, each, *after), axis, first.layout)
    return found


class Translator:
    """`constants` are the tensors whose values are the same for any prompt."""

    def __init__(self, rows: Mapping[str, Rows], constants: Mapping[str, Array], records: Records) -> None:
        self.rows, self.constants, self.records = rows, constants, records

    def translate(self, node: Node) -> list[TokenStep] | None:
        """None for an op that stays on the CPU."""
        try:
            return [step for member in unfused(node) for step in self._steps(member)]
        except (StaysOnCpu, Unsupported):
            return None

    def _steps(self, node: Node) -> Iterator[TokenStep]:
        _require(all(name in self.rows for name in node.outputs))
        if node.kind == OpType.BINARY:
            return self._binary(node)
        _require(node.inputs[0] in self.rows)
        if node.kind in VIEWS:
            return self._view(node)
        translations = {
            OpType.CONVOLUTION: self._projection,
            OpType.LAYER_NORM: self._norm,
            OpType.UNARY: self._function,
            OpType.TANH: self._function,
            OpType.RELU: self._function,
            OpType.SLICE: self._split,
            OpType.STRIDED_SLICE: self._slice,
        }
        _require(node.kind in translations)
        return translations[OpType(node.kind)](node)

    def _ends(self, node: Node) -> tuple[Rows, Rows]:
        return self.rows[node.inputs[0]], self.rows[node.outputs[0]]

    def _view(self, node: Node) -> Iterator[TokenStep]:
        source, result = self._ends(node)
        keeps_order = source.shape == result.shape or source.width in source.shape
        _require(source.width == result.width and (node.kind != OpType.CONVERT_TENSOR or keeps_order))
        yield TokenStep(steps.VIEW, node.inputs[:1], node.outputs[0])

    def _projection(self, node: Node) -> Iterator[TokenStep]:
        matrix, (source, result) = self.records.linear(node.name, node.params), self._ends(node)
        common = node.params.table(0)
        _require((source.width, result.width) == (matrix.columns, matrix.rows) and len(node.inputs) == 1)
        _require(common.scalar(9, default=1) == 1 and not common.scalar(13, "?"))
        # The compiler gets a projection wrong unless its inputs come in fours.
        _require(matrix.columns % 4 == 0)
        has_relu = common.scalar(12, "?")
        output = f"{node.name}/linear" if has_relu else node.outputs[0]
        yield TokenStep(steps.PROJECT, node.inputs, output, weights=Projection(node.name, matrix))
        if has_relu:
            yield TokenStep(steps.RELU, (output,), node.outputs[0])

    def _norm(self, node: Node) -> Iterator[TokenStep]:
        source, params, tensor = self.rows[node.inputs[0]], node.params, node.inputs[0]
        first_axis = 1 if source.layout == schema.PACKED else len(source.shape) - len(params.array(0))
        _require(first_axis > source.axis and params.scalar(4, default=1) == 1)
        if len(node.inputs) == 2:
            # It first adds its inputs, and gives that sum as well.
            _require(self.rows.get(node.inputs[1]) == source)
            yield TokenStep(steps.ADD, node.inputs, tensor := node.outputs[0])
        size = math.prod(source.shape[first_axis:])
        gain, bias = self.records.norm_vectors(params)
        values = np.stack([gain, bias] if len(gain) and len(bias) else [np.ones(size), np.zeros(size)])
        is_rms = params.scalar(6, "?")
        _require(values.shape == (2, size))
        kind = steps.RMS_NORM if is_rms else steps.LAYER_NORM
        yield TokenStep(kind, (tensor,), node.outputs[-1], values, params.scalar(1, "f"))

    def _function(self, node: Node) -> Iterator[TokenStep]:
        (x,), (result,) = node.inputs, node.outputs
        operation = schema.TANH if node.kind == OpType.TANH else node.params.scalar(0)
        if node.kind == OpType.RELU:
            _require(node.params.scalar(0, "f") == 0)
            yield TokenStep(steps.RELU, (x,), result)
        elif operation == schema.SQUARE:
            yield TokenStep(steps.MULTIPLY, (x, x), result)
        elif operation == schema.NEGATE:
            yield from _times(x, np.array([-1.0]), result)
        else:
            _require(operation in FUNCTIONS)
            yield TokenStep(FUNCTIONS[operation], (x,), result)

    def _binary(self, node: Node) -> Iterator[TokenStep]:
        (first, second), (result,), operation = node.inputs, node.outputs, node.params.scalar(0)
        has_activation = node.params.scalar(2)
        _require(not has_activation and any(name in self.rows for name in node.inputs))
        values = {name: self._operand(name, self.rows[result]) for name in node.inputs}
        by = values[second]
        if operation == schema.DIVIDE and by is not None and by.all():
            yield from _times(first, 1 / by, result)
        elif operation == schema.POWER and by is not None and by.tolist() in ([2], [3]):
            yield TokenStep(steps.MULTIPLY, (first, first), result if by == 2 else f"{result}/square")
            if by == 3:
                yield TokenStep(steps.MULTIPLY, (first, f"{result}/square"), result)
        elif operation == schema.MULTIPLY_SILU and by is None and values[first] is None:
            yield TokenStep(steps.SILU, (second,), f"{result}/silu")
            yield TokenStep(steps.MULTIPLY, (f"{result}/silu", first), result)
        else:
            _require(operation in ARITHMETIC)
            constant = f"{result}/constant"
            yield from (TokenStep(steps.CONSTANT, (), constant, v) for v in values.values() if v is not None)
            inputs = tuple(name if values[name] is None else constant for name in node.inputs)
            yield TokenStep(ARITHMETIC[operation], inputs, result)

    def _operand(self, name: str, result: Rows) -> Array | None:
        """A constant as one number or as one row, and None for a tensor with a row for each token."""
        if name not in self.constants:
            _require(name in self.rows and self.rows[name].shape == result.shape)
            return None
        values = self.constants[name].astype(np.float32)
        _require(values.size == 1 or values.ndim - values.shape.count(1) < len(result.shape) - result.axis)
        return values.ravel() if values.size == 1 else np.broadcast_to(values, result.shape).ravel()

    def _split(self, node: Node) -> Iterator[TokenStep]:
        start = 0
        for output in node.outputs:
            yield self._columns(node.inputs[0], node.params.scalar(0), start, output)
            start += self.rows[output].shape[node.params.scalar(0)]

    def _slice(self, node: Node) -> Iterator[TokenStep]:
        from_onnx, bounds = node.params.scalar(7) == 1, [self.constants.get(name) for name in node.inputs[1:]]
        numbers = [int(bound.item()) for bound in bounds if bound is not None and bound.size == 1]
        _require(from_onnx and len(numbers) == len(bounds) >= 3 and numbers[3:] in ([], [1]))
        start, stop, axis = numbers[:3]
        start, *_ = slice(start, stop).indices(self.rows[node.inputs[0]].shape[axis])
        yield self._columns(node.inputs[0], axis, start, node.outputs[0])

    def _columns(self, tensor: str, axis: int, start: int, output: str) -> TokenStep:
        source = self.rows[tensor]
        axis %= len(source.shape)
        _require(axis > source.axis and math.prod(source.shape[:axis]) == 1)
        first = start * math.prod(source.shape[axis + 1 :])
        return TokenStep(steps.COLUMNS, (tensor,), output, np.array([first, first + self.rows[output].width]))


def _times(tensor: str, factor: Array, result: str) -> Iterator[TokenStep]:
    yield TokenStep(steps.CONSTANT, (), f"{result}/constant", factor)
    yield TokenStep(steps.MULTIPLY, (tensor, f"{result}/constant"), result)


def _require(condition: object) -> None:
    if not condition:
        raise StaysOnCpu
