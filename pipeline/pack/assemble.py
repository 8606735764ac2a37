"""Put new chips into a pack folder. The folder and its manifest change in one step, or not at all."""

import hashlib
import os
import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.atomic import locked, scratch, swap_in
from pipeline.files.hashing import FileEntry
from pipeline.pack.discover import read_pack
from pipeline.pack.manifest import MANIFEST, Manifest, dump_manifest, merge
from pipeline.pack.notices import write_notices
from pipeline.pack.tree import LocalTree


def describe_bytes(path: str, content: bytes) -> FileEntry:
    return {"path": path, "sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}


def existing_manifest(pack: Path, *, replace_foreign: bool) -> Manifest | None:
    """The manifest that new chips merge with. None when there is nothing, or nothing to keep."""
    if not pack.exists() or (pack.is_dir() and not any(pack.iterdir())):
        return None
    found = read_pack(LocalTree(pack), "")
    if found.manifest or replace_foreign:
        return found.manifest
    state = f"its {MANIFEST} is unusable ({found.problem.found})" if found.problem else "it is another tool's"
    raise BadInput(
        f"{pack} is in the way: {state}. Choose another --out, or replace it with --replace-foreign."
    )


def add_chips(
    pack: Path, new: Manifest, files: Mapping[str, Path | bytes], *, replace_foreign: bool
) -> Manifest:
    """`files` are the contents of the folders that `new` lists. All else in a pack of ours is kept."""
    with scratch(pack.parent) as work:
        draft = work / "pack"
        draft.mkdir()
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(threads.map(_write, (draft / name for name in files), files.values()))
        with locked(pack.parent):
            old = existing_manifest(pack, replace_foreign=replace_foreign)
            manifest = merge(old, new) if old else new
            (draft / MANIFEST).write_bytes(dump_manifest(manifest))
            if old:
                written = [path.name for path in draft.iterdir()]
                shutil.copytree(
                    pack, draft, symlinks=True, dirs_exist_ok=True, copy_function=_link_or_copy,
                    ignore=lambda folder, _: written if Path(folder) == pack else [],
                )  # fmt: skip
            swap_in(draft, pack)
            write_notices(pack.parent)
    return manifest


def _write(path: Path, content: Path | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        shutil.copyfile(content, path)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
