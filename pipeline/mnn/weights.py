"""A weight matrix as it lies in a download, decoded a few rows at a time."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pipeline.errors import BadInput
from pipeline.graph.ir import Array

# Rows are decoded in blocks of about this many weights, which stay in the CPU's cache.
BLOCK_WEIGHTS = 1 << 18


@dataclass(frozen=True)
class Span:
    """A range of a file. With `content`, it has been read and can travel to another machine."""

    path: Path
    offset: int
    size: int
    content: bytes | None = field(default=None, repr=False)
    modified: int = 0

    def __post_init__(self) -> None:
        if not self.modified:
            object.__setattr__(self, "modified", self.path.stat().st_mtime_ns)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        stop = self.size if stop is None else min(stop, self.size)
        if self.content is not None:
            return self.content[start:stop]
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            data = file.read(stop - start)
            # Its hashes were taken earlier, and would no longer be those of what is compiled.
            if os.fstat(file.fileno()).st_mtime_ns != self.modified or len(data) < stop - start:
                raise BadInput(f"{self.path} changed while it was being read. Run again when it is complete.")
        return data

    def loaded(self) -> "Span":
        return replace(self, content=self.read())


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights of shape [rows, columns].

    A "float16" or "bfloat16" matrix is raw. A "quantized" one holds `bits`-wide indices into `levels`,
    and `alpha` holds, for each block of a row, a scale, or an offset and a scale if `asymmetric`.
    """

    rows: int
    columns: int
    encoding: str
    data: Span
    bits: int = 16
    levels: tuple[int, ...] = ()
    alpha: Span | None = None
    alpha_dtype: str = "float32"
    asymmetric: bool = False
    bias: Array | None = field(default=None, repr=False)

    @property
    def block(self) -> int:
        """How many weights of a quantized matrix share a scale."""
        assert self.alpha is not None
        entry = np.dtype(self.alpha_dtype).itemsize * (1 + self.asymmetric)
        return self.rows * self.columns * entry // self.alpha.size

    def decode(self, start: int = 0, stop: int | None = None) -> Array:
        """Rows `start` to `stop` in float32."""
        stop = self.rows if stop is None else stop
        count = stop - start
        first_bit, last_bit = (row * self.columns * self.bits for row in (start, stop))
        raw = np.frombuffer(self.data.read(first_bit // 8, -(-last_bit // 8)), np.uint8)
        if self.encoding == "float16":
            return raw.view(np.float16).astype(np.float32).reshape(count, -1)
        if self.encoding == "bfloat16":
            return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(count, -1)
        alpha, levels = self._alpha(start, stop), np.zeros(1 << self.bits, np.float32)
        levels[: len(self.levels)] = self.levels
        values = self._look_up(levels, raw, first_bit % 8, count * self.columns).reshape(len(alpha), -1)
        with np.errstate(all="ignore"):
            values *= alpha[:, -1:]
            if self.asymmetric:
                values += alpha[:, :1]
        return values.reshape(count, -1)

    def codes(self) -> tuple[Array, Array, Array]:
        """Of a quantized matrix: signed codes, and for each block of a row a scale and a sum.

        A weight is code * scale + sum. The levels are consecutive, as every exporter writes them.
        """
        half, alpha = 1 << self.bits - 1, self._alpha(0, self.rows)
        signed, raw = np.arange(-half, half, dtype=np.int8), np.frombuffer(self.data.read(), np.uint8)
        codes = self._look_up(signed, raw, 0, self.rows * self.columns).reshape(self.rows, -1)
        with np.errstate(all="ignore"):
            sums = alpha[:, -1] * (self.levels[0] + half) + (alpha[:, 0] if self.asymmetric else 0)
        return codes, alpha[:, -1].reshape(self.rows, -1), sums.reshape(self.rows, -1)

    def _alpha(self, start: int, stop: int) -> Array:
        """For each block of these rows: its scale, after its offset if it has one."""
        assert self.alpha is not None
        row_bytes = self.alpha.size // self.rows
        alpha = np.frombuffer(self.alpha.read(start * row_bytes, stop * row_bytes), self.alpha_dtype)
        return alpha.astype(np.float32).reshape(-1, 2 if self.asymmetric else 1)

    def _look_up(self, levels: Array, raw: Array, skipped_bits: int, count: int) -> Array:
        if 8 % self.bits == 0:
            # One look-up per byte gives all of its weights, high bits first.
            shifts = np.arange(8 - self.bits, -1, -self.bits)
            by_byte = levels[(np.arange(256)[:, None] >> shifts) % len(levels)]
            return by_byte.take(raw, axis=0).ravel()[skipped_bits // self.bits :][:count]
        bits = np.unpackbits(raw)[skipped_bits:][: count * self.bits].reshape(count, self.bits)
        return levels[np.packbits(bits, axis=1)[:, 0] >> (8 - self.bits)]

    def blocks(self, weights: int = BLOCK_WEIGHTS) -> Iterator[tuple[slice, Array]]:
        """All rows, a block at a time, each with its place."""
        step = max(1, weights // self.columns)
        for start in range(0, self.rows, step):
            stop = min(start + step, self.rows)
            yield slice(start, stop), self.decode(start, stop)

    def first_rows(self, count: int) -> "Matrix":
        alpha = self.alpha and replace(self.alpha, size=self.alpha.size // self.rows * count)
        return replace(self, rows=count, alpha=alpha, bias=None if self.bias is None else self.bias[:count])

    def dense(self) -> Array:
        """The whole matrix in float32."""
        result = np.empty((self.rows, self.columns), np.float32)
        for rows, values in self.blocks():
            result[rows] = values
        return result

    def digest(self) -> str:
        """A hash of all that decides the weights and the bias, and not of where they lie."""
        form = (
            self.rows,
            self.columns,
            self.encoding,
            self.bits,
            self.levels,
            self.alpha_dtype,
            self.asymmetric,
        )
        digest = hashlib.sha256(repr(form).encode())
        for span in filter(None, (self.data, self.alpha)):
            for start in range(0, span.size, 1 << 22):
                digest.update(span.read(start, start + (1 << 22)))
        digest.update(b"" if self.bias is None else self.bias.tobytes())
        return digest.hexdigest()

    def loaded(self) -> "Matrix":
        return replace(self, data=self.data.loaded(), alpha=self.alpha and self.alpha.loaded())
