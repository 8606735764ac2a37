"""Pin a source for a new recipe: its commit, its hashes and its card, fetching no weights if that can be."""

import os
import re
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tomli_w

from pipeline.errors import BadInput, suggest
from pipeline.files.atomic import locked, write_file
from pipeline.files.hashing import FileEntry, sha256_file
from pipeline.hub.client import stream_file
from pipeline.mnn.configs import require_file
from pipeline.recipe import LOCAL_RECIPES, RECIPE_VERSION, Origin, default_pack_name, parse_origin
from pipeline.settings import DROPIN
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


def pin(origin: Origin, file: str | None, say: Say) -> Pinned:
    """Raises for a model that is not supported. `file` chooses among GGUF files."""
    reads_gguf = all(map(find_spec, ("torch", "transformers", "gguf")))
    if origin.path:
        present = [path.relative_to(origin.path).as_posix() for path in origin.path.rglob("*") if file]
        source = read_local(origin.path, _choice(origin, file, present))
        kind, card = source.kind, local_card(origin.path)
        if kind == GGUF and reads_gguf:
            path = source.folder / source.names[0]
            _judge_gguf(path, path, path.stat().st_size)
        pinned = Origin(path=origin.path, files=source.files)
    else:
        assert origin.repo is not None
        snapshot = Snapshot(origin.repo, origin.revision)
        kind, names = snapshot.select(_choice(origin, file, snapshot.tree), DROPIN)
        if kind == GGUF and reads_gguf:
            _judge_remote_gguf(snapshot, names[0])
        card = snapshot.card()
        pinned = Origin(origin.repo, snapshot.commit, files=[_entry(snapshot, name, say) for name in names])
    return Pinned(pinned, kind, *read_card(card, origin.repo), judged=kind != GGUF or reads_gguf)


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


NAME = re.compile(r"\w[\w.-]{0,99}(?<!\.toml)(?<!\.gguf)", re.IGNORECASE)


def write_recipe(name: str, source: str, file: str | None, say: Say) -> dict[str, Any]:
    """Returns the report of `npupack new`. Writes nothing for a model that is not supported."""
    if not NAME.fullmatch(name):
        raise BadInput(
            f"{name!r} cannot name a recipe. Use letters, digits, dots and dashes, with no folder or "
            "extension, as in qwen3-0.6b."
        )
    path = LOCAL_RECIPES / f"{name}.toml"
    _require_free(path)
    pinned = pin(parse_origin(source), file, say)
    document = _document(pinned)
    try:
        text = tomli_w.dumps(document).encode()
    except UnicodeEncodeError:
        raise BadInput(f"{source!r} has a name that is not UTF-8. Rename it.") from None
    LOCAL_RECIPES.mkdir(exist_ok=True)
    with locked(LOCAL_RECIPES):
        _require_free(path)
        write_file(path, text)
    supported = True if pinned.judged else None
    return {
        "name": name,
        "file": str(path),
        "format": pinned.kind,
        "supported": supported,
        "recipe": document,
    }


def _require_free(path: Path) -> None:
    if os.path.lexists(path):
        raise BadInput(f"{path} already exists. Choose another name, or remove that file first.")


def _document(pinned: Pinned) -> dict[str, Any]:
    origin = pinned.origin
    if origin.path:
        relative = os.path.relpath(origin.path.parent.resolve() / origin.path.name, LOCAL_RECIPES.resolve())
        place: dict[str, Any] = {"path": relative}
    else:
        place = {"repo": origin.repo, "revision": origin.revision}
    # Each quantization in a GGUF repository is a download of its own, and so a pack of its own.
    named = Origin(path=Path(origin.files[0]["path"])) if pinned.kind == GGUF else origin
    return {
        "schema_version": RECIPE_VERSION,
        "pack": default_pack_name(named),
        **({"license": pinned.license} if pinned.license else {}),
        "credits": pinned.credits,
        "source": place | {"files": origin.files},
    }
