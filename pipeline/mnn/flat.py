"""FlatBuffer tables by slot number: enough to read and write an MNN graph without generated code."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np

from pipeline.graph.ir import Array

# What reading a damaged buffer raises.
DAMAGE = (struct.error, ValueError, IndexError, KeyError, OverflowError)


@dataclass(frozen=True)
class Table:
    """A table in a buffer. An absent field reads as zero or as empty."""

    buffer: bytes | bytearray
    position: int

    @classmethod
    def root(cls, buffer: bytes | bytearray) -> "Table":
        return cls(buffer, struct.unpack_from("<I", buffer)[0])

    def _read(self, code: str, position: int) -> Any:
        return struct.unpack_from(f"<{code}", self.buffer, position)[0]

    def _field(self, slot: int) -> int:
        if not self.position:
            return 0
        vtable = self.position - self._read("i", self.position)
        entry = 4 + 2 * slot
        offset = self._read("H", vtable + entry) if entry < self._read("H", vtable) else 0
        return self.position + offset if offset else 0

    def _follow(self, position: int) -> int:
        return position + self._read("I", position) if position else 0

    def _items(self, slot: int) -> list[int]:
        count, start = len(self.array(slot, "<u4")), self._follow(self._field(slot)) + 4
        return [self._follow(start + 4 * index) for index in range(count)]

    def _text(self, position: int) -> str:
        return (
            self.buffer[position + 4 : position + 4 + self._read("I", position)].decode() if position else ""
        )

    def __bool__(self) -> bool:
        return self.position != 0

    def scalar(self, slot: int, code: str = "i", default: float = 0) -> Any:
        """A number, by its `struct` code."""
        position = self._field(slot)
        return self._read(code, position) if position else default

    def array(self, slot: int, dtype: str = "<i4") -> Array:
        """A view of a vector of numbers, which writes through when the buffer is a bytearray."""
        start = self._follow(self._field(slot))
        return np.frombuffer(self.buffer, dtype, self._read("I", start) if start else 0, start + 4)

    def text(self, slot: int) -> str:
        return self._text(self._follow(self._field(slot)))

    def texts(self, slot: int) -> list[str]:
        return [self._text(position) for position in self._items(slot)]

    def table(self, slot: int) -> "Table":
        return Table(self.buffer, self._follow(self._field(slot)))

    def tables(self, slot: int) -> list["Table"]:
        return [Table(self.buffer, position) for position in self._items(slot)]


def serialize(root: Mapping[int, Any]) -> bytes:
    """A FlatBuffer from nested values.

    A mapping of slots is a table, a list holds tables or strings, an array is a vector of numbers,
    an `int` or a `numpy.float32` has 32 bits and a `numpy.uint8` has 8.
    Zeros are written too: not every default is zero.
    A `Table` is kept byte for byte, whatever its fields, by copying the whole buffer that it lies in.
    """
    writer = _Writer()
    writer.builder.Finish(writer.write(root))
    return bytes(writer.builder.Output())


class _Writer:
    def __init__(self) -> None:
        self.builder = flatbuffers.Builder()
        self.builder.ForceDefaults(True)
        self._copies: dict[int, int] = {}

    def _copy(self, table: Table) -> int:
        if id(table.buffer) not in self._copies:
            widest_number, length_field = 8, 4
            self.builder.Prep(widest_number, len(table.buffer))
            self._copies[id(table.buffer)] = self.builder.CreateByteVector(table.buffer) - length_field
        # The builder counts from the buffer's end.
        return self._copies[id(table.buffer)] - table.position

    def write(self, value: Any) -> int:
        builder = self.builder
        if isinstance(value, Table):
            return self._copy(value)
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return builder.CreateNumpyVector(value.ravel())
        if isinstance(value, list):
            items = [self.write(item) for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            return builder.EndVector()
        children = {slot: self.write(v) for slot, v in value.items() if not isinstance(v, int | np.generic)}
        builder.StartObject(max(value) + 1)
        for slot, field in value.items():
            if slot in children:
                builder.PrependUOffsetTRelativeSlot(slot, children[slot], 0)
            elif isinstance(field, np.uint8):
                builder.PrependUint8Slot(slot, int(field), 0)
            elif isinstance(field, np.float32):
                builder.PrependFloat32Slot(slot, float(field), 0)
            else:
                builder.PrependInt32Slot(slot, int(field), 0)
        return builder.EndObject()
