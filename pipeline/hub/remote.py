"""What the trees of the Hub and of a web host share: a listing, small files, and hashes by download."""

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from pipeline.errors import CouldNotFinish, NpupackError
from pipeline.files.hashing import LFS_POINTER
from pipeline.files.paths import is_clutter
from pipeline.hub.transfer import Stoppable, on_connections
from pipeline.pack.tree import MAX_POINTER_BYTES, Unknown

MAX_FAILURES = 8


class RemoteTree(ABC):
    """Small files are fetched once, and so is a failure to fetch one."""

    name: str
    commit: str | None = None
    is_mirror = False

    def __init__(self) -> None:
        self._names: dict[str, set[str]] = defaultdict(set)
        self._paths: set[str] = set()
        self._small: dict[str, bytes | NpupackError] = {}
        self._hashes: dict[str, str | Unknown] = {}
        self._failures: list[Unknown] = []

    @abstractmethod
    def size(self, path: str) -> int | None: ...

    @abstractmethod
    def stream(self, path: str, start: int = 0) -> Iterator[bytes]: ...

    @abstractmethod
    def _fetch(self, path: str) -> bytes:
        """A small file."""

    def _hash(self, path: str, stoppable: Stoppable) -> str | Unknown:
        """Of the bytes that the host serves, none of which reach the disk."""
        digest = hashlib.sha256()
        for chunk in stoppable(self.stream(path)):
            digest.update(chunk)
        return digest.hexdigest()

    def _add(self, path: str) -> None:
        steps, folder = path.split("/"), ""
        if not any(map(is_clutter, steps)):
            self._paths.add(path)
            for step in steps:
                self._names[folder].add(step)
                folder += f"{step}/"

    def listed_hash(self, path: str) -> str | None:
        return None

    def hash_by_reading(self, paths: Collection[str]) -> None:
        return None

    def names(self, folder: str) -> list[str]:
        return sorted(self._names.get(folder, ()))

    def files(self, folder: str) -> list[str]:
        paths = (folder + name for name in self.names(folder))
        return [
            found for path in paths for found in ([path] if path in self._paths else self.files(f"{path}/"))
        ]

    def read(self, path: str) -> bytes:
        if path not in self._small:
            try:
                self._small[path] = self._fetch(path)
            except NpupackError as error:
                self._small[path] = error
        if isinstance(found := self._small[path], NpupackError):
            raise found
        return found

    def prefetch(self, paths: Collection[str]) -> None:
        def fetch(path: str, _: Stoppable) -> None:
            if len(self._failures) >= MAX_FAILURES:
                self._small[path] = CouldNotFinish(self._failures[-1].reason)
            try:
                if self.size(path) is not None:
                    self.read(path)
            except CouldNotFinish as error:
                self._failures.append(Unknown(str(error)))
            except NpupackError:
                pass  # Whoever reads the file is told.

        on_connections(fetch, [path for path in paths if path not in self._small])

    def hashes(self, paths: Collection[str]) -> Mapping[str, str | Unknown]:
        def find(path: str, stoppable: Stoppable) -> str | Unknown:
            if len(self._failures) >= MAX_FAILURES:
                return self._failures[-1]  # The host is down: do not sit through every file's retries.
            try:
                return self._hash(path, stoppable)
            except NpupackError as error:
                self._failures.append(failure := Unknown(str(error)))
                return failure

        self._hashes |= {path: known for path in paths if (known := self.listed_hash(path))}
        self._hashes |= on_connections(find, [path for path in paths if path not in self._hashes])
        return {path: self._hashes[path] for path in paths}

    def is_pointer(self, path: str) -> bool:
        # The file is at fault either way; this only names the cause.
        with suppress(NpupackError):
            return (self.size(path) or 0) <= MAX_POINTER_BYTES and self.read(path).startswith(LFS_POINTER)
        return False
