"""What a chip's folder really holds, whoever built it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.mnn.driver import Driver
from pipeline.pack.manifest import version_key
from pipeline.pack.runtime_config import DRIVER
from pipeline.qnn.compiler import runtime_of
from pipeline.qnn.readback import BinaryInfo, read_binaries

BINARIES = "qnn/graph*.bin"


@dataclass(frozen=True)
class Contents:
    """`binaries` are by their paths in the folder. `driver` is None unless llm.mnn calls the NPU."""

    folder: Path
    binaries: dict[str, BinaryInfo]
    driver: Driver | None

    @property
    def build_id(self) -> str:
        """That of the newest compiler, which decides the runtime that the folder needs."""
        ids = (binary.build_id for binary in self.binaries.values())
        return max(ids, key=lambda build_id: (version_key(runtime_of(build_id)), build_id))


def read_contents(libraries: Path, folders: Sequence[Path]) -> dict[Path, Contents]:
    """One process reads the binaries of all folders."""
    paths = {folder: sorted(folder.glob(BINARIES), key=_by_number) for folder in folders}
    found = read_binaries(libraries, [path for inside in paths.values() for path in inside])
    return {
        folder: Contents(
            folder,
            {path.relative_to(folder).as_posix(): found[path] for path in inside},
            Driver.read(folder / DRIVER),
        )
        for folder, inside in paths.items()
    }


def _by_number(path: Path) -> tuple[str, int, str]:
    return re.sub("[0-9]", "", path.name), len(path.name), path.name
