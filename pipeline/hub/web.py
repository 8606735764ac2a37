"""A repository behind any http(s) address. Such a host lists nothing, so the index and manifests do."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import sleep
from urllib.parse import quote

import httpx2

from pipeline import __version__
from pipeline.errors import BadInput, CouldNotFinish
from pipeline.files.documents import MAX_BYTES
from pipeline.files.hashing import FileEntry
from pipeline.files.paths import is_safe_path
from pipeline.hub import transfer
from pipeline.hub.remote import RemoteTree
from pipeline.pack.discover import parse_pack
from pipeline.pack.index import NewerIndex, read_index
from pipeline.pack.manifest import MANIFEST
from pipeline.pack.tree import INDEX, Unknown

PAUSES = (0.25, 1.0, 3.0)
PASSING = (408, 429, 500, 502, 503, 504)


class Absent(BadInput):
    """The host says that there is no such file."""


class WebTree(RemoteTree):
    """A file counts as having its listed size until its bytes have arrived. No Hub token is ever sent."""

    is_mirror = True

    def __init__(self, address: str) -> None:
        super().__init__()
        self.name = transfer.without_secrets(address).rstrip("/").removesuffix(f"/{INDEX}")
        try:
            self._base = httpx2.URL(address)
            if not self._base.host or not 0 < (self._base.port or 1) < 1 << 16:
                raise ValueError
        except (httpx2.InvalidURL, ValueError):
            raise BadInput(f"{self.name} is not a valid address. Write it as https://host/folder.") from None
        self._session = httpx2.Client(
            follow_redirects=True, timeout=transfer.timeout, headers={"User-Agent": f"npupack/{__version__}"}
        )
        self._sizes: dict[str, int | None] = {}
        self._list()

    def _list(self) -> None:
        try:
            index = read_index(self)
        except NewerIndex:
            raise
        except BadInput as error:
            raise CouldNotFinish(f"{self.name}: {error} A half-synced mirror can cause this.") from None
        if index:
            for entry in index["packs"]:
                self._add(f"{entry['name']}/{MANIFEST}")
            self._expect(index["files"])
        elif self.size(MANIFEST) is not None and parse_pack(self.read(MANIFEST), "").manifest:
            self._add(MANIFEST)
        else:
            raise BadInput(
                f"{self.name} has no {INDEX} of npupack's. Give the address of a folder that `npupack "
                "publish` wrote. If this is one, it is half-synced."
            )

    def _expect(self, entries: list[FileEntry]) -> None:
        for entry in entries:
            if is_safe_path(entry["path"]):
                self._add(entry["path"])
                self._sizes.setdefault(entry["path"], entry["size"])

    def size(self, path: str) -> int | None:
        if path in self._sizes:
            return self._sizes[path]
        try:
            return len(self.read(path))
        except Absent:
            return None

    def stream(self, path: str, start: int = 0) -> Iterator[bytes]:
        return self._stream(path, self._sizes.get(path) or 0, start)

    def _stream(self, path: str, size: int, start: int = 0) -> Iterator[bytes]:
        return transfer.stream(f"{self.name}/{path}", partial(self._respond, path), size, start)

    def _fetch(self, path: str) -> bytes:
        data = transfer.within_deadline(self.name, lambda: b"".join(self._stream(path, MAX_BYTES)))
        if path.rpartition("/")[2] == MANIFEST:
            self._expect(parse_pack(data, path.removesuffix(MANIFEST)).entries())
        return data

    def _hash(self, path: str, stoppable: transfer.Stoppable) -> str | Unknown:
        count = 0

        def counted(chunks: Iterator[bytes]) -> Iterator[bytes]:
            nonlocal count
            for chunk in stoppable(chunks):
                count += len(chunk)
                yield chunk

        try:
            found = super()._hash(path, lambda chunks: counted(iter(chunks)))
        except Absent as error:
            self._sizes[path] = None
            return Unknown(str(error))
        # A longer file was not read to its end, so only its hash is known to be wrong.
        self._sizes[path] = min(count, self._sizes[path] or 0)
        return found

    @contextmanager
    def _respond(self, path: str, headers: dict[str, str]) -> Iterator[httpx2.Response]:
        folder, mark, query = self._base.raw_path.partition(b"?")
        folder = folder.removesuffix(f"/{INDEX}".encode()).rstrip(b"/")
        address = self._base.copy_with(raw_path=folder + f"/{quote(path)}".encode() + mark + query)
        response, shown = self._send(address, headers, path), f"{self.name}/{path}"
        try:
            if response.status_code in (404, 410):
                raise Absent(f"{shown} does not exist.")
            if response.status_code not in (200, 206, 416):
                advice = "Check the address and your access; S3 also answers so for a file that it lacks."
                advice = advice if response.status_code in (401, 403) else "Try again later."
                raise CouldNotFinish(f"{shown}: the host answered {response.status_code}. {advice}")
            yield response
        except httpx2.HTTPError as error:
            raise self._unreachable(path, error) from None
        finally:
            response.close()

    def _send(self, address: httpx2.URL, headers: dict[str, str], path: str) -> httpx2.Response:
        pauses = list(PAUSES)
        while True:
            try:
                response = self._session.send(
                    self._session.build_request("GET", address, headers=headers), stream=True
                )
                if response.status_code not in PASSING or not pauses:
                    return response
                response.close()
            except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
                if not pauses or not isinstance(error, httpx2.NetworkError | httpx2.RemoteProtocolError):
                    raise self._unreachable(path, error) from None
            sleep(pauses.pop(0))

    def _unreachable(self, path: str, error: Exception) -> CouldNotFinish:
        reason = transfer.without_secrets(str(error) or type(error).__name__)
        return CouldNotFinish(f"{self.name}/{path}: no answer ({reason}). Check the network and try again.")
