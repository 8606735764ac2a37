"""What a chip's folder really holds, whoever built it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.check.plugin import Plugin
from pipeline.mnn.flat import DAMAGE
from pipeline.mnn.model import MAX_GRAPH_BYTES
from pipeline.mnn.net import Net
from pipeline.mnn.schema import OpType
from pipeline.pack.manifest import version_key
from pipeline.pack.runtime_config import DRIVER
from pipeline.qnn.compiler import runtime_of
from pipeline.qnn.readback import BinaryInfo, read_binaries

BINARIES = "qnn/graph*.bin"


@dataclass(frozen=True)
class Driver:
    """A qnn/llm.mnn, and its calls to the NPU."""

    net: Net
    plugins: list[Plugin]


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
            _read_driver(folder / DRIVER),
        )
        for folder, inside in paths.items()
    }


def _by_number(path: Path) -> tuple[str, int, str]:
    return re.sub("[0-9]", "", path.name), len(path.name), path.name


def _read_driver(path: Path) -> Driver | None:
    if not path.is_file() or path.stat().st_size > MAX_GRAPH_BYTES:
        return None
    try:
        net = Net(path.read_bytes())
        plugins = [Plugin.read(op) for op in net.of_kind(OpType.PLUGIN)]
    except (*DAMAGE, TypeError):
        return None
    return Driver(net, plugins) if plugins else None
