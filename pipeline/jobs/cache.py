"""The build cache: the files and the result of each finished job, under a hash of all that decided them."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import CouldNotFinish
from pipeline.files.atomic import locked, scratch
from pipeline.files.hashing import FileEntry, describe_files, list_files

RECORD = "entry.json"
LOG_PREFIX = "npupack-job-"


def cache_folder() -> Path:
    """`NPUPACK_CACHE`, or `npupack` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "npupack"
    return Path(os.environ.get("NPUPACK_CACHE") or default).expanduser().absolute()


def digest(*facts: object) -> str:
    """A key from JSON values and from dataclasses of such."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=vars).encode()).hexdigest()


@dataclass(frozen=True)
class Entry:
    """A finished job. Its files lie in `folder`."""

    folder: Path
    files: list[FileEntry]
    result: Any


@dataclass(frozen=True)
class Usage:
    """One entry, as `npupack cache` counts it."""

    path: Path
    kind: str
    size: int
    last_used: float


def _is_entry(place: Path) -> bool:
    """NPUPACK_CACHE may name a folder that holds other things too. Ours has a key's name, or our seal."""
    if place.is_symlink() or not place.is_dir():
        return False
    try:
        seal, *content = json.loads((place / RECORD).read_bytes())
        return bool(seal == digest(place.name, *content))
    except (OSError, ValueError, TypeError):
        return bool(re.fullmatch(r"[\w-]+-[0-9a-f]{64}", place.name))


class Cache:
    """An entry appears by one rename, and is verified whenever it is used."""

    def __init__(self) -> None:
        self.root = cache_folder()
        self.entries = self.root / "entries"
        self.entries.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def in_use(self) -> Iterator["Cache"]:
        """Keeps `prune` away."""
        with locked(self.entries, shared=True):
            yield self

    def get(self, key: str) -> Entry | None:
        """The entry, if it is there and whole. A damaged one is dropped."""
        place = self.entries / key
        if not place.exists():
            return None
        try:
            seal, *content = json.loads((place / RECORD).read_bytes())
            entry = Entry(place / "files", *content)
            if seal == digest(key, *content) and entry.files == describe_files(
                entry.folder, list_files(entry.folder)
            ):
                os.utime(place)
                return entry
        except (OSError, ValueError, TypeError):
            pass
        self.drop(key)
        return None

    def drop(self, key: str) -> None:
        shutil.rmtree(self.entries / key, ignore_errors=True)

    def put(self, key: str, result: Any, files: Path | None = None) -> Entry:
        """Store a result, and take over a folder of files from `scratch`."""
        with self.scratch() as work:
            draft = work / "entry"
            draft.mkdir()
            folder = files.rename(draft / "files") if files else draft / "files"
            content = json.loads(json.dumps([describe_files(folder, list_files(folder)), result]))
            (draft / RECORD).write_text(json.dumps([digest(key, *content), *content]))
            try:
                draft.rename(self.entries / key)
            except OSError:
                # Another build finished the same job first.
                if theirs := self.get(key):
                    return theirs
                draft.rename(self.entries / key)
        return Entry(self.entries / key / "files", *content)

    def scratch(self) -> AbstractContextManager[Path]:
        """A working folder on the cache's file system."""
        return scratch(self.root / "work")

    def usage(self) -> list[Usage]:
        """All entries and kept logs, least recently used first. A key starts with its kind."""
        logs = self.root.glob(f"logs/{LOG_PREFIX}*.log")
        found = [Usage(log, "log", log.stat().st_size, log.stat().st_mtime) for log in logs]
        for place in filter(_is_entry, self.entries.iterdir()):
            size = sum(path.stat().st_size for path in place.rglob("*") if path.is_file())
            found.append(Usage(place, place.name.partition("-")[0], size, place.stat().st_mtime))
        return sorted(found, key=lambda item: item.last_used)

    def prune(self, *, unused_days: float = 0, keep_bytes: float = 0) -> list[Usage]:
        """Remove what has lain unused for that long, oldest first, down to `keep_bytes`."""
        try:
            with locked(self.entries, wait=False), self.scratch() as bin_folder:
                items, removed = self.usage(), []
                total = sum(item.size for item in items)
                for item in items:
                    if (
                        total > keep_bytes or not keep_bytes
                    ) and item.last_used <= time.time() - unused_days * 86400:
                        item.path.rename(bin_folder / item.path.name)
                        total -= item.size
                        removed.append(item)
                return removed
        except BlockingIOError:
            raise CouldNotFinish(f"{self.root} is in use by a build. Prune it when that has ended.") from None
