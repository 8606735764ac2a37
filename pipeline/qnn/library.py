"""Load one of Qualcomm's libraries and call into its function table."""

import ctypes
import struct
from ctypes import POINTER, byref, c_char_p, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.qnn import abi

HTP, IR, SYSTEM = "libQnnHtp.so", "libQnnIr.so", "libQnnSystem.so"


class QnnError(CouldNotFinish):
    """A QNN call answered with an error code."""


class Library:
    """A backend library, or the system library."""

    def __init__(self, path: Path) -> None:
        is_system = path.name == SYSTEM
        provider_type: Any = abi.SystemProvider if is_system else abi.BackendProvider
        try:
            library = ctypes.CDLL(str(path))
            get_providers = library[
                "QnnSystemInterface_getProviders" if is_system else "QnnInterface_getProviders"
            ]
        except (OSError, AttributeError) as error:
            raise BadInput(
                f"{path} cannot be loaded: {error}. Install what it lacks (the SDK's libraries need "
                "Debian's libc++1), or unpack it again."
            ) from None
        providers, count = POINTER(POINTER(provider_type))(), c_uint32()
        if get_providers(byref(providers), byref(count)) or not count.value:
            raise BadInput(f"{path} offers no QNN interface. Install it again.")
        self.path = path
        self.provider = providers[0].contents
        self.places = dict(abi.SYSTEM_FUNCTIONS if is_system else abi.BACKEND_FUNCTIONS)
        self._table = ctypes.cast(
            ctypes.addressof(self.provider) + ctypes.sizeof(provider_type), POINTER(c_void_p)
        )

    def call(self, name: str, *args: Any, about: str = "") -> None:
        """Call a function with ctypes arguments, and raise on any answer but success."""
        function = ctypes.CFUNCTYPE(c_uint64)(self._table[self.places[name]])
        if code := function(*args) & 0xFFFF:
            raise QnnError(f"{self.path.name}: {name} failed with error {code}{about and f' at {about}'}.")

    def create(self, name: str, *args: Any) -> c_void_p:
        """Call a function whose last argument receives a handle."""
        handle = c_void_p()
        self.call(name, *args, byref(handle))
        return handle

    def build_id(self) -> str:
        """A backend's build id, such as v2.47.0.260601114230."""
        text = c_char_p()
        self.call("backendGetBuildId", byref(text))
        return (text.value or b"").decode()

    def layout(self) -> abi.ApiLayout:
        """The struct layouts of a backend's release. Refuses a release whose layouts are not known."""
        build_id, api = self.build_id(), self.provider.core
        layout = abi.RELEASES.get(".".join(build_id.lstrip("v").split(".")[:2]))
        if layout is None or api.major != 2 or api.minor not in layout.api_minors:
            raise BadInput(
                f"{self.path} is QAIRT {build_id} (API {api.major}.{api.minor}), whose struct layouts "
                f"npupack has not established. Use QAIRT {' or '.join(abi.RELEASES)}."
            )
        return layout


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
