"""What a context binary really holds, as Qualcomm's system library reads it."""

import re
import struct
from collections.abc import Sequence
from ctypes import POINTER, byref, c_uint64, c_void_p, sizeof
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.errors import BadInput
from pipeline.files.hashing import is_lfs_pointer
from pipeline.graph.ir import Array, PerTensor, Shape
from pipeline.jobs.workers import Crashed, Workers
from pipeline.qnn import abi
from pipeline.qnn.library import SYSTEM, Library, QnnError

HTP_BACKEND_ID = 6
BUILD_ID = re.compile(rb"v?[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}(\.[!-~]*)?")
TYPE_NAMES = {code: name for name, code in abi.DATA_TYPES.items()}


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. An integer one has an `encoding`."""

    name: str
    dtype: str
    shape: Shape
    encoding: PerTensor | None = None


@dataclass(frozen=True)
class GraphInfo:
    """One graph, and the settings that it was compiled with. Not every compiler records shared weights."""

    name: str
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    optimization: int
    vtcm_mb: int
    spill_fill_bytes: int
    shared_weight_bytes: int | None


@dataclass(frozen=True)
class BinaryInfo:
    """One context binary."""

    build_id: str
    soc_model: int
    arch: int
    size: int
    graphs: list[GraphInfo]


@dataclass(frozen=True)
class OpenBinary:
    """A mapped binary, and the system library's own structs for it."""

    content: Array
    info: abi.BinaryInfoV3

    @property
    def address(self) -> c_void_p:
        return c_void_p(self.content.ctypes.data)

    @property
    def size(self) -> c_uint64:
        return c_uint64(self.content.size)

    @property
    def graphs(self) -> list[abi.GraphInfoStruct]:
        return self.info.graphs[: self.info.graph_count]


def unreadable(path: Path, cause: str) -> BadInput:
    """The error for a file that is no usable context binary."""
    return BadInput(f"{path} is not a usable QNN context binary: {cause}. Build or download it again.")


def open_binary(libraries: Path, path: Path) -> OpenBinary:
    """A damaged file can crash the library, so call this in a process of its own."""
    size = path.stat().st_size
    if not path.is_file():
        raise unreadable(path, "it is not a regular file")
    if size == 0 or is_lfs_pointer(path):
        raise unreadable(path, "it is a Git LFS pointer" if size else "it is empty")
    content = np.memmap(path, np.uint8, "c")
    system, found = Library(libraries / SYSTEM), POINTER(abi.BinaryInfoStruct)()
    try:
        reader = system.create("systemContextCreate")
        system.call(
            "systemContextGetMetaData", reader, c_void_p(content.ctypes.data), c_uint64(size), byref(found)
        )
    except QnnError:
        raise unreadable(path, "it is truncated, damaged or of another format") from None
    opened = OpenBinary(content, found.contents.v3)
    if opened.info.backend_id != HTP_BACKEND_ID:
        raise unreadable(path, f"it is for backend {opened.info.backend_id}, not for the Hexagon NPU")
    if found.contents.version != 3 or any(graph.version != 3 for graph in opened.graphs):
        raise unreadable(path, "its compiler is too old to record the chip and the settings")
    if not BUILD_ID.fullmatch(opened.info.build_id or b""):
        raise unreadable(path, "its build id is damaged")
    if not opened.graphs:
        raise unreadable(path, "it holds no graph")
    if opened.info.blob_size > size:
        raise unreadable(path, f"it is truncated, with {size} bytes of more than {opened.info.blob_size}")
    return opened


def describe_tensor(tensor: abi.TensorStruct) -> TensorInfo:
    """A tensor's name, type and shape."""
    fields = tensor.v1
    dtype = TYPE_NAMES.get(fields.dtype, hex(fields.dtype))
    (kind, layout), encoding = abi.PER_TENSOR, None
    if (fields.encoding.definition, fields.encoding.kind) == (abi.DEFINED, kind) and "int" in dtype:
        encoding = PerTensor(*struct.unpack_from(layout, fields.encoding.fields))
    return TensorInfo(
        fields.name.decode(errors="replace"), dtype, tuple(fields.dims[: fields.rank]), encoding
    )


def _describe_graph(info: abi.GraphInfoFields) -> GraphInfo:
    has_settings, has_memory = (
        info.blob_size >= sizeof(blob) for blob in (abi.HtpGraphBlob, abi.HtpGraphBlobs)
    )
    settings = info.blob.contents.settings if has_settings else abi.HtpGraphBlob()
    memory = info.blob.contents.memory if has_memory else abi.HtpGraphMemory()
    return GraphInfo(
        info.name.decode(errors="replace"),
        [describe_tensor(tensor) for tensor in info.inputs[: info.input_count]],
        [describe_tensor(tensor) for tensor in info.outputs[: info.output_count]],
        settings.optimization,
        # The headers document megabytes; 2.47 answers in bytes.
        settings.vtcm >> 20 or settings.vtcm,
        settings.spill_fill_bytes,
        memory.shared_weight_bytes if memory.version == 2 else None,
    )


def read_binary(libraries: Path, path: Path) -> BinaryInfo:
    """Describe a binary, its graphs in their own order."""
    opened = open_binary(libraries, path)
    whole, graphs = opened.info, [_describe_graph(graph.info) for graph in opened.graphs]
    arch = whole.metadata.contents.arch if whole.metadata else 0
    return BinaryInfo(whole.build_id.decode(), whole.soc_model, arch, opened.content.size, graphs)


SECONDS = 60


def read_binaries(libraries: Path, paths: Sequence[Path]) -> dict[Path, BinaryInfo]:
    """Each binary's description, or an error that names the first one that cannot be read."""
    if not paths:
        return {}
    try:
        return Workers().run("Reading it", _read, libraries, paths, time_limit=SECONDS + len(paths))
    except Crashed as error:
        if len(paths) == 1:
            raise BadInput(f"{unreadable(paths[0], 'it is damaged')} {error}") from None
    half = len(paths) // 2
    return read_binaries(libraries, paths[:half]) | read_binaries(libraries, paths[half:])


def _read(libraries: Path, paths: Sequence[Path]) -> dict[Path, BinaryInfo]:
    return {path: read_binary(libraries, path) for path in paths}
