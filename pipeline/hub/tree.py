"""One commit of a Hub repository, read like a folder."""

import hashlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from pipeline.errors import BadInput, CouldNotFinish, NpupackError
from pipeline.files.documents import MAX_BYTES
from pipeline.files.hashing import LFS_POINTER
from pipeline.hub import client
from pipeline.pack.tree import MAX_POINTER_BYTES, Unknown

T = TypeVar("T")
CONNECTIONS = 8
MAX_SMALL_BYTES = 32 << 20
MAX_FAILURES = 8
NO_SHA256 = "the Hub lists no sha256 for this file; --deep downloads and hashes it"


class HubTree:
    """With `deep`, hashes come from the streamed bytes and never from the Hub's listing."""

    def __init__(self, repo: str, commit: str, *, deep: bool = False) -> None:
        self.repo, self.commit, self.deep = repo, commit, deep
        self.listing = client.list_tree(repo, commit)
        self._names: dict[str, set[str]] = defaultdict(set)
        for path in self.listing:
            folder = ""
            for step in path.split("/"):
                self._names[folder].add(step)
                folder += f"{step}/"
        self._small: dict[str, bytes] = {}
        self._hashes: dict[str, str | Unknown] = {}
        self._failures: list[Unknown] = []
        self._stopped = threading.Event()

    def names(self, folder: str) -> list[str]:
        return sorted(self._names.get(folder, ()))

    def files(self, folder: str) -> list[str]:
        return sorted(path for path in self.listing if path.startswith(folder))

    def size(self, path: str) -> int | None:
        return self.listing[path].size if path in self.listing else None

    def read(self, path: str) -> bytes:
        if self.listing[path].size > MAX_BYTES:
            raise BadInput(
                f"{self.repo}: {path} is larger than the limit of {MAX_BYTES >> 20} MiB. Shorten it."
            )
        return self._fetch_small(path)

    def hashes(self, paths: Collection[str]) -> Mapping[str, str | Unknown]:
        self._hashes |= self._each(self._hash, [path for path in paths if path not in self._hashes])
        return {path: self._hashes[path] for path in paths}

    def is_pointer(self, path: str) -> bool:
        if self.listing[path].size > MAX_POINTER_BYTES:
            return False
        try:
            return self._fetch_small(path).startswith(LFS_POINTER)
        except NpupackError:
            return False  # The file is at fault either way; this only names the cause.

    def download(self, targets: Mapping[str, Path]) -> dict[str, str]:
        """Write each file to its target, and return the sha256 of what arrived."""

        def save(path: str) -> str:
            digest = hashlib.sha256()
            targets[path].parent.mkdir(parents=True, exist_ok=True)
            with targets[path].open("wb") as file:
                for chunk in self._stream(path):
                    digest.update(chunk)
                    file.write(chunk)
                file.flush()
                os.fsync(file.fileno())
            return digest.hexdigest()

        return self._each(save, targets)

    def _streamed_hash(self, path: str) -> str:
        """The sha256 of the bytes that the Hub serves, none of which reach the disk."""
        digest = hashlib.sha256()
        for chunk in self._stream(path):
            digest.update(chunk)
        return digest.hexdigest()

    def _hash(self, path: str) -> str | Unknown:
        remote = self.listing[path]
        if remote.sha256 and not self.deep:
            return remote.sha256
        if (remote.large or remote.size > MAX_SMALL_BYTES) and not self.deep:
            return Unknown(NO_SHA256)
        if len(self._failures) >= MAX_FAILURES:
            return self._failures[-1]  # The Hub is down: do not sit through every file's retries.
        try:
            return (
                self._streamed_hash(path)
                if self.deep
                else hashlib.sha256(self._fetch_small(path)).hexdigest()
            )
        except NpupackError as error:
            self._failures.append(failure := Unknown(str(error)))
            return failure

    def _fetch_small(self, path: str) -> bytes:
        """Files with one blob id, such as the configs of several chips, are fetched once."""
        remote = self.listing[path]
        key = path if remote.large else remote.blob_id
        if key not in self._small:
            try:
                data = client.ask(self.repo, lambda: b"".join(self._stream(path)))
            except BadInput as error:
                raise CouldNotFinish(f"{path} is listed but cannot be fetched. {error}") from None
            if client.matches(data, remote) is False:
                raise CouldNotFinish(
                    f"{self.repo}: {path} arrived unlike the file that is listed. Try again."
                )
            self._small[key] = data
        return self._small[key]

    def _stream(self, path: str) -> Iterator[bytes]:
        for chunk in client.stream_file(self.repo, self.commit, path, self.listing[path].size):
            if self._stopped.is_set():
                raise CouldNotFinish(f"{self.repo}: the transfer of {path} was stopped.")
            yield chunk

    def _each(self, work: Callable[[str], T], paths: Collection[str]) -> dict[str, T]:
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            try:
                return dict(zip(paths, pool.map(work, paths), strict=True))
            except BaseException:
                self._stopped.set()  # Or Ctrl-C would wait for gigabytes.
                raise
