"""Read many binaries of unknown origin at once, in a process that may crash on any of them."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.qnn.readback import BinaryInfo, read_binary, unreadable
from pipeline.workers import Crashed, Workers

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
