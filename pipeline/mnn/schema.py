"""The numbers of MNN's schema that npupack needs."""

from enum import IntEnum


class OpType(IntEnum):
    BINARY = 7
    CAST = 9
    CONCAT = 10
    CONST = 11
    CONVOLUTION = 12
    GATHER = 31
    INPUT = 34
    MOE = 40
    RESHAPE = 73
    STRIDED_SLICE = 91
    UNARY = 101
    CONVERT_TENSOR = 129
    PLUGIN = 256
    ATTENTION = 299
    LINEAR_ATTENTION = 305
    ROPE = 306
    FUSED_LINEAR = 307
    EXTRA = 512
    LAYER_NORM = 603


# Which member of the parameter union each op type that npupack writes carries.
PARAMETER_TAGS = {
    OpType.CONCAT: 4,
    OpType.BINARY: 6,
    OpType.CONST: 7,
    OpType.INPUT: 21,
    OpType.PLUGIN: 30,
    OpType.RESHAPE: 55,
    OpType.STRIDED_SLICE: 65,
}

ADD, MULTIPLY, MAXIMUM = 0, 2, 9
NEGATE, SINE, COSINE, SIGMOID, SILU = 1, 9, 10, 29, 34

# For each element type: its DataType, and the slot of a Blob that holds such values.
BLOB_TYPES = {"float32": (1, 7), "int32": (3, 5), "uint8": (4, 3)}
