"""The records of llm.mnn.weight. The file has no index: the ops of llm.mnn say where each one lies."""

import struct
from pathlib import Path

import numpy as np

from pipeline.errors import BadInput
from pipeline.graph.ir import Array
from pipeline.mnn.configs import degenerate
from pipeline.mnn.flat import Table
from pipeline.mnn.schema import BLOB_TYPES
from pipeline.mnn.weights import Matrix, Span

QUANTIZED, FLOAT16 = 1, 3
LONGEST_HEADER = 266


class Unsupported(Exception):
    """The download holds something that a pack would not compute exactly."""


class Records:
    """Reads records, and keeps track of how much of the file they cover."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._ranges: set[tuple[int, int]] = set()

    def _span(self, offset: int, size: int) -> Span:
        if offset < 0 or size < 0:
            raise ValueError("a record has a negative offset or size")
        if offset + size > (found := self.path.stat().st_size):
            raise BadInput(
                f"{self.path} is truncated: it has {found} bytes and needs {offset + size} or more. "
                "Download it again."
            )
        self._ranges.add((offset, offset + size))
        return Span(self.path, offset, size)

    def _floats(self, offset: int, size: int) -> Array:
        return np.frombuffer(self._span(offset, size).read(), np.float32)

    def _mismatch(self, name: str) -> BadInput:
        return BadInput(
            f"{self.path} does not hold {name} where the graph file says. The two are damaged or from "
            "different exports: download both again."
        )

    def linear(self, name: str, convolution: Table) -> Matrix:
        """The weights of a 1x1 convolution."""
        common, quantization = convolution.table(0), convolution.table(3)
        rows, columns = common.scalar(10), common.scalar(11)
        external, encoding = convolution.array(6, "<i8").tolist(), quantization.scalar(2)
        if len(external) < 4 or encoding not in (QUANTIZED, FLOAT16):
            raise Unsupported(f"{name} is stored in an encoding that llmexport does not write")
        offset, weight_bytes, alpha_bytes, bias_bytes = external[:4]
        record = self._span(offset, weight_bytes)
        alpha = self._span(offset + weight_bytes, alpha_bytes)
        bias = self._floats(alpha.offset + alpha_bytes, bias_bytes) if bias_bytes else None
        if min(rows, columns) < 1 or bias_bytes not in (0, 4 * rows):
            raise self._mismatch(name)
        if encoding == FLOAT16:
            if weight_bytes != 2 * rows * columns:
                raise self._mismatch(name)
            return Matrix(rows, columns, "float16", record, bias=bias)

        header = record.read(0, LONGEST_HEADER)
        layout = struct.Struct("<BIIB" if quantization.scalar(11, "?") else "<BHHB")
        *shape, level_count = layout.unpack_from(header)
        level_count = level_count or 256
        bits = (level_count - 1).bit_length()
        header_bytes = layout.size + level_count
        data = Span(self.path, offset + header_bytes, weight_bytes - header_bytes)
        if shape != [2, rows, columns] or not bits or data.size != -(-rows * columns * bits // 8):
            raise self._mismatch(name)
        levels = list(struct.unpack_from(f"{level_count}b", header, layout.size))
        if levels != list(range(-(1 << bits - 1), 1 << bits - 1)):
            raise degenerate(self.path, name, "has a table of levels that no exporter writes")
        asymmetric, lowest = quantization.scalar(9) != 0, quantization.scalar(8)
        if asymmetric and lowest <= 0:
            # The oldest exporters store each block's minimum, which belongs to the lowest level.
            levels = [level - (lowest or -128) for level in levels]
        if quantization.scalar(4, "f") != 1:
            raise Unsupported(f"{name} has an overall scale other than 1")
        alpha_dtype = "float16" if quantization.scalar(15, "b") == 1 else "float32"
        blocks, rest = divmod(alpha_bytes, rows * np.dtype(alpha_dtype).itemsize * (1 + asymmetric))
        if rest or not blocks or columns % blocks:
            raise self._mismatch(name)
        return Matrix(
            rows, columns, "quantized", data, bits, tuple(levels), alpha, alpha_dtype, asymmetric, bias
        )

    def constant(self, blob: Table) -> Array:
        """The values of a constant that lies in this file."""
        offset, size = blob.array(9, "<i8").tolist()
        dtype = "int32" if blob.scalar(2) == BLOB_TYPES["int32"][0] else "float32"
        return self._floats(offset, size).view(dtype).reshape(blob.array(0))

    def norm_vectors(self, norm: Table) -> tuple[Array, Array]:
        """The gain and the bias of any norm. Both are empty when the graph applies them afterwards."""
        if external := norm.array(5, "<i8").tolist():
            offset, gamma_bytes, beta_bytes = external
            return self._floats(offset, gamma_bytes), self._floats(offset + gamma_bytes, beta_bytes)
        return norm.array(2, "<f4"), norm.array(3, "<f4")

    def gamma(self, name: str, norm: Table) -> Array:
        """The weights of an RMS norm without a bias."""
        gamma, beta = self.norm_vectors(norm)
        if not norm.scalar(6, "?"):
            raise Unsupported(f"{name} is a layer norm, not an RMS norm")
        if beta.any():
            raise Unsupported(f"{name} has a bias")
        return gamma.copy()

    def require_all_read(self) -> None:
        """The records of a whole export cover its weight file exactly."""
        covered = 0
        for start, stop in sorted(self._ranges):
            if start > covered:
                break
            covered = max(covered, stop)
        if covered != self.path.stat().st_size:
            raise BadInput(
                f"{self.path} has bytes from offset {covered} that no tensor of the model uses. It is from "
                "another export than the graph file, or holds an extra tensor: download both again."
            )
