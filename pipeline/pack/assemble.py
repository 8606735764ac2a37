"""Put new chips into a pack folder. The folder and its manifest change in one step, or not at all."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.atomic import kept_folder, locked, recover, scratch, swap_in
from pipeline.files.cores import usable_cores
from pipeline.files.hashing import FileEntry, sha256_file
from pipeline.files.paths import is_clutter
from pipeline.pack.discover import read_pack
from pipeline.pack.manifest import CPU, MANIFEST, Manifest, dump_manifest, folders, merge
from pipeline.pack.notices import write_notices
from pipeline.pack.tree import LocalTree
from pipeline.wording import say_on_stderr

# What --replace-foreign gives up: the files that make a folder a pack, whichever tool wrote them.
PACK_FILE = re.compile(
    rf"{MANIFEST}|v[0-9]{{2,3}}/(config_qnn\.json|qnn/(llm\.mnn|llm_config\.json|selftest\.txt|graph\d+\.bin))"
)
EDITABLE = (".json", ".txt")


def describe_bytes(path: str, content: bytes) -> FileEntry:
    return {"path": path, "sha256": hashlib.sha256(content).hexdigest(), "size": len(content)}


def existing_manifest(pack: Path, *, replace_foreign: bool, source: Path | None = None) -> Manifest | None:
    """The manifest that new chips merge with. None when there is nothing, or nothing to keep.

    `source` is where the build reads its model, which must not be in a folder that the build replaces.
    """
    recover(pack.resolve().parent)
    if not pack.exists() or (pack.is_dir() and all(is_clutter(path.name) for path in pack.iterdir())):
        return None
    found = read_pack(LocalTree(pack), "")
    if not found.manifest and source and source.resolve().is_relative_to(pack.resolve()):
        raise BadInput(
            f"The source {source} lies in {pack}, where the pack would be written. "
            "Move the source, or choose another --out."
        )
    if found.manifest or replace_foreign:
        return found.manifest
    state = f"its {MANIFEST} is unusable ({found.problem.found})" if found.problem else "it is another tool's"
    raise BadInput(
        f"{pack} is in the way: {state}. Choose another --out, or replace it with --replace-foreign."
    )


def add_chips(
    pack: Path,
    new: Manifest,
    files: Mapping[str, Path | bytes],
    *,
    replace_foreign: bool,
    verify: Callable[[Path], Manifest] | None = None,
    say: Callable[[str], None] = say_on_stderr,
) -> Manifest:
    """`files` are the contents of the folders that `new` lists. All else in a pack of ours is kept.

    `verify` gets a draft folder that holds `files` alone, before anything moves into place. It returns the
    manifest to write in place of `new`, or raises.
    """
    place = pack.resolve()  # A linked pack folder stays a link.
    with scratch(place.parent) as work:
        draft = work / "pack"
        draft.mkdir()
        with ThreadPoolExecutor(usable_cores()) as threads:
            list(threads.map(_write, (draft / name for name in files), files.values()))
        new = verify(draft) if verify else new
        with locked(place.parent):
            old = existing_manifest(pack, replace_foreign=replace_foreign)
            manifest = merge(old, new) if old else new
            (draft / MANIFEST).write_bytes(dump_manifest(manifest))
            if displaced := _carry_over(place, draft, old, manifest) if place.exists() else []:
                kept = kept_folder(pack)
                for name in displaced:
                    _link_or_copy(place / name, kept / name)
                say(f"npupack did not write {', '.join(displaced)} of {pack} that way. Find it in {kept}.")
            swap_in(draft, place)
    with locked(pack.parent):
        write_notices(pack.parent)
    return manifest


def _carry_over(pack: Path, draft: Path, old: Manifest | None, new: Manifest) -> list[str]:
    """Give the draft all that stays. Returns the files that cannot stay and that npupack did not write."""
    rewritten = {path.name for path in draft.iterdir()} | ({CPU} - new.keys())
    listed = {entry["path"]: entry for files in (folders(old) if old else {}).values() for entry in files}
    displaced = []
    for name in _leaves(pack, ""):
        path, entry = pack / name, listed.get(name)
        if name == MANIFEST or (not old and (PACK_FILE.fullmatch(name) or is_clutter(path.name))):
            continue
        if entry and name.partition("/")[0] in rewritten:
            # A binary that differs from its entry is damaged. A text file was edited by someone.
            if name.endswith(EDITABLE) and path.is_file() and sha256_file(path) != entry["sha256"]:
                displaced.append(name)
        elif old and _is_free(draft, name):
            _link_or_copy(path, draft / name)
        elif not (path.is_dir() and not path.is_symlink()):
            displaced.append(name)
    return displaced


def _leaves(root: Path, folder: str) -> Iterator[str]:
    """Files, links and empty folders. No link is followed."""
    for path in sorted((root / folder).iterdir()):
        if path.is_dir() and not path.is_symlink() and any(path.iterdir()):
            yield from _leaves(root, f"{folder}{path.name}/")
        else:
            yield folder + path.name


def _is_free(draft: Path, name: str) -> bool:
    return not (draft / name).exists() and not any((draft / above).is_file() for above in Path(name).parents)


def _write(path: Path, content: Path | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        shutil.copyfile(content, path)


def _link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir() and not source.is_symlink():
        target.mkdir()
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)
