"""Pin a source for a new recipe: its commit, its hashes and its card, fetching no weights if that can be."""

import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from pipeline.errors import BadInput, suggest
from pipeline.files.hashing import FileEntry, sha256_file
from pipeline.hub.client import stream_file
from pipeline.mnn.configs import NeedsDropin, require_file
from pipeline.recipe import Origin
from pipeline.settings import DROPIN, STANDALONE
from pipeline.source.card import local_card, read_card
from pipeline.source.fetch import Snapshot
from pipeline.source.locate import Say, read_local
from pipeline.source.selection import GGUF
from pipeline.wording import format_size

# A header is mostly vocabulary: 8 MB for Llama 3.
GGUF_HEADER_BYTES = 24 << 20


@dataclass(frozen=True)
class Pinned:
    """`judged` is false for a GGUF file on the base install, which cannot read its header."""

    origin: Origin
    kind: str
    license: str | None
    credits: list[str]
    judged: bool
    layout: str


def pin(origin: Origin, file: str | None, say: Say, layout: str | None = None) -> Pinned:
    """Raises for a model that `layout` cannot build. `file` chooses among GGUF files."""
    if layout is None:
        try:
            return pin(origin, file, say, STANDALONE)
        except NeedsDropin:
            return pin(origin, file, say, DROPIN)
    reads_gguf = all(map(find_spec, ("torch", "transformers", "gguf")))
    if origin.path:
        present = [path.relative_to(origin.path).as_posix() for path in origin.path.rglob("*") if file]
        source = read_local(origin.path, _choice(origin, file, present), layout)
        kind, card = source.kind, local_card(origin.path)
        if kind == GGUF and reads_gguf:
            path = source.folder / source.names[0]
            _judge_gguf(path, path, path.stat().st_size)
        pinned = Origin(path=origin.path, files=source.files)
    else:
        assert origin.repo is not None
        snapshot = Snapshot(origin.repo, origin.revision)
        kind, names = snapshot.select(_choice(origin, file, snapshot.tree), layout)
        if kind == GGUF and reads_gguf:
            _judge_remote_gguf(snapshot, names[0])
        card = snapshot.card()
        pinned = Origin(origin.repo, snapshot.commit, files=[_entry(snapshot, name, say) for name in names])
    return Pinned(pinned, kind, *read_card(card, origin.repo), kind != GGUF or reads_gguf, layout)


def _choice(origin: Origin, file: str | None, present: Collection[str]) -> list[str]:
    ggufs = sorted(name for name in present if name.lower().endswith(".gguf"))
    if file is not None and file not in ggufs:
        hint = suggest(file, ggufs) if ggufs else "Leave out --file."
        raise BadInput(f"{origin} holds no GGUF file {file!r}. {hint}")
    return [file] if file else []


def _entry(snapshot: Snapshot, name: str, say: Say) -> FileEntry:
    remote = snapshot.tree[name]
    if remote.large and not remote.sha256:
        say(f"The Hub lists no sha256 for {name}, so it is fetched ({format_size(remote.size)})")
    sha256 = remote.sha256 or sha256_file(require_file(snapshot.fetch(name)))
    return {"path": name, "sha256": sha256, "size": remote.size}


def _judge_remote_gguf(snapshot: Snapshot, name: str) -> None:
    size = snapshot.tree[name].size
    with tempfile.NamedTemporaryFile() as start:
        for chunk in stream_file(snapshot.repo, snapshot.commit, name, size):
            start.write(chunk)
            if start.tell() >= GGUF_HEADER_BYTES:
                break
        start.flush()
        _judge_gguf(Path(start.name), f"{snapshot}/{name}", size)


def _judge_gguf(file: Path, shown_as: object, size: int) -> None:
    from pipeline.source.gguf_header import read_header

    read_header(file, shown_as, size)
