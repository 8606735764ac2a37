"""The HTP backend on x86: it compiles graphs for a chip, and emulates what it compiled."""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ctypes import byref, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.graph.ir import Array, Graph
from pipeline.qnn import abi
from pipeline.qnn.compiler import HVX_THREADS, OPTIMIZATION, Target
from pipeline.qnn.emit import Emitter, attach
from pipeline.qnn.library import HTP, Backend
from pipeline.qnn.readback import describe_tensor, open_binary


class Context:
    """The graphs of one context binary, in this process."""

    def __init__(self, libraries: Path, target: Target) -> None:
        load_on_an_empty_heap(libraries / HTP)
        self.backend = backend = Backend(libraries / HTP)
        self.target = target
        soc_option = 0
        soc = (f"<I{backend.api.soc_model_offset - 4}xI", soc_option, target.chip.soc_model)
        self.device = backend.create("deviceCreate", backend.log, backend.options(soc))
        self.handle = c_void_p()
        self._graphs: dict[str, tuple[c_void_p, list[abi.TensorStruct], list[abi.TensorStruct]]] = {}
        self._memory: list[Any] = []

    def create(self) -> None:
        """Start an empty context."""
        weight_sharing = 1
        options = self.backend.options(("<I4x?", weight_sharing, True)) if self.target.share_weights else None
        self.handle = self.backend.create("contextCreate", self.backend.handle, self.device, options)

    def graph_options(self) -> Any:
        """The options that every graph is compiled with."""
        optimization, precision, vtcm, threads, fusion = 1, 2, 3, 6, 15
        finalize_level, float16 = 3, 1
        return self.backend.options(
            ("<I4xIf", optimization, finalize_level, OPTIMIZATION),
            ("<I4xI", precision, float16),
            ("<I4xI", vtcm, self.target.chip.vtcm_mb),
            ("<I4xQ", threads, HVX_THREADS),
            ("<I4x?", fusion, self.target.fuse_activations),
        )

    def compile(self, graphs: Sequence[Graph], profile: c_void_p | None = None) -> "Context":
        """Compile the graphs, which the binary will hold in this order."""
        self.create()
        for graph in graphs:
            handle = self.backend.create(
                "graphCreate", self.handle, graph.name.encode(), self.graph_options()
            )
            emitter = Emitter(self.backend, handle, graph)
            self.backend.call("graphFinalize", handle, profile, None, about=graph.name)
            self._graphs[graph.name] = (handle, emitter.inputs, emitter.outputs)
            self._memory.append(emitter)
        return self

    def save(self, path: Path) -> None:
        """Write the context binary."""
        size, written = c_uint64(), c_uint64()
        self.backend.call("contextGetBinarySize", self.handle, byref(size))
        # Zeroed, since the library leaves its padding as it finds it.
        content = np.zeros(size.value, np.uint8)
        self.backend.call(
            "contextGetBinary", self.handle, c_void_p(content.ctypes.data), size, byref(written)
        )
        path.write_bytes(content[: written.value].data)

    def load(self, path: Path) -> "Context":
        """Load a binary. The emulator cannot load one that shares weights."""
        opened = open_binary(self.backend.path.parent, path)
        self._memory.append(opened)
        self.backend.call(
            "contextCreateFromBinary",
            *(self.backend.handle, self.device, None, opened.address, opened.size, byref(self.handle), None),
            about=path.name,
        )
        for graph in opened.graphs:
            info = graph.info
            handle = self.backend.create("graphRetrieve", self.handle, info.name)
            tensors = (info.inputs[: info.input_count], info.outputs[: info.output_count])
            self._graphs[info.name.decode()] = (handle, *tensors)
        return self

    def run(self, graph: str, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Emulate one graph. Each feed has its tensor's type and size: nothing is converted."""
        handle, inputs, outputs = self._graphs[graph]
        bound_inputs, bound_outputs = ((abi.TensorStruct * len(side))(*side) for side in (inputs, outputs))
        held, results = [], {}
        for tensor in bound_inputs:
            wanted = describe_tensor(tensor)
            held.append(
                np.ascontiguousarray(feeds[wanted.name].astype(wanted.dtype, casting="no")).reshape(
                    wanted.shape
                )
            )
            attach(tensor, held[-1])
        for tensor in bound_outputs:
            wanted = describe_tensor(tensor)
            results[wanted.name] = np.zeros(wanted.shape, wanted.dtype)
            attach(tensor, results[wanted.name])
        for tensor in (*bound_inputs, *bound_outputs):
            tensor.v1.memory_type = 0
        arguments = (handle, bound_inputs, len(inputs), bound_outputs, len(outputs), None, None)
        self.backend.call("graphExecute", *arguments, about=graph)
        return results


M_ARENA_MAX = -8


def load_on_an_empty_heap(path: Path) -> None:
    """Has an effect only before the library's first use in this process."""

    def load() -> None:
        # Whoever goes on to use the library reports why it does not load.
        with suppress(OSError):
            ctypes.CDLL(str(path))

    # Containers often limit the number of heaps with MALLOC_ARENA_MAX.
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 64)
    thread = threading.Thread(target=load)
    thread.start()
    thread.join()
