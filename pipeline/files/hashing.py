"""The sha256 and size of files, as manifests and recipes record them."""

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict, TypeVar

from pipeline.files.cores import usable_cores
from pipeline.files.paths import is_clutter

T = TypeVar("T")
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class FileEntry(TypedDict):
    """One file, by its path relative to a pack or a download."""

    path: str
    sha256: str
    size: int


def sha256_file(path: Path) -> str:
    """The file's sha256, in constant memory."""
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def git_blob_id(content: Path | bytes, algorithm: str = "sha1") -> str:
    """The id under which Git stores this content."""
    if isinstance(content, bytes):
        return hashlib.new(algorithm, b"blob %d\0" % len(content) + content).hexdigest()
    start = hashlib.new(algorithm, b"blob %d\0" % content.stat().st_size)
    with content.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, lambda: start).hexdigest()


def in_parallel(work: Callable[[Path], T], paths: Iterable[Path]) -> dict[Path, T]:
    """Read files on every usable core, the largest first so that no core is left with a long tail."""
    ordered = sorted(set(paths), key=lambda path: path.stat().st_size, reverse=True)
    with ThreadPoolExecutor(usable_cores() if len(ordered) > 1 else 1) as pool:
        return dict(zip(ordered, pool.map(work, ordered), strict=True))


def sha256_files(paths: Iterable[Path]) -> dict[Path, str]:
    return in_parallel(sha256_file, paths)


def describe_files(root: Path, names: Iterable[str]) -> list[FileEntry]:
    """Entries for the named files under `root`, sorted by path."""
    paths = {name: root / name for name in sorted(names)}
    hashes = sha256_files(paths.values())
    return [{"path": name, "sha256": hashes[p], "size": p.stat().st_size} for name, p in paths.items()]


def list_files(root: Path) -> list[str]:
    """Every file under `root` but clutter, as sorted relative paths. A link to a file counts as that file."""
    found = (path.relative_to(root) for path in root.rglob("*") if not path.is_dir())
    return sorted(path.as_posix() for path in found if not any(map(is_clutter, path.parts)))


def is_lfs_pointer(path: Path) -> bool:
    """Whether Git left a pointer in place of the file's content."""
    with path.open("rb") as file:
        return file.read(64).startswith(LFS_POINTER)


def describe_bytes(path: str, content: bytes) -> FileEntry:
    return {"path": path, "sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}


def total_size(files: Iterable[FileEntry]) -> int:
    return sum(entry["size"] for entry in files)
