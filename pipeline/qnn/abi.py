"""The C structs and numbers of the QNN API that npupack uses, on 64-bit Linux.

All but `ApiLayout` is the same in every supported release; docs/sdk.md says how that was established.
"""

from ctypes import (
    POINTER,
    Structure,
    Union,
    c_char_p,
    c_float,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from dataclasses import dataclass


@dataclass(frozen=True)
class ApiLayout:
    """What moves between releases."""

    api_minors: tuple[int, ...]
    soc_model_offset: int


RELEASES = {
    "2.40": ApiLayout(api_minors=(29, 30), soc_model_offset=4),
    "2.43": ApiLayout(api_minors=(32,), soc_model_offset=4),
    "2.47": ApiLayout(api_minors=(36,), soc_model_offset=8),
    "2.48": ApiLayout(api_minors=(37,), soc_model_offset=8),
    "2.49": ApiLayout(api_minors=(38,), soc_model_offset=4),
    "2.50": ApiLayout(api_minors=(39,), soc_model_offset=8),
    "2.51": ApiLayout(api_minors=(40,), soc_model_offset=8),
}

# Places in the function tables. Releases only ever append to them.
BACKEND_FUNCTIONS = {
    "backendCreate": 1,
    "backendGetBuildId": 4,
    "contextCreate": 9,
    "contextGetBinarySize": 11,
    "contextGetBinary": 12,
    "contextCreateFromBinary": 13,
    "contextFree": 14,
    "graphCreate": 15,
    "graphAddNode": 18,
    "graphFinalize": 19,
    "graphRetrieve": 20,
    "graphExecute": 21,
    "tensorCreateGraphTensor": 24,
    "logCreate": 25,
    "profileCreate": 28,
    "profileGetEvents": 30,
    "profileGetSubEvents": 31,
    "profileGetEventData": 32,
    "deviceCreate": 40,
}
SYSTEM_FUNCTIONS = {"systemContextCreate": 0, "systemContextGetMetaData": 2, "systemContextFree": 3}

DATA_TYPES = {
    "int32": 0x0032,
    "uint32": 0x0132,
    "float16": 0x0216,
    "float32": 0x0232,
    "int8": 0x0308,
    "int16": 0x0316,
    "uint8": 0x0408,
    "uint16": 0x0416,
    "bool": 0x0508,
}
# A 32-bit integer that has an encoding.
INT32_CODES = 0x0332
INPUT, OUTPUT, INNER, CONSTANT = 0, 1, 3, 4
DEFINED, UNDEFINED = 1, 0x7FFFFFFF
# Each encoding's number, and the `struct` format of its fields.
PER_TENSOR, PER_AXIS, PER_BLOCK = (0, "<fi"), (1, "<iIQ"), (11, "<I4xQQ")


class Version(Structure):
    _fields_ = (("major", c_uint32), ("minor", c_uint32), ("patch", c_uint32))


class BackendProvider(Structure):
    """The function table follows these fields."""

    _fields_ = (("backend_id", c_uint32), ("name", c_char_p), ("core", Version), ("backend", Version))


class SystemProvider(Structure):
    """The function table follows these fields."""

    _fields_ = (("backend_id", c_uint32), ("name", c_char_p), ("core", Version))


class Config(Structure):
    """A device, context or graph option that points to a backend's own struct."""

    _fields_ = (("option", c_uint32), ("custom", c_void_p), ("rest_of_union", c_uint8 * 64))


class TensorEncoding(Structure):
    """`fields` is a union, laid out as the encoding of number `kind` has it."""

    _fields_ = (("definition", c_uint32), ("kind", c_uint32), ("fields", c_uint64 * 4))


class TensorFields(Structure):
    _fields_ = (
        ("id", c_uint32),
        ("name", c_char_p),
        ("role", c_uint32),
        ("format", c_uint32),
        ("dtype", c_uint32),
        ("encoding", TensorEncoding),
        ("rank", c_uint32),
        ("dims", POINTER(c_uint32)),
        ("memory_type", c_uint32),
        ("data", c_void_p),
        ("data_size", c_uint32),
        ("version_2_fields", c_uint64 * 3),
    )


class TensorStruct(Structure):
    _fields_ = (("version", c_uint32), ("v1", TensorFields))


class ScalarValue(Union):
    _fields_ = (("float32", c_float), ("uint32", c_uint32), ("bool", c_uint8), ("widest", c_uint64))


class Scalar(Structure):
    _fields_ = (("dtype", c_uint32), ("value", ScalarValue))


class ParamValue(Union):
    _fields_ = (("scalar", Scalar), ("tensor", TensorStruct))


class Param(Structure):
    _fields_ = (("is_tensor", c_uint32), ("name", c_char_p), ("value", ParamValue))


class OpConfig(Structure):
    _fields_ = (
        ("version", c_uint32),
        ("name", c_char_p),
        ("package", c_char_p),
        ("kind", c_char_p),
        ("param_count", c_uint32),
        ("params", POINTER(Param)),
        ("input_count", c_uint32),
        ("inputs", POINTER(TensorStruct)),
        ("output_count", c_uint32),
        ("outputs", POINTER(TensorStruct)),
    )


class ProfileEvent(Structure):
    _fields_ = (("kind", c_uint32), ("unit", c_uint32), ("value", c_uint64), ("name", c_char_p))


class HtpGraphBlob(Structure):
    _fields_ = (
        ("version", c_uint32),
        ("spill_fill_bytes", c_uint64),
        ("vtcm", c_uint32),
        ("optimization", c_uint32),
        ("dlbc", c_uint8),
        ("hvx_threads", c_uint64),
    )


class HtpGraphMemory(Structure):
    """Version 2 of the graph blob, which follows version 1 when `blob_size` has room for both."""

    _fields_ = (("version", c_uint32), ("other_sizes", c_uint64 * 7), ("shared_weight_bytes", c_uint64))


class HtpGraphBlobs(Structure):
    _fields_ = (("settings", HtpGraphBlob), ("memory", HtpGraphMemory))


class HtpContextBlob(Structure):
    _fields_ = (("version", c_uint32), ("arch", c_uint32))


class GraphInfoFields(Structure):
    """Version 3. Versions 1 and 2 end before `blob_size`."""

    _fields_ = (
        ("name", c_char_p),
        ("input_count", c_uint32),
        ("inputs", POINTER(TensorStruct)),
        ("output_count", c_uint32),
        ("outputs", POINTER(TensorStruct)),
        ("updateable_count", c_uint32),
        ("updateable", POINTER(TensorStruct)),
        ("blob_size", c_uint32),
        ("blob", POINTER(HtpGraphBlobs)),
        ("first_op", c_uint32),
        ("last_op", c_uint32),
    )


class GraphInfoStruct(Structure):
    _fields_ = (("version", c_uint32), ("info", GraphInfoFields))


class BinaryInfoV3(Structure):
    _fields_ = (
        ("backend_id", c_uint32),
        ("build_id", c_char_p),
        ("core_api", Version),
        ("backend_api", Version),
        ("soc_version", c_char_p),
        ("blob_version", Version),
        ("blob_size", c_uint64),
        ("tensor_count", c_uint32),
        ("tensors", POINTER(TensorStruct)),
        ("graph_count", c_uint32),
        ("graphs", POINTER(GraphInfoStruct)),
        ("platform", c_void_p),
        ("metadata_size", c_uint32),
        ("metadata", POINTER(HtpContextBlob)),
        ("soc_model", c_uint32),
    )


class BinaryInfoStruct(Structure):
    _fields_ = (("version", c_uint32), ("v3", BinaryInfoV3))
