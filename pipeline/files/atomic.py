"""Write files and folders so that a reader, or a crash, sees the old one or the new one whole."""

import ctypes
import errno
import fcntl
import itertools
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.errors import BadInput

SCRATCH_PREFIX = ".npupack-"
DISPLACED = "displaced"
KEPT = "_kept"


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
            recover(parent)
            yield folder
        finally:
            with suppress(OSError):
                _clear(folder)


def recover(parent: Path) -> None:
    """Clear the working folders that killed processes left in `parent`, and put back what they displaced."""
    for other in parent.glob(f"{SCRATCH_PREFIX}work-{'[0-9a-f]' * 16}"):
        with suppress(OSError), locked(other, wait=False):
            _clear(other)


def _clear(work: Path) -> None:
    for displaced in work.glob(f"{DISPLACED}/*"):
        home = work.parent / displaced.name
        displaced.rename(kept_folder(home) if home.exists() else home)
    shutil.rmtree(work)


def kept_folder(original: Path) -> Path:
    """A free path for what must leave the folder `original`, but that npupack may not delete."""
    (original.parent / KEPT).mkdir(exist_ok=True)
    places = (original.parent / KEPT / f"{original.name}-{number}" for number in itertools.count(1))
    return next(place for place in places if not place.exists())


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
    """Put `draft`, which lies in a scratch folder beside `target`, in its place in one step.

    What was there before lies at `draft` afterwards.
    """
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
    # Until the draft is in place, the old one lies where `_clear` restores it, also after a kill.
    work = target.parent / draft.relative_to(target.parent).parts[0]
    (work / DISPLACED).mkdir(exist_ok=True)
    old = target.rename(work / DISPLACED / target.name)
    draft.rename(target)
    old.rename(draft)


def swap_all(draft: Path, folder: Path, names: Iterable[str]) -> None:
    """Give `folder` these entries of `draft`, in order, and remove those that `draft` lacks.

    Each changes in one step. On any failure, all are put back.
    """

    def swap(name: str) -> None:
        new, old = draft / name, folder / name
        if os.path.lexists(new):
            swap_in(new, old)
        else:
            old.rename(new)

    done: list[str] = []
    try:
        for name in names:
            swap(name)
            done.append(name)
    except BaseException:
        for name in reversed(done):
            swap(name)
        raise


@contextmanager
def own_folder(folder: Path) -> Iterator[None]:
    """Lock a folder, making it if need be. One that was made and is still empty afterwards goes again."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        recover(folder)
        try:
            yield
        finally:
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def leaves(root: Path, folder: str) -> Iterator[str]:
    """Files, links and empty folders. No link is followed."""
    for path in sorted((root / folder).iterdir()):
        if path.is_dir() and not path.is_symlink() and any(path.iterdir()):
            yield from leaves(root, f"{folder}{path.name}/")
        else:
            yield folder + path.name


def link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir() and not source.is_symlink():
        target.mkdir()
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
