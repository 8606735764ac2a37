"""A backend that is ready for work, and the options that its calls take."""

import ctypes
import struct
from ctypes import c_void_p
from pathlib import Path
from typing import Any

from pipeline.qnn import abi
from pipeline.qnn.library import Library

LOG_ERRORS = 1
# Larger than any backend's option struct, so that unused union members read as zeros.
OPTION_BYTES = 128


class Backend(Library):
    """With no callback, the library logs its errors to the process's own output."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.api = self.layout()
        self.log = self.create("logCreate", None, LOG_ERRORS)
        self.handle = self.create("backendCreate", self.log, None)
        self._memory: list[Any] = []

    def options(self, *customs: tuple[Any, ...]) -> Any:
        """A null-ended list of backend options, each given as a `struct` format and its values."""
        buffers = [ctypes.create_string_buffer(struct.pack(*custom), OPTION_BYTES) for custom in customs]
        configs = [abi.Config(0, ctypes.addressof(buffer)) for buffer in buffers]
        self._memory += [buffers, configs]
        return (c_void_p * (len(configs) + 1))(*map(ctypes.addressof, configs), None)
