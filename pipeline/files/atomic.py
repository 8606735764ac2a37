"""Write files and folders so that a reader, or a crash, sees the old one or the new one whole."""

import ctypes
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.errors import BadInput

SCRATCH_PREFIX = ".npupack-"


def write_file(path: Path, data: bytes) -> None:
    """Replace one file."""
    draft = path.with_name(SCRATCH_PREFIX + secrets.token_hex(8))
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path, *, wait: bool = True, shared: bool = False) -> Iterator[None]:
    """Hold the folder against other npupack processes. The lock dies with its holder."""
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(handle)


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """A hidden working folder in `parent`, gone afterwards. Clears those that killed processes left."""
    parent.mkdir(parents=True, exist_ok=True)
    # A folder gets the name that others sweep only once it is locked.
    token = secrets.token_hex(8)
    fresh, folder = parent / f"{SCRATCH_PREFIX}new-{token}", parent / f"{SCRATCH_PREFIX}work-{token}"
    fresh.mkdir()
    with locked(fresh):
        fresh.rename(folder)
        try:
            for other in parent.glob(f"{SCRATCH_PREFIX}work-*"):
                with suppress(OSError), locked(other, wait=False):
                    shutil.rmtree(other)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `target` if the block ends well. Never overwrites anything."""
    target = target.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise BadInput(f"{target} already exists and is not an empty folder. Remove it or name another.")
    with scratch(target.parent) as work:
        draft = work / "draft"
        draft.mkdir()
        yield draft
        draft.rename(target)


def swap_in(draft: Path, target: Path) -> None:
    """Put the folder `draft`, which lies in a scratch folder, in the place of `target` in one step."""
    if not target.exists():
        draft.rename(target)
        return
    at_cwd, exchange = -100, 2
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename and rename(at_cwd, bytes(draft), at_cwd, bytes(target), exchange) == 0:
        return
    if rename and (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS):
        raise OSError(code, os.strerror(code), str(target))
    # Some file systems (NFS, for one) cannot exchange: the target is briefly absent, never partial.
    old = target.rename(draft.with_name("replaced"))
    try:
        draft.rename(target)
    except BaseException:
        old.rename(target)
        raise
