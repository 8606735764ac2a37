"""A baseline: a layer and lm_head in the style of ExecuTorch's and AI Hub's Qualcomm exports.

Everything is an integer, also the residual stream and the inputs and outputs. Each head has its own
projections, rotary works on halves, the mask is fused into Softmax, and the 8-bit history has K transposed.
Weights and ranges are made up, so these graphs are fit only for the estimator.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.architecture import Architecture
from pipeline.graph.builder import WIDEST_PROJECTION, Builder
from pipeline.graph.ir import Array, Graph, PerAxis, PerTensor, Shape, Tensor
from pipeline.schemes.int16.lowering import SHARE, symmetric

ROWS, HISTORY = 128, 2048
WIDE, NARROW, MASK = symmetric(32), symmetric(8, "uint8"), PerTensor(1 / 256, -65535)


class IntegerBuilder(Builder):
    """A result has the type and the encoding of its op's first input, unless it is given others."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.random = np.random.default_rng(0)

    def op(self, kind: str, inputs: Any, shape: Shape, dtype: str = "", **params: Any) -> Tensor:
        encoding = params.pop("encoding", inputs[0].encoding)
        result = replace(
            super().op(kind, inputs, shape, dtype or inputs[0].dtype, **params), encoding=encoding
        )
        self.graph.ops[-1] = replace(self.graph.ops[-1], outputs=(result,))
        return result

    def split(self, x: Tensor, count: int, axis: int) -> list[Tensor]:
        pieces = [replace(t, dtype=x.dtype, encoding=x.encoding) for t in super().split(x, count, axis)]
        self.graph.ops[-1] = replace(self.graph.ops[-1], outputs=tuple(pieces))
        return pieces

    def given(self, name: str, shape: Shape, encoding: PerTensor = WIDE) -> Tensor:
        self.graph.inputs.append(
            Tensor(name, shape, "uint8" if encoding is NARROW else "uint16", None, encoding)
        )
        return self.graph.inputs[-1]

    def number(self, name: str, values: Array, encoding: PerTensor = WIDE) -> Tensor:
        return Tensor(
            f"{name}_{len(self.graph.ops)}",
            values.shape,
            "uint16",
            encoding.encode(values, "uint16"),
            encoding,
        )

    def norm(self, x: Tensor) -> Tensor:
        gain = self.random.uniform(0.5, 1.5, x.shape[-1])
        inputs = [x, self.number("gain", gain), self.number("beta", 0 * gain)]
        return self.op("RmsNorm", inputs, x.shape, epsilon=1e-6, axes=(len(x.shape) - 1,))

    def project(self, x: Tensor, width: int) -> list[Tensor]:
        results = []
        for start in range(0, width, WIDEST_PROJECTION):
            shape = (min(WIDEST_PROJECTION, width - start), x.shape[1])
            codes = self.random.integers(-127, 128, shape, np.int8)
            scales = PerAxis(self.random.uniform(1e-4, 1e-3, shape[0]).astype(np.float32))
            weights = Tensor(f"weights_{len(self.graph.ops)}", shape, "int8", codes, scales)
            results.append(self.op("FullyConnected", [x, weights], (x.shape[0], shape[0]), encoding=WIDE))
        return results


def layer_graph(arch: Architecture) -> Graph:
    b, size = IntegerBuilder("layer"), arch.head_dim
    x = b.given("hidden", (ROWS, arch.hidden))
    cos, sin = (b.given(name, (1, 1, ROWS, size // 2)) for name in ("cos", "sin"))
    mask = b.given("mask", (1, 1, ROWS, HISTORY + ROWS), MASK)
    visible = b.op(
        "ElementWiseEqual", [mask, b.number("zero", np.zeros(1), MASK)], mask.shape, "bool", encoding=None
    )
    h = b.norm(x)

    def head(*, turned: bool) -> Tensor:
        (flat,) = b.project(h, size)
        if not turned:
            return b.reshape(flat, 1, 1, ROWS, size)
        low, high = b.split(
            b.reshape(b.norm(flat) if arch.family == "qwen3" else flat, 1, 1, ROWS, size), 2, 3
        )
        first = b.op("ElementWiseSubtract", [b.multiply(low, cos), b.multiply(high, sin)], low.shape)
        return b.concat([first, b.add(b.multiply(high, cos), b.multiply(low, sin))], 3)

    def with_history(name: str, new: Tensor, axis: int) -> Tensor:
        new = b.op("Convert", [new], new.shape, "uint8", encoding=NARROW)
        new = b.output(f"new_{name}", b.transpose(new, 0, 1, 3, 2) if axis == 3 else new)
        shape = (1, 1, size, HISTORY) if axis == 3 else (1, 1, HISTORY, size)
        return b.concat([b.given(name, shape, NARROW), new], axis)

    mixed = []
    for index in range(arch.kv_heads):
        keys = with_history(f"k{index}", head(turned=True), 3)
        values = with_history(f"v{index}", head(turned=False), 2)
        for _ in range(arch.heads // arch.kv_heads):
            scores = b.matmul(head(turned=True), keys)
            least = b.op("ReduceMin", [scores], (1, 1, ROWS, 1), axes=(3,), keep_dims=True)
            floor = b.add(least, b.number("depth", np.array([-20.0])))
            scores = b.op(
                "ElementWiseSelect", [visible, scores, floor], scores.shape, "uint16", encoding=WIDE
            )
            shares = b.op("Softmax", [scores], scores.shape, axis=3, encoding=SHARE)
            mixed.append(b.op("MatMul", [shares, values], (1, 1, ROWS, size), encoding=WIDE))
    attended = b.reshape(b.concat(mixed, 3), ROWS, arch.heads * size)
    x = b.add(x, b.concat(b.project(attended, arch.hidden), 1))

    h = b.norm(x)
    inner = [
        b.multiply(b.multiply(gate, b.op("Sigmoid", [gate], gate.shape, encoding=SHARE)), up)
        for gate, up in zip(b.project(h, arch.intermediate), b.project(h, arch.intermediate), strict=True)
    ]
    b.output("result", b.add(x, b.concat(b.project(b.concat(inner, 1), arch.hidden), 1)))
    return b.graph


def head_graph(arch: Architecture) -> Graph:
    """For one row."""
    b = IntegerBuilder("head")
    b.output("logits", b.concat(b.project(b.norm(b.given("hidden", (1, arch.hidden))), arch.vocabulary), 1))
    return b.graph
