"""The numbers of MNN's schema that npupack needs."""

from enum import IntEnum


class OpType(IntEnum):
    BINARY = 7
    CAST = 9
    CONCAT = 10
    CONST = 11
    CONVOLUTION = 12
    EXPAND_DIMS = 26
    FLATTEN = 28
    GATHER = 31
    INPUT = 34
    MOE = 40
    PADDING = 45
    RANK = 66
    RELU = 69
    RESHAPE = 73
    SHAPE = 80
    SIZE = 82
    SLICE = 83
    SQUEEZE = 90
    STRIDED_SLICE = 91
    TANH = 95
    UNARY = 101
    UNSQUEEZE = 107
    CONVERT_TENSOR = 129
    PLUGIN = 256
    ATTENTION = 299
    LINEAR_ATTENTION = 305
    ROPE = 306
    FUSED_LINEAR = 307
    EXTRA = 512
    WHILE = 600
    IF = 601
    LAYER_NORM = 603


# The ops that keep a history.
ATTENTIONS = (OpType.ATTENTION, OpType.LINEAR_ATTENTION)

# Which member of the parameter union each op type that npupack writes carries.
PARAMETER_TAGS = {
    OpType.CONCAT: 4,
    OpType.BINARY: 6,
    OpType.CONST: 7,
    OpType.CAST: 8,
    OpType.CONVOLUTION: 9,
    OpType.INPUT: 21,
    OpType.PLUGIN: 30,
    OpType.RESHAPE: 55,
    OpType.STRIDED_SLICE: 65,
    OpType.CONVERT_TENSOR: 66,
    OpType.WHILE: 85,
    OpType.IF: 86,
    OpType.LAYER_NORM: 88,
}

# The operations of a BinaryOp, then those of a UnaryOp.
ADD, SUBTRACT, MULTIPLY, POWER, DIVIDE, MAXIMUM = 0, 1, 2, 6, 7, 9
GREATER_EQUAL, LESS_EQUAL, MULTIPLY_SILU = 11, 16, 29
NEGATE, SQUARE, SINE, COSINE, SIGMOID, TANH, GELU, GELU_EXACT, SILU = 1, 4, 9, 10, 29, 30, 32, 33, 34

# How a tensor lies in memory. PACKED is MNN's NC4HW4, which its convolutions need.
NCHW, NHWC, PACKED = 0, 1, 2

# For each element type: its DataType, and the slot of a Blob that holds such values.
BLOB_TYPES = {"float32": (1, 7), "int32": (3, 5), "uint8": (4, 3)}
