"""The files that an audit reads, wherever they lie, and how they compare with a list of entries."""

import os
import stat
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pipeline.errors import BadInput
from pipeline.files.atomic import SCRATCH_PREFIX
from pipeline.files.documents import MAX_BYTES
from pipeline.files.hashing import LFS_POINTER, FileEntry, in_parallel, sha256_file
from pipeline.files.paths import is_clutter
from pipeline.pack.findings import Finding

POINTER_FOUND = "a Git LFS pointer in place of the file; `git lfs pull` fetches the content"
MAX_POINTER_BYTES = 1024
INDEX = "index.json"


@dataclass(frozen=True)
class Unknown:
    """Why a file's hash could not be had."""

    reason: str


class Tree(Protocol):
    """Files by relative path. A folder is written "" for the top, or with a slash at its end.

    `name` is what messages call it. The files of a mirror arrive one by one, so they can be of two releases.
    """

    name: str
    is_mirror: bool

    @property
    def commit(self) -> str | None:
        """The one commit that is read, on a host that has commits."""

    def prefetch(self, paths: Collection[str]) -> None:
        """These small files are about to be read, so a remote tree may fetch them side by side."""

    def names(self, folder: str) -> list[str]:
        """What lies directly in a folder. Empty if there is no such folder."""

    def files(self, folder: str) -> list[str]:
        """The path of every file under a folder."""

    def size(self, path: str) -> int | None:
        """None if no regular file is there."""

    def read(self, path: str) -> bytes:
        """A small file. Of a larger one, only enough to pass the limit for documents."""

    def hashes(self, paths: Collection[str]) -> Mapping[str, str | Unknown]:
        """The sha256 of each file."""

    def is_pointer(self, path: str) -> bool:
        """Whether the file is a Git LFS pointer."""


class LocalTree:
    """A folder on disk. Links are followed, so a Hub cache snapshot reads like a plain folder.

    With `may_be_new`, a folder that does not exist reads as empty.
    """

    commit: str | None = None

    def __init__(self, root: Path, *, may_be_new: bool = False) -> None:
        if not root.is_dir() and (root.exists() or not may_be_new):
            raise BadInput(f"{root} is not a folder. Check the path.")
        self.root, self.name, self.is_mirror = root, str(root), (root / INDEX).is_file()
        self._hashes: dict[Path, str | Unknown] = {}

    def prefetch(self, paths: Collection[str]) -> None:
        pass

    def names(self, folder: str) -> list[str]:
        if not (self.root / folder).is_dir():
            return []
        names = (path.name for path in (self.root / folder).iterdir())
        return sorted(name for name in names if not name.startswith(SCRATCH_PREFIX) and not is_clutter(name))

    def files(self, folder: str, _above: frozenset[Path] = frozenset()) -> list[str]:
        above = _above | {(self.root / folder).resolve()}
        found = []
        for path in (folder + name for name in self.names(folder)):
            if (self.root / path).is_dir() and (self.root / path).resolve() not in above:
                found += self.files(f"{path}/", above)
            else:
                found.append(path)
        return found

    def size(self, path: str) -> int | None:
        try:
            status = (self.root / path).stat()
        except PermissionError:
            raise
        except OSError:
            return None
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def read(self, path: str) -> bytes:
        with (self.root / path).open("rb") as file:
            return file.read(MAX_BYTES + 1)

    def hashes(self, paths: Collection[str]) -> Mapping[str, str | Unknown]:
        self._hashes |= in_parallel(_hash, {self.root / path for path in paths} - self._hashes.keys())
        return {path: self._hashes[self.root / path] for path in paths}

    def is_pointer(self, path: str) -> bool:
        small = 0 < (self.size(path) or 0) <= MAX_POINTER_BYTES
        return small and os.access(self.root / path, os.R_OK) and self.read(path).startswith(LFS_POINTER)


def _hash(path: Path) -> str | Unknown:
    try:
        return sha256_file(path)
    except OSError as error:
        return Unknown(f"the file cannot be read: {error.strerror}")


def label(tree: Tree) -> str:
    """The tree's name, with its commit if it has one."""
    return f"{tree.name}@{tree.commit}" if tree.commit else tree.name


def compare(tree: Tree, entries: Iterable[FileEntry], prefix: str = "") -> list[Finding]:
    """Every way in which the tree's files differ from `entries`. `prefix` goes before each path."""
    entries = list(entries)
    hashes = tree.hashes([entry["path"] for entry in entries if tree.size(entry["path"]) == entry["size"]])
    findings = []
    for entry in entries:
        path, size = entry["path"], tree.size(entry["path"])
        shown, content = prefix + path, f"{entry['size']} bytes with sha256 {entry['sha256']}"
        if size is None:
            findings.append(Finding("fault", "missing", shown, content, "no such file"))
        elif size != entry["size"] and tree.is_pointer(path):
            findings.append(Finding("fault", "lfs-pointer", shown, content, POINTER_FOUND))
        elif size != entry["size"]:
            findings.append(Finding("fault", "size", shown, f"{entry['size']} bytes", f"{size} bytes"))
        elif isinstance(found := hashes[path], Unknown):
            findings.append(Finding("unchecked", "sha256", shown, entry["sha256"], found.reason))
        elif found != entry["sha256"]:
            findings.append(Finding("fault", "sha256", shown, entry["sha256"], found))
    return findings
