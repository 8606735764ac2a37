"""What a stretch computes for each token, free of MNN's layouts, and the NPU graph that computes it."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.graph.builder import Builder
from pipeline.graph.ir import Array, Graph, Projection, Tensor
from pipeline.mnn.weights import Matrix

VIEW, CONSTANT, PROJECT, COLUMNS, SILU = "view", "constant", "project", "columns", "silu"
ADD, SUBTRACT, MULTIPLY = "ElementWiseAdd", "ElementWiseSubtract", "ElementWiseMultiply"
SIGMOID, TANH, GELU, RELU, RMS_NORM, LAYER_NORM = "Sigmoid", "Tanh", "Gelu", "Relu", "RmsNorm", "LayerNorm"

# The arithmetic that exporters spell GELU in, and inputs that tell it from any other function.
CURVES: dict[str, Callable[..., Any]] = {
    VIEW: np.positive,
    ADD: np.add,
    SUBTRACT: np.subtract,
    MULTIPLY: np.multiply,
    TANH: np.tanh,
}
SAMPLES = np.concatenate([np.linspace(-8, 8, 65), [-200, 200]])
GELU_SAMPLES = np.array([x * (1 + math.erf(x / math.sqrt(2))) / 2 for x in SAMPLES])


@dataclass(frozen=True, eq=False)
class TokenStep:
    """Every tensor is one row of numbers for each token.

    `values` are a constant's own, a norm's gain and bias, or the first and last of some columns.
    """

    kind: str
    inputs: tuple[str, ...]
    output: str
    values: Array | None = None
    epsilon: float = 0
    weights: Projection | None = None

    @property
    def matrix(self) -> Matrix | None:
        return self.weights.matrix if self.weights else None

    @property
    def size(self) -> int:
        """How many weights it multiplies each token by."""
        return self.matrix.rows * self.matrix.columns if self.matrix else 0

    def digest(self) -> str:
        """A hash of all that decides its result."""
        values = None if self.values is None else self.values.tolist()
        described = (self.kind, self.inputs, self.output, values, self.epsilon)
        return hashlib.sha256(repr((described, self.matrix and self.matrix.digest())).encode()).hexdigest()

    def loaded(self) -> "TokenStep":
        """The same, holding its weights' bytes instead of paths."""
        if self.weights is None:
            return self
        return replace(self, weights=replace(self.weights, matrix=self.weights.matrix.loaded()))


def simplified(steps: Iterable[TokenStep], outputs: Iterable[str]) -> tuple[list[TokenStep], dict[str, str]]:
    """Only the steps that compute something for these outputs, and the tensor that each output really is."""
    viewed: dict[str, str] = {}
    kept = []
    for step in _with_gelu(steps):
        inputs = tuple(viewed.get(name, name) for name in step.inputs)
        if step.kind == VIEW:
            viewed[step.output] = inputs[0]
        else:
            kept.append(replace(step, inputs=inputs))
    results = {name: viewed.get(name, name) for name in outputs}
    kept = list(_with_gains(kept))
    wanted, needed = set(results.values()), []
    for step in reversed(kept):
        if step.output in wanted:
            wanted.update(step.inputs)
            needed.append(step)
    return needed[::-1], results


def residual_of(steps: Sequence[TokenStep], output: str) -> str | None:
    """The input of which this output is a running sum, if any."""
    producers = {step.output: step for step in steps}
    waiting = [output] if output in producers else []
    while waiting:
        if (name := waiting.pop()) not in producers:
            return name
        if producers[name].kind == ADD:
            waiting += producers[name].inputs
    return None


def _with_gains(steps: Iterable[TokenStep]) -> Iterable[TokenStep]:
    """The oldest exporters multiply by a norm's gain after it, which compiles to other bytes each time."""
    producers: dict[str, TokenStep] = {}
    for step in steps:
        producers[step.output] = step
        factor, norm = _by_kind(producers, step, CONSTANT), _by_kind(producers, step, RMS_NORM, LAYER_NORM)
        if step.kind == MULTIPLY and factor and norm:
            assert factor.values is not None and norm.values is not None
            if factor.values.size in (1, norm.values.shape[1]):
                producers[step.output] = replace(norm, output=step.output, values=norm.values * factor.values)
        yield producers[step.output]


def _by_kind(producers: Mapping[str, TokenStep], step: TokenStep, *kinds: str) -> TokenStep | None:
    """The step of such a kind that gives one of this step's inputs."""
    return next((producers[n] for n in step.inputs if n in producers and producers[n].kind in kinds), None)


def _with_gelu(steps: Iterable[TokenStep]) -> Iterable[TokenStep]:
    """Spelled out, GELU cubes its input, which overflows float16 from 40 on. It is known by its values."""
    curves: dict[str, tuple[str | None, Any]] = {}
    for step in steps:
        if step.kind == CONSTANT and step.values is not None and step.values.size == 1:
            curves[step.output] = (None, step.values.item())
        elif step.kind in CURVES:
            arguments, samples = zip(
                *(curves.get(name, (name, SAMPLES)) for name in step.inputs), strict=True
            )
            argument, *others = {name for name in arguments if name is not None}
            if not others:
                curves[step.output] = (argument, CURVES[step.kind](*samples))
                if np.allclose(curves[step.output][1], GELU_SAMPLES, rtol=1e-5, atol=1e-3):
                    yield TokenStep(GELU, (argument,), step.output)
                    continue
        yield step


def build_graph(
    name: str, rows: int, steps: Sequence[TokenStep], inputs: Mapping[str, int], outputs: Mapping[str, int]
) -> Graph:
    """`inputs` and `outputs` give each tensor's width.

    A projection comes in slices, and what follows it stays in those slices for as long as it can.
    """
    b = Builder(name)
    pieces = {n: [b.cast(b.input(n, (rows, width), "float32"), "float16")] for n, width in inputs.items()}
    constants = {step.output: step.values for step in steps if step.kind == CONSTANT}
    joined: dict[str, Tensor] = {}

    def whole(tensor: str) -> Tensor:
        if tensor not in joined:
            joined[tensor] = b.concat(pieces[tensor], 1)
        return joined[tensor]

    def operands(step: TokenStep) -> Iterable[Sequence[Tensor]]:
        cuts = {tuple(piece.shape[1] for piece in pieces[n]) for n in step.inputs if n not in constants}
        widths = min(cuts) if len(cuts) == 1 else (sum(min(cuts)),)
        sides = []
        for tensor in step.inputs:
            if (values := constants.get(tensor)) is not None:
                parts = (
                    [values] * len(widths) if values.size == 1 else np.split(values, np.cumsum(widths)[:-1])
                )
                sides.append([b.constant(f"{tensor}_{i}", part[None]) for i, part in enumerate(parts)])
            else:
                sides.append(pieces[tensor] if len(cuts) == 1 else [whole(tensor)])
        return zip(*sides, strict=True)

    for step in steps:
        if step.weights:
            pieces[step.output] = b.slices(whole(step.inputs[0]), f"{step.output}_weights", step.weights)
        elif step.kind in (RMS_NORM, LAYER_NORM):
            pieces[step.output] = [_norm(b, step, whole(step.inputs[0]))]
        elif step.kind == COLUMNS:
            pieces[step.output] = [_columns(b, step, whole(step.inputs[0]))]
        elif step.kind == SILU:
            pieces[step.output] = list(map(b.silu, pieces[step.inputs[0]]))
        elif step.kind != CONSTANT:
            pieces[step.output] = [
                b.op(step.kind, tensors, np.broadcast_shapes(*(t.shape for t in tensors)))
                for tensors in operands(step)
            ]
    for output in outputs:
        b.output(output, b.cast(whole(output), "float32"))
    return b.graph


def _norm(b: Builder, step: TokenStep, x: Tensor) -> Tensor:
    assert step.values is not None
    size = step.values.shape[1]
    constants = [
        b.constant(f"{step.output}_{n}", v) for n, v in zip(("gain", "bias"), step.values, strict=True)
    ]
    # A norm of each head is done in two dimensions: in four, it compiles wrongly for some head counts.
    flat = x if size == x.shape[1] else b.reshape(x, math.prod(x.shape) // size, size)
    result = b.op(step.kind, [flat, *constants], flat.shape, epsilon=step.epsilon, axes=(1,))
    return result if flat is x else b.reshape(result, *x.shape)


def _columns(b: Builder, step: TokenStep, x: Tensor) -> Tensor:
    assert step.values is not None
    start, stop = step.values.tolist()
    sizes = [size for size in (start, stop - start, x.shape[1] - stop) if size]
    return b.cut(x, sizes, 1)[1 if start else 0]
