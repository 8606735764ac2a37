"""Rewrite a float16 graph in integers, wherever its results have a range. It knows ops, and no model.

Integers start at a projection and go on through the ops that follow it. They end where a result has no
range, at an op that has no integer form here, and at an addition to the residual stream.
"""

from dataclasses import replace

import numpy as np

from pipeline.errors import BadInput
from pipeline.graph import interface
from pipeline.graph.ir import MOVES, Graph, Op, PerAxis, PerTensor, Tensor
from pipeline.schemes.int16.outliers import PROJECTION
from pipeline.schemes.int16.ranges import WIDE_MARGIN, Levels, families, range_at, results

ADD = "ElementWiseAdd"
FOLLOWERS = ("ElementWiseMultiply", "MatMul", "RmsNorm", "Sigmoid", "Softmax")
# The one encoding that QNN allows for what Sigmoid and Softmax give.
SHARE = PerTensor(2.0**-16)
# A masked score is the lowest of its range. That must lie this far below any score, for Softmax to ignore it.
MASK_DEPTH = 40.0
# From this many scores in a row on, it takes fewer cycles to mask them inside Softmax than to add the mask.
FUSED_WIDTH = 1024
TABLES = (interface.COS, interface.SIN, interface.COS_LESS_ONE)


def symmetric(reach: float, dtype: str = "uint16") -> PerTensor:
    """For values from -reach up to reach."""
    half = (int(np.iinfo(dtype).max) + 1) // 2
    return PerTensor(float(np.float32(reach / half)), -half)


def in_integers(graph: Graph, levels: Levels) -> Graph:
    """The graph's weights must be stored already. Its float32 inputs and outputs stay as they are."""
    if len(levels) != len(results(graph)):
        raise BadInput(
            f"The pack's calibration is of other ops than {graph.name} has. Build the pack again, or use the "
            "npupack that built it."
        )
    return _Lowering(graph, levels).run()


def used_levels(graph: Graph, levels: Levels) -> Levels:
    """Without those of results that stay in float16 all the same, such as the residual stream."""
    family, lowering = families(graph), _Lowering(graph, levels)
    lowering.run()
    used = {family.get(name) for name in lowering.codes}
    return tuple(
        level if family[t.name] in used else None for t, level in zip(results(graph), levels, strict=True)
    )


class _Lowering:
    """`floats` and `codes` have, by the old graph's names, the tensors of the new one."""

    def __init__(self, graph: Graph, levels: Levels) -> None:
        self.graph, self.family, self.ops = graph, families(graph), list[Op]()
        self.producers = {tensor.name: op for op in graph.ops for tensor in op.outputs}
        self.masks = graph.masked()
        self.tables = {tensor.name for tensor in (*graph.inputs, *graph.constants) if tensor.name in TABLES}
        self.reach = {
            self.family[tensor.name]: range_at(level)
            for tensor, level in zip(results(graph), levels, strict=True)
            if level is not None
        }
        self.narrow = {self.family[op.outputs[0].name] for op in graph.ops if op.kind == "Convert"}
        scores = {self.family[op.inputs[0].name] for op in graph.ops if self._masks_scores(op)}
        for name in scores & self.reach.keys():
            self.reach[name] = max(self.reach[name], self.reach[name] / WIDE_MARGIN + MASK_DEPTH)
        # Adding it takes the highest score to the lowest.
        depth = 2 * max((self.reach.get(name, 0) for name in scores), default=0)
        self.fused = any(
            self._masks_scores(op) and op.outputs[0].shape[-1] >= FUSED_WIDTH for op in graph.ops
        )
        self.mask = (
            PerTensor(1.0, -255) if self.fused else PerTensor(float(np.float32(depth / 65535)), -65535)
        )
        self.floats = {t.name: t for t in graph.inputs if self.family[t.name] not in self.narrow}
        self.codes = {t.name: self._encoded(t) for t in graph.inputs if self.family[t.name] in self.narrow}

    def run(self) -> Graph:
        for op in self.graph.ops:
            if all(tensor.name in self.tables or tensor.data is not None for tensor in op.inputs):
                self.tables.update(tensor.name for tensor in op.outputs)
            if op.kind == "Cast" and op.inputs[0].name in self.codes:
                self._emit("Dequantize", [self.codes[op.inputs[0].name]], op.outputs[0], self.floats)
            elif not self._in_integers(op):
                self.ops.append(replace(op, inputs=tuple(map(self._as_float, op.inputs))))
                self.floats |= {tensor.name: tensor for tensor in op.outputs}

        def own(tensors: list[Tensor]) -> list[Tensor]:
            made = [(self.floats.get(tensor.name), self.codes.get(tensor.name)) for tensor in tensors]
            return [
                next(t for t in pair if t and t.name == old.name)
                for pair, old in zip(made, tensors, strict=True)
            ]

        taps = {name: own(pieces) for name, pieces in self.graph.taps.items()}
        return Graph(
            self.graph.name, own(self.graph.inputs), own(self.graph.outputs), self.ops, taps
        ).pruned()

    def _masks_scores(self, op: Op) -> bool:
        return op.kind == ADD and [tensor.name in self.masks for tensor in op.inputs] == [False, True]

    def _has_range(self, tensor: Tensor) -> bool:
        return tensor.data is not None or self.family[tensor.name] in self.reach

    def _is_integer(self, tensor: Tensor) -> bool:
        """Whether it was computed in integers."""
        return tensor.name in self.codes and self.codes[tensor.name].name == tensor.name

    def _in_integers(self, op: Op) -> bool:
        """Emits the op's integer form, if it is to have one."""
        first, result, integer = op.inputs[0], op.outputs[0], [self._is_integer(t) for t in op.inputs]
        if op.kind == "Convert":
            source = self.codes[first.name] if integer[0] else self.floats[first.name]
            self._emit("Convert" if integer[0] else "Quantize", [source], self._encoded(result), self.codes)
        elif op.kind in MOVES and all(integer):
            self._move(op, "")
        elif self._masks_scores(op) and integer[0] and self.fused:
            self._select(op)
        elif self._masks_scores(op) and integer[0]:
            self._compute(op, self.codes[first.name].encoding)
        elif op.kind in ("Sigmoid", "Softmax") and integer[0]:
            self._compute(op, SHARE)
        elif op.kind == PROJECTION:
            return self._has_range(first) and self._has_range(result) and self._project(op)
        else:
            free = [t.name in self.tables or t.data is not None for t in op.inputs]
            joins = op.kind == ADD and all(map(max, integer, free))
            fits = all(
                is_integer or self._has_range(t) for t, is_integer in zip(op.inputs, integer, strict=True)
            )
            if not (any(integer) and (joins or op.kind in FOLLOWERS) and fits and self._has_range(result)):
                return False
            self._compute(op, self._encoded(result).encoding)
        return True

    def _compute(self, op: Op, encoding: object) -> None:
        assert isinstance(encoding, PerTensor)
        result = replace(op.outputs[0], dtype="uint16", encoding=encoding)
        self.ops.append(replace(op, inputs=tuple(map(self._as_codes, op.inputs)), outputs=(result,)))
        self.codes[result.name] = result

    def _select(self, op: Op) -> None:
        """A masked score becomes its row's lowest less 20, in the very ops that the compiler fuses into
        Softmax.
        """
        scores, mask = map(self._as_codes, op.inputs)
        visible = f"{mask.name}_visible"
        if visible not in self.codes:
            zero = Tensor("mask_zero", (1,), mask.dtype, np.array([255], mask.dtype), mask.encoding)
            self._emit("ElementWiseEqual", [mask, zero], Tensor(visible, mask.shape, "bool"), self.codes)
        least = replace(scores, name=f"{scores.name}_least", shape=(*scores.shape[:-1], 1))
        floor, last = replace(least, name=f"{scores.name}_floor"), (len(scores.shape) - 1,)
        depth = Tensor("mask_depth", (1,), "uint16", np.zeros(1, np.uint16), PerTensor(20 / 65535, -65535))
        self.ops += [
            Op("ReduceMin", (scores,), (least,), {"axes": last, "keep_dims": True}),
            Op(ADD, (least, depth), (floor,)),
        ]
        self._emit(
            "ElementWiseSelect",
            [self.codes[visible], scores, floor],
            replace(scores, name=op.outputs[0].name),
            self.codes,
        )

    def _project(self, op: Op) -> bool:
        """A bias is counted in steps of the products that it is added to. False if it has too many."""
        x, weights, *bias = op.inputs
        x = self._as_codes(x)
        if bias:
            assert isinstance(x.encoding, PerTensor) and isinstance(weights.encoding, PerAxis)
            scales = (weights.encoding.scales * x.encoding.scale).astype(np.float32)
            steps = np.round(bias[0].values().astype(np.float64) / scales)
            if not np.abs(steps).max() < 2**30:
                return False
            bias = [replace(bias[0], dtype="int32", data=steps.astype(np.int32), encoding=PerAxis(scales))]
        self._emit(PROJECTION, [x, weights, *bias], self._encoded(op.outputs[0]), self.codes)
        return True

    def _move(self, op: Op, suffix: str) -> None:
        inputs = tuple(map(self._as_codes, op.inputs))
        like = inputs[0] if len({tensor.encoding for tensor in inputs}) == 1 else self._encoded(op.outputs[0])
        outputs = tuple(
            Tensor(t.name + suffix, t.shape, like.dtype, encoding=like.encoding) for t in op.outputs
        )
        self.ops.append(replace(op, inputs=inputs, outputs=outputs))
        self.codes |= {old.name: new for old, new in zip(op.outputs, outputs, strict=True)}

    def _emit(self, kind: str, inputs: list[Tensor], result: Tensor, known: dict[str, Tensor]) -> None:
        self.ops.append(Op(kind, tuple(inputs), (result,)))
        known[result.name] = result

    def _encoded(self, tensor: Tensor) -> Tensor:
        if tensor.name in self.masks:
            return replace(tensor, dtype="uint8" if self.fused else "uint16", encoding=self.mask)
        dtype = "uint8" if self.family[tensor.name] in self.narrow else "uint16"
        return replace(tensor, dtype=dtype, encoding=symmetric(self.reach[self.family[tensor.name]], dtype))

    def _as_codes(self, tensor: Tensor) -> Tensor:
        if tensor.name in self.codes:
            return self.codes[tensor.name]
        producer, name = self.producers.get(tensor.name), f"{tensor.name}_codes"
        if tensor.data is not None:
            encoding = symmetric(float(np.abs(tensor.values()).max() or 1) * 32768 / 32767)
            data = encoding.encode(tensor.values(), "uint16")
            self.codes[tensor.name] = Tensor(name, tensor.shape, "uint16", data, encoding)
        elif producer and producer.kind in MOVES:
            # Converting costs more than moving, so it is done before anything is tiled or joined.
            self._move(producer, "_codes")
        else:
            source = producer.inputs[0] if producer and producer.kind == "Cast" else tensor
            self.codes[tensor.name] = result = replace(self._encoded(tensor), name=name)
            self.ops.append(Op("Quantize", (self._as_float(source),), (result,)))
        return self.codes[tensor.name]

    def _as_float(self, tensor: Tensor) -> Tensor:
        if tensor.data is None and tensor.name not in self.floats:
            self.floats[tensor.name] = result = replace(tensor, name=f"{tensor.name}_float")
            self.ops.append(Op("Dequantize", (self.codes[tensor.name],), (result,)))
        return self.floats.get(tensor.name, tensor)
