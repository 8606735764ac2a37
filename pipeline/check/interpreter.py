"""Run a graph description on the host, rounding every result to float16 as the NPU stores it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pipeline.check.measures import by_token
from pipeline.graph.algebra import matmul, project
from pipeline.graph.ir import Array, Graph, Op, Tensor


def _fully_connected(op: Op, x: Any, integers: Any, bias: Any = None) -> Any:
    result = project(x, integers.float()).mul_(torch.from_numpy(op.inputs[1].scales))
    return result if bias is None else result.add_(bias)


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
    "Sigmoid": lambda op, x: x.sigmoid(),
    "Softmax": lambda op, x: torch.softmax(x, op.params["axis"]),
    "Cast": lambda op, x: x,
}


def _move(op: Op, x: Any, *others: Any) -> Any:
    """The ops that compute nothing, and so need no rounding."""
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
    """`taps` are [rows, values]. `peaks` has each result's largest magnitude before it was rounded."""

    outputs: dict[str, Array]
    taps: dict[str, Array]
    peaks: dict[str, float]


def interpret(graph: Graph, feeds: Mapping[str, Array]) -> Run:
    """One run of the graph. Values are held in float32, and freed after their last use."""
    values = {
        tensor.name: torch.tensor(feeds[tensor.name]).float().reshape(tensor.shape) for tensor in graph.inputs
    }
    kept = {tensor.name for tensors in (graph.outputs, *graph.taps.values()) for tensor in tensors}
    last_use = {tensor.name: op for op in graph.ops for tensor in op.inputs if tensor.name not in kept}
    # A mask is huge on purpose, and so are scores once it is added.
    masks = {tensor.name for tensor in graph.inputs if tensor.name.endswith("mask")}
    peaks = {}

    def value(tensor: Tensor) -> Any:
        if tensor.data is None:
            return values[tensor.name]
        constant = torch.from_numpy(tensor.data)
        return constant if tensor.dtype == "int8" else constant.float()

    for op in graph.ops:
        result = (ARITHMETIC.get(op.kind) or _move)(op, *map(value, op.inputs))
        name = op.outputs[0].name
        if op.kind != "Softmax" and any(tensor.name in masks for tensor in op.inputs):
            masks.add(name)
        if op.kind in ARITHMETIC:
            if name not in masks and op.kind not in ("Softmax", "Sigmoid"):
                low, high = result.aminmax()
                peaks[name] = max(-float(low), float(high))
            result = result.half().float()
        for tensor, piece in zip(op.outputs, result if isinstance(result, tuple) else [result], strict=True):
            assert piece.shape == tensor.shape, tensor
            values[tensor.name] = piece
        for tensor in op.inputs:
            if last_use.get(tensor.name) is op:
                values.pop(tensor.name, None)

    outputs = {t.name: values[t.name].to(getattr(torch, t.dtype)).numpy() for t in graph.outputs}
    taps = {
        name: by_token(torch.cat([values[t.name] for t in pieces], 1).numpy())
        for name, pieces in graph.taps.items()
    }
    return Run(outputs, taps, peaks)
