"""What `pull` and a release need of a tree beyond reading it, and how a folder on disk gives that."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pipeline.files.hashing import describe_bytes
from pipeline.pack.tree import LocalTree, Tree

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class NewFile:
    """A file to send, and the hash that it had when it was audited."""

    content: Path | bytes
    size: int
    sha256: str

    @classmethod
    def of(cls, data: bytes) -> "NewFile":
        return cls(data, len(data), describe_bytes("", data)["sha256"])


class Served(Tree, Protocol):
    """A tree that `pull` can fetch from."""

    def stream(self, path: str, start: int = 0) -> Iterator[bytes]:
        """A file's bytes from `start` on."""

    def listed_hash(self, path: str) -> str | None:
        """The file's sha256, if the host tells it without a download."""

    def hash_by_reading(self, paths: Collection[str]) -> None:
        """Let `hashes` download these files, if it could not tell their hashes otherwise."""


class Stored(Served, Protocol):
    """One state of a repository that npupack can write to."""

    def holds(self, files: Mapping[str, NewFile]) -> dict[str, bool | None]:
        """Whether each file is there already. None where the host gives no hash that could tell."""

    def fingerprints(self, paths: Collection[str]) -> Mapping[str, object]:
        """For each file that is there, a value that equals another state's if the content does."""


class FolderTree(LocalTree):
    """A repository folder."""

    def stream(self, path: str, start: int = 0) -> Iterator[bytes]:
        return read_chunks(self.root / path, start)

    def listed_hash(self, path: str) -> str | None:
        return None

    def hash_by_reading(self, paths: Collection[str]) -> None:
        return None

    def fingerprints(self, paths: Collection[str]) -> Mapping[str, object]:
        return self.hashes([path for path in paths if self.size(path) is not None])

    def holds(self, files: Mapping[str, NewFile]) -> dict[str, bool | None]:
        hashes = self.hashes([path for path, file in files.items() if self.size(path) == file.size])
        return {path: hashes.get(path) == file.sha256 for path, file in files.items()}


def read_chunks(path: Path, start: int = 0) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
