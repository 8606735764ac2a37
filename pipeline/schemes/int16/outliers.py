"""Give a projection's few huge input channels a narrow path of their own, so that the rest fit in integers.

In some layers of a trained model, a handful of the feed-forward's inner channels are thousands of times the
others. Their rows of the projections before, and their columns of the projection after, move to small copies
of the same ops. The sum is the same, and so is every weight.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipeline.graph.ir import Array, Graph, Op, PerAxis, Tensor

PROJECTION = "FullyConnected"
BY_CHANNEL = ("ElementWiseMultiply", "Sigmoid", "Gelu", "Relu", "Tanh")
# The NPU computes this many channels for the price of one.
CHANNELS = 32

# For some places in `projected(graph)`, the channels that are set apart.
Outliers = tuple[tuple[int, tuple[int, ...]], ...]


def projected(graph: Graph) -> list[Tensor]:
    """The tensors that projections read."""
    return list(dict.fromkeys(op.inputs[0] for op in graph.ops if op.kind == PROJECTION))


def slices_of(graph: Graph, tensor: Tensor) -> list[Tensor]:
    """The slices that it is joined from. Empty unless its channels can be set apart."""
    producers = {result: op for op in graph.ops for result in op.outputs}
    joining = producers.get(tensor)
    slices = list(joining.inputs) if joining and joining.kind == "Concat" else [tensor]
    cone, waiting = set[Tensor](), [slices]
    while waiting:
        alike = waiting.pop()
        ops = [producers[each] for each in alike if each in producers]
        kinds = {op.kind for op in ops}
        if len(ops) < len(alike) or len(kinds) > 1 or not kinds <= {PROJECTION, *BY_CHANNEL}:
            return []
        cone.update(alike)
        waiting += [] if PROJECTION in kinds else map(list, zip(*(op.inputs for op in ops), strict=True))
    cone.add(tensor)
    leaks = any(
        each in cone and op.outputs[0] not in cone and not (each is tensor and op.kind == PROJECTION)
        for op in graph.ops
        for each in op.inputs
    )
    return [] if leaks or len(tensor.shape) > 2 or tensor.shape[1] <= 2 * CHANNELS else slices


def set_apart(graph: Graph, outliers: Outliers) -> Graph:
    """The graph's weights must be stored already."""
    for tensor, channels in [(projected(graph)[place], channels) for place, channels in outliers]:
        graph = _set_apart(graph, tensor, np.isin(np.arange(tensor.shape[1]), channels))
    return graph


def _set_apart(graph: Graph, tensor: Tensor, chosen: Array) -> Graph:
    slices, producers = slices_of(graph, tensor), {result: op for op in graph.ops for result in op.outputs}
    own = np.split(chosen, np.cumsum([piece.shape[1] for piece in slices])[:-1])
    narrow_ops, changed = dict[Tensor, Op](), dict[Tensor, list[Op]]()

    def narrow(alike: Sequence[Tensor]) -> Tensor:
        """The chosen channels of these slices, computed afresh."""
        ops = [producers[each] for each in alike]
        if alike[0] not in narrow_ops:
            first, *constants = sides = list(zip(*(op.inputs for op in ops), strict=True))
            if ops[0].kind == PROJECTION:
                inputs = (first[0], *(_gathered(side, own) for side in constants))
                for op, rows in zip(ops, own, strict=True):
                    rest = (_zeroed(constant, rows) for constant in op.inputs[1:])
                    changed[op.outputs[0]] = [replace(op, inputs=(op.inputs[0], *rest))]
            else:
                inputs = tuple(map(narrow, sides))
            result = Tensor(f"{alike[0].name}_apart", (tensor.shape[0], int(chosen.sum())))
            narrow_ops[alike[0]] = replace(ops[0], inputs=inputs, outputs=(result,))
        return narrow_ops[alike[0]].outputs[0]

    apart, columns = narrow(slices), (slice(None), chosen)
    before = list(narrow_ops.values())
    for op in (op for op in graph.ops if op.inputs[0] is tensor and op.kind == PROJECTION):
        (_, weights, *bias), (result,) = op.inputs, op.outputs
        assert weights.data is not None
        data = weights.data[columns]
        few = replace(weights, name=f"{weights.name}_apart", shape=data.shape, data=data)
        terms = tuple(replace(result, name=f"{result.name}_{name}") for name in ("rest", "apart"))
        changed[result] = [
            *before,
            Op(PROJECTION, (tensor, _zeroed(weights, columns), *bias), terms[:1]),
            Op(PROJECTION, (apart, few), terms[1:]),
            Op("ElementWiseAdd", terms, (result,)),
        ]
        before = []
    return replace(graph, ops=[new for op in graph.ops for new in changed.get(op.outputs[0], [op])])


def _gathered(constants: Sequence[Tensor], rows: Sequence[Array]) -> Tensor:
    """The chosen rows of some slices of weights, or of their biases."""
    pairs = list(zip(constants, rows, strict=True))
    data = np.concatenate([t.data[own] for t, own in pairs if t.data is not None])
    scales = [t.encoding.scales[own] for t, own in pairs if isinstance(t.encoding, PerAxis)]
    encoding = PerAxis(np.concatenate(scales)) if scales else None
    return Tensor(f"{constants[0].name}_apart", data.shape, constants[0].dtype, data, encoding)


def _zeroed(constant: Tensor, where: Array | tuple[slice, Array]) -> Tensor:
    assert constant.data is not None
    data = constant.data.copy()
    data[where] = 0
    return replace(constant, data=data)
