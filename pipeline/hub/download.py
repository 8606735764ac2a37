"""Fetch a chip's files. What has arrived waits in the cache, so a pull that was cut goes on from there."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.atomic import scratch
from pipeline.files.hashing import FileEntry
from pipeline.hub.served import Served
from pipeline.hub.transfer import Stoppable, on_connections
from pipeline.jobs.cache import Cache, digest
from pipeline.pack.findings import Finding
from pipeline.pack.tree import LocalTree


def download(tree: Served, targets: Mapping[Path, FileEntry], folder: Path) -> list[Finding]:
    """Write each entry's file to its target, unless there are findings.

    `folder` is the pull's, and locked.
    """
    entries = {entry["sha256"]: entry for entry in targets.values()}
    with _waiting_room(folder, resumable=not isinstance(tree, LocalTree)) as room:
        for stale in (path for path in room.iterdir() if path.name not in entries):
            stale.unlink()
        results = on_connections(
            lambda name, stoppable: _fetch(tree, entries[name], room / name, stoppable), entries
        )
        if findings := [finding for finding in results.values() if finding]:
            return findings
        placed: dict[str, Path] = {}
        for target, entry in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            if (first := placed.setdefault(entry["sha256"], target)) == target:
                shutil.move(room / entry["sha256"], target)
            else:
                shutil.copyfile(first, target)
        room.rmdir()
    return []


@contextmanager
def _waiting_room(folder: Path, *, resumable: bool) -> Iterator[Path]:
    """An entry of the cache. Where there is none to write to, a folder that does not outlast the pull."""
    with ExitStack() as stack:
        try:
            cache = stack.enter_context(Cache().in_use()) if resumable else None
            if room := cache and cache.entries / f"download-{digest(str(folder.resolve()))}":
                room.mkdir(exist_ok=True)
        except OSError:
            room = None
        yield room or stack.enter_context(scratch(folder))


def _fetch(tree: Served, entry: FileEntry, part: Path, stoppable: Stoppable) -> Finding | None:
    path, size = entry["path"], entry["size"]
    with part.open("a+b") as file:
        file.seek(0)
        found, start = hashlib.file_digest(file, "sha256"), file.seek(0, os.SEEK_END)
        try:
            for chunk in stoppable(tree.stream(path, start)) if start < size else ():
                found.update(chunk)
                file.write(chunk)
                file.flush()
        except BadInput as error:
            return Finding(
                "fault", "missing", path, f"{size} bytes with sha256 {entry['sha256']}", str(error)
            )
        os.fsync(file.fileno())
    if found.hexdigest() == entry["sha256"]:
        return None
    part.unlink()
    # The bytes from an earlier run may have been those of another release.
    return (
        _fetch(tree, entry, part, stoppable)
        if start
        else Finding("fault", "sha256", path, entry["sha256"], found.hexdigest())
    )
