"""Put a pack's numbers into a graph and its weight file, so that MNN's CPU can run with them."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pipeline.graph.ir import Array
from pipeline.mnn import schema
from pipeline.mnn.driver import FLOAT
from pipeline.mnn.flat import Table, serialize
from pipeline.mnn.program import Node, ints, new_node
from pipeline.mnn.records import QUANTIZED, Records
from pipeline.mnn.schema import OpType
from pipeline.mnn.weights import Span
from pipeline.mnn.wheel import Value

# The slot that says where an op's numbers lie in the weight file: an offset, and then sizes.
EXTERNAL = {OpType.CONVOLUTION: 6, OpType.LAYER_NORM: 5, OpType.CONST: 9}
LEVELS = np.arange(-128, 128).astype(np.int8).tobytes()


def with_integers(
    nodes: Sequence[Node], integers: Mapping[str, tuple[Array, Array]], weights: Path, target: Path
) -> list[Node]:
    """The same ops for the weight file `target`, which is written here and has holes where they read nothing.

    `integers` has, by a projection's name, its int8 weights and a scale for each row.
    """
    end, result = weights.stat().st_size, []
    with target.open("wb") as file:
        for node in nodes:
            if node.kind == OpType.CONVOLUTION and node.name in integers:
                (codes, scales), bias = (
                    integers[node.name],
                    Records(weights).linear(node.name, node.params).bias,
                )
                header = struct.pack("<BIIB", 2, *codes.shape, 0) + LEVELS
                file.seek(end)
                sizes = [
                    file.write(header) + file.write((codes.view(np.uint8) ^ 0x80).data),
                    file.write(scales.astype(np.float32).data),
                    file.write(b"" if bias is None else bias.data),
                ]
                encoding = {2: QUANTIZED, 4: np.float32(1), 7: 8, 11: np.uint8(True)}
                params = {0: node.params.table(0), 3: encoding, 6: np.array([end, *sizes, 0], np.int64)}
                result.append(replace(node, params=Table.root(serialize(params))))
                end += sum(sizes)
                continue
            if node.kind in EXTERNAL and (
                place := node.params.array(EXTERNAL[OpType(node.kind)], "<i8").tolist()
            ):
                file.seek(place[0])
                file.write(Span(weights, place[0], sum(place[1:])).read())
            result.append(node)
    return result


def stored_constant(name: str, value: Value, weights: BinaryIO) -> list[Node]:
    """Ops that give this float tensor, whose numbers are appended to a weight file."""
    place = np.array([weights.tell(), weights.write(value.array.tobytes())], np.int64)
    is_packed = value.layout == schema.PACKED
    plain, layout = (f"{name}/plain", schema.NCHW) if is_packed else (name, value.layout)
    nodes = [
        new_node(
            OpType.CONST, [], [plain], {0: ints(*value.array.shape), 1: np.uint8(layout), 2: FLOAT, 9: place}
        )
    ]
    if is_packed:
        nodes.append(
            new_node(OpType.CONVERT_TENSOR, [plain], [name], {0: np.uint8(layout), 1: np.uint8(value.layout)})
        )
    return nodes
