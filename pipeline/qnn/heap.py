"""Load the compiler so that it writes the same bytes in every process.

It numbers some ops by the addresses of tables that it allocates while loading, so its output would depend
on what the process had allocated and freed before. glibc gives a new thread an empty heap of its own.
"""

import ctypes
import threading
from contextlib import suppress
from pathlib import Path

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
