"""Write graphs as DLC files, the input of the SDK's generator. A DLC is the same for every chip."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import CouldNotFinish
from pipeline.graph.ir import Graph
from pipeline.qnn.emit import Emitter
from pipeline.qnn.library import IR, Backend


def write_dlcs(libraries: Path, graphs: Sequence[Graph], folder: Path) -> list[Path]:
    """One file per graph, named after it."""
    backend, paths = Backend(libraries / IR), []
    for graph in graphs:
        path = folder / f"{graph.name}.dlc"
        output = ctypes.create_string_buffer(os.fsencode(path))
        serialization, flat_buffer = 1, 1
        options = backend.options(("<I4xI4xQ", serialization, flat_buffer, ctypes.addressof(output)))
        context = backend.create("contextCreate", backend.handle, None, None)
        emitter = Emitter(
            backend, backend.create("graphCreate", context, graph.name.encode(), options), graph
        )
        backend.call("graphFinalize", emitter.handle, None, None, about=graph.name)
        backend.call("contextFree", context, None)
        if not path.is_file():
            raise CouldNotFinish(f"{backend.path} reported success but wrote no {path.name}. Check the disk.")
        paths.append(path)
    return paths
