"""The inputs and outputs of a part's graphs: what the binaries, llm.mnn and MNN's runtime agree on."""

from pipeline.architecture import Architecture
from pipeline.graph.ir import Shape
from pipeline.graph.parts import Part

HIDDEN_IN, COS, SIN, CHUNK_MASK = "hidden_in", "rope_cos", "rope_sin", "chunk_mask"
HIDDEN_OUT, NEW_KV, LOGITS = "hidden_out", "kv_out", "logits"

# MNN's runtime binds these itself, in float16. State 0 is the layer's K, and state 1 its V.
HISTORY_MASK, STATE_IN, STATE_OUT = "_mnn_mask", "_mnn_i{}", "_mnn_o{}"
EMPTY_SLOT = -32700.0

# The chunk's mask is floored at this value, so that it fits float16.
MASK_FLOOR = -30000.0


def inputs(arch: Architecture, part: Part, rows: int) -> dict[str, Shape]:
    """The float32 inputs, in the order in which llm.mnn passes them."""
    hidden: dict[str, Shape] = {HIDDEN_IN: (rows, 1, arch.hidden)}
    if part.is_head:
        return hidden
    return {**hidden, COS: (rows, arch.head_dim), SIN: (rows, arch.head_dim), CHUNK_MASK: (1, 1, rows, rows)}


def outputs(arch: Architecture, part: Part, rows: int) -> dict[str, Shape]:
    """The float32 outputs."""
    if part.is_head:
        return {LOGITS: (1, rows, arch.vocabulary)}
    return {
        HIDDEN_OUT: (rows, 1, arch.hidden),
        NEW_KV: (2, arch.kv_heads, rows, arch.head_dim),
    }


def state_shape(arch: Architecture, rows: int) -> Shape:
    """Of a layer's K or V."""
    return (1, arch.kv_heads, rows, arch.head_dim)
