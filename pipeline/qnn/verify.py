"""Hold a binary to what was asked for. Both compilers can report success over a wrong result."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pipeline.graph.ir import Graph, PerBlock, PerTensor, Tensor
from pipeline.qnn.compiler import OPTIMIZATION, Target, runtime_of
from pipeline.qnn.readback import BinaryInfo, TensorInfo


def differences(found: BinaryInfo, graphs: Sequence[Graph], target: Target, build_id: str) -> Iterator[str]:
    """Each way in which the binary is not these graphs, compiled for this target by this compiler."""
    chip = target.chip
    if (found.arch, found.soc_model) != (chip.arch, chip.soc_model):
        yield (
            f"its architecture is v{found.arch} (soc_model {found.soc_model}), "
            f"not {chip.name} (soc_model {chip.soc_model})"
        )
    if runtime_of(found.build_id) != runtime_of(build_id):
        yield f"its build id is {found.build_id}, not {build_id}"
    found_names, names = ([graph.name for graph in side] for side in (found.graphs, graphs))
    if sorted(found_names) != sorted(names):
        yield f"it holds the graphs {found_names}, not {names}"
        return
    for graph in graphs:
        info = found.graphs[found_names.index(graph.name)]
        if info.optimization != OPTIMIZATION:
            yield (
                f"{graph.name} has optimisation level {info.optimization}, not {OPTIMIZATION}, "
                "as when graph_names is ignored"
            )
        if info.vtcm_mb != chip.vtcm_mb:
            yield f"{graph.name} uses {info.vtcm_mb} MB of VTCM, not {chip.vtcm_mb}"
        for side, has, wants in (
            ("inputs", info.inputs, graph.inputs),
            ("outputs", info.outputs, graph.outputs),
        ):
            if odd := sorted(each.name for each in set(has) ^ set(map(_info, wants))):
                yield f"{graph.name} has other {side} than were asked for, starting at {odd[0]}"
    weights = sum(_least_bytes(tensor) for tensor in graphs[0].constants if tensor.source)
    if found.size < weights:
        yield f"its {found.size} bytes cannot hold {weights} bytes of weights"
    if target.share_weights and len(graphs) > 1 and all(g.shared_weight_bytes == 0 for g in found.graphs):
        yield "its graphs do not share their weights, as when weight_sharing_enabled is ignored"


def _info(tensor: Tensor) -> TensorInfo:
    encoding = tensor.encoding
    stored = (
        PerTensor(float(np.float32(encoding.scale)), encoding.offset)
        if isinstance(encoding, PerTensor)
        else None
    )
    return TensorInfo(tensor.name, tensor.dtype, tensor.shape, stored)


def _least_bytes(weights: Tensor) -> int:
    bits = (
        weights.encoding.bits
        if isinstance(weights.encoding, PerBlock)
        else 8 * np.dtype(weights.dtype).itemsize
    )
    return math.prod(weights.shape) * bits // 8
