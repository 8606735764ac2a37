"""Run a graph description on the host, rounding every result as the NPU stores it."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pipeline.graph.ir import MOVES, Array, Graph, Op, PerAxis, PerBlock, PerTensor, Tensor, by_token


def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` in float32, through oneDNN: twice as fast as torch's BLAS."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` in float32, for two stacks of as many matrices."""
    products = [project(x, y.T) for x, y in zip(a.flatten(0, -3), b.flatten(0, -3), strict=True)]
    return (torch.stack(products) if len(products) > 1 else products[0]).reshape(*a.shape[:-1], -1)


def _fully_connected(op: Op, x: Any, weights: Any, bias: Any = None) -> Any:
    return project(x, weights) if bias is None else project(x, weights).add_(bias)


def _rms_norm(op: Op, x: Any, gamma: Any, beta: Any) -> Any:
    return (
        x * torch.rsqrt(x.square().mean(op.params["axes"], keepdim=True) + op.params["epsilon"]) * gamma
        + beta
    )


def _matmul(op: Op, a: Any, b: Any) -> Any:
    return matmul(a, b.mT if op.params["transpose_in1"] else b)


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "FullyConnected": _fully_connected,
    "RmsNorm": _rms_norm,
    "MatMul": _matmul,
    "ElementWiseAdd": lambda op, *pair: torch.add(*pair),
    "ElementWiseMultiply": lambda op, *pair: torch.mul(*pair),
    "ElementWiseSubtract": lambda op, *pair: torch.sub(*pair),
    "LayerNorm": lambda op, x, gain, bias: torch.layer_norm(x, gain.shape, gain, bias, op.params["epsilon"]),
    "Gelu": lambda op, x: torch.nn.functional.gelu(x),
    "Relu": lambda op, x: x.relu(),
    "Tanh": lambda op, x: x.tanh(),
    "ElementWiseEqual": lambda op, *pair: torch.eq(*pair),
    "ElementWiseSelect": lambda op, *three: torch.where(*three),
    "ReduceMin": lambda op, x: x.amin(op.params["axes"], op.params["keep_dims"]),
    "Sigmoid": lambda op, x: x.sigmoid(),
    "Softmax": lambda op, x: torch.softmax(x, op.params["axis"]),
    **dict.fromkeys(("Cast", "Quantize", "Dequantize", "Convert"), lambda op, x: x),
}


def _move(op: Op, x: Any, *others: Any) -> Any:
    """One of MOVES."""
    match op.kind:
        case "Reshape":
            return x.reshape(op.outputs[0].shape)
        case "Transpose":
            return x.permute(op.params["perm"])
        case "Tile":
            return x.tile(op.params["multiples"])
        case "Concat":
            return torch.cat([x, *others], op.params["axis"])
        case "Split":
            return x.tensor_split(op.params["split_index"], op.params["axis"])
    raise NotImplementedError(op.kind)


@dataclass(frozen=True)
class Run:
    """`outputs` have their tensors' types, and `taps` are [rows, values].

    `peaks` has each float16 result's largest magnitude before it was rounded.
    `clipped` counts, by integer type, the values that lay outside their range.
    """

    outputs: dict[str, Array]
    taps: dict[str, Array]
    peaks: dict[str, float]
    clipped: dict[str, int]


def _decoded(tensor: Tensor, stored: Array) -> Any:
    if isinstance(tensor.encoding, PerBlock):
        offsets, scales = (
            torch.from_numpy(x).half().float()[..., None]
            for x in (tensor.encoding.offsets, tensor.encoding.scales)
        )
        return (
            torch.from_numpy(stored)
            .float()
            .view(*scales.shape[:2], -1)
            .add_(offsets)
            .mul_(scales)
            .view(stored.shape)
        )
    if isinstance(tensor.encoding, PerAxis) and tensor.encoding.axis == 0 and stored.ndim == 2:
        # Weights: torch converts and scales them three times as fast as numpy.
        return torch.from_numpy(stored).float().mul_(torch.from_numpy(tensor.encoding.scales)[:, None])
    return (
        torch.from_numpy(tensor.encoding.decode(stored)) if tensor.encoding else torch.tensor(stored).float()
    )


def _rounded(tensor: Tensor, values: Any) -> tuple[Any, Any]:
    """The nearest values that its codes stand for, and where there are any, which lay outside their range."""
    assert isinstance(tensor.encoding, PerTensor)
    limits, (scale, offset) = np.iinfo(tensor.dtype), (tensor.encoding.scale, tensor.encoding.offset)
    steps, low, high = (values / scale).round_(), limits.min + offset, limits.max + offset
    least, most = steps.aminmax()
    # A share of exactly 1 is one step above its range.
    outside = None if low <= least and most <= high + 1 else (steps < low) | (steps > high + 1)
    return steps.clamp_(low, high).mul_(scale), outside


def _spare_masked(op: Op, values: dict[str, Any], clipped: dict[str, Any]) -> None:
    """An empty slot's score means nothing, so it does not count as clipped, and nor does what replaces it."""
    names = [tensor.name for tensor in op.inputs]
    if op.kind == "ElementWiseSelect":
        clipped.pop(names[2], None)
        if names[1] in clipped:
            clipped[names[1]] &= values[names[0]]
    elif names[0] in clipped:
        clipped[names[0]] &= values[names[1]] >= 0


def interpret(
    graph: Graph, feeds: Mapping[str, Array], watch: Callable[[str, Any], None] | None = None
) -> Run:
    """One run of the graph. Values are held in float32, and freed after their last use.

    `watch` gets the name and the values of each result, before they are rounded.
    """
    values = {t.name: _decoded(t, feeds[t.name]).reshape(t.shape) for t in graph.inputs}
    kept = {tensor.name for tensors in (graph.outputs, *graph.taps.values()) for tensor in tensors}
    last_use = {tensor.name: op for op in graph.ops for tensor in op.inputs if tensor.name not in kept}
    masks, peaks, clipped = graph.masked(), {}, {}

    def value(tensor: Tensor) -> Any:
        return values[tensor.name] if tensor.data is None else _decoded(tensor, tensor.data)

    def as_stored(op: Op, tensor: Tensor, result: Any) -> Any:
        if op.kind in MOVES and all(source.encoding == tensor.encoding for source in op.inputs):
            return result
        if watch:
            watch(tensor.name, result)
        if tensor.encoding:
            result, outside = _rounded(tensor, result)
            if outside is not None and tensor.name not in masks:
                clipped[tensor.name] = outside
            return result
        if tensor.name not in masks and op.kind not in ("Softmax", "Sigmoid"):
            low, high = result.aminmax()
            peaks[tensor.name] = max(-float(low), float(high))
        return result.half().float() if tensor.dtype == "float16" else result

    for op in graph.ops:
        result = (ARITHMETIC.get(op.kind) or _move)(op, *map(value, op.inputs))
        if clipped and op.outputs[0].name in masks:
            _spare_masked(op, values, clipped)
        for tensor, piece in zip(op.outputs, result if isinstance(result, tuple) else [result], strict=True):
            assert piece.shape == tensor.shape, tensor
            values[tensor.name] = as_stored(op, tensor, piece)
        for tensor in op.inputs:
            if last_use.get(tensor.name) is op:
                values.pop(tensor.name, None)

    outputs = {
        t.name: t.encoding.encode(values[t.name].numpy(), t.dtype)
        if isinstance(t.encoding, PerTensor)
        else values[t.name].numpy().astype(t.dtype, copy=False)
        for t in graph.outputs
    }
    taps = {
        name: by_token(torch.cat([values[t.name] for t in pieces], 1).numpy())
        for name, pieces in graph.taps.items()
    }
    counts = Counter[str]()
    for tensor in (t for op in graph.ops for t in op.outputs if t.name in clipped):
        counts[tensor.dtype] += int(clipped[tensor.name].sum())
    return Run(outputs, taps, peaks, counts)
