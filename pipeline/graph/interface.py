"""The names of a graph's inputs and outputs: what the binaries, the driver and MNN's runtime agree on."""

HIDDEN_IN, COS, SIN, CHUNK_MASK = "hidden_in", "rope_cos", "rope_sin", "chunk_mask"
HIDDEN_OUT, NEW_KV, LOGITS = "hidden_out", "kv_out", "logits"
# The cosines less one, which keep their digits in float16 where the angle is small.
COS_LESS_ONE = "rope_cos_less_one"
# Zeros, one for each slot of the history that the chunk attends to. Its length chooses the graph.
TIER = "tier"

# MNN's runtime binds the tensors with this prefix itself. State 0 is the layer's K, and state 1 its V.
STATE_PREFIX = "_mnn_"
HISTORY_MASK, STATE_IN, STATE_OUT = "_mnn_mask", "_mnn_i{}", "_mnn_o{}"
EMPTY_SLOT = -32700.0

# The chunk's mask is floored at this value, so that it fits float16.
MASK_FLOOR = -30000.0
