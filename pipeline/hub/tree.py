"""One commit of a Hub repository, read like a folder."""

import hashlib
from collections.abc import Collection, Iterator, Mapping

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.files.documents import MAX_BYTES
from pipeline.hub import client
from pipeline.hub.remote import RemoteTree
from pipeline.hub.served import NewFile
from pipeline.hub.transfer import Stoppable
from pipeline.pack.tree import Unknown

MAX_SMALL_BYTES = 32 << 20
NO_SHA256 = "the Hub lists no sha256 for this file; --deep downloads and hashes it"


class HubTree(RemoteTree):
    """With `deep`, hashes come from the streamed bytes and never from the Hub's listing.

    `blobs` has the small files by their Git ids. Trees that share it fetch what they share once.
    """

    commit: str

    def __init__(
        self, repo: str, commit: str, *, deep: bool = False, blobs: dict[str, bytes] | None = None
    ) -> None:
        super().__init__()
        self.name, self.commit, self.deep = repo, commit, deep
        self.listing = client.list_tree(repo, commit)
        self._blobs = {} if blobs is None else blobs
        for path in self.listing:
            self._add(path)

    def size(self, path: str) -> int | None:
        return self.listing[path].size if path in self.listing else None

    def listed_hash(self, path: str) -> str | None:
        return None if self.deep else self.listing[path].sha256

    def stream(self, path: str, start: int = 0) -> Iterator[bytes]:
        return client.stream_file(self.name, self.commit, path, self.listing[path].size, start)

    def hash_by_reading(self, paths: Collection[str]) -> None:
        self.deep |= any(self.listing[path].large and not self.listing[path].sha256 for path in paths)

    def fingerprints(self, paths: Collection[str]) -> Mapping[str, object]:
        return {path: self.listing[path] for path in paths if path in self.listing}

    def holds(self, files: Mapping[str, NewFile]) -> dict[str, bool | None]:
        present = [path for path, file in files.items() if self.size(path) == file.size]
        hashes = self.hashes([path for path in present if self.listing[path].large])
        found: dict[str, bool | None] = dict.fromkeys(files, False)
        for path in present:
            if path not in hashes:
                found[path] = client.matches(files[path].content, self.listing[path])
            else:
                found[path] = (
                    None if isinstance(hashes[path], Unknown) else hashes[path] == files[path].sha256
                )
        return found

    def _hash(self, path: str, stoppable: Stoppable) -> str | Unknown:
        remote = self.listing[path]
        if self.deep:
            return super()._hash(path, stoppable)
        if remote.large or remote.size > MAX_SMALL_BYTES:
            return Unknown(NO_SHA256)
        return hashlib.sha256(self._blob(path)).hexdigest()

    def _fetch(self, path: str) -> bytes:
        if self.listing[path].size > MAX_BYTES:
            raise BadInput(
                f"{self.name}: {path} is larger than the limit of {MAX_BYTES >> 20} MiB. Shorten it."
            )
        return self._blob(path)

    def _blob(self, path: str) -> bytes:
        remote = self.listing[path]
        key = f"{self.commit}/{path}" if remote.large else remote.blob_id
        if key not in self._blobs:
            try:
                data = client.ask(self.name, lambda: b"".join(self.stream(path)))
            except BadInput as error:
                raise CouldNotFinish(f"{path} is listed but cannot be fetched. {error}") from None
            if client.matches(data, remote) is False:
                raise CouldNotFinish(
                    f"{self.name}: {path} arrived unlike the file that is listed. Try again."
                )
            self._blobs[key] = data
        return self._blobs[key]
