"""Put new chips into a pack folder. The folder and its manifest change in one step, or not at all."""

import re
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.atomic import (
    kept_folder,
    leaves,
    link_or_copy,
    locked,
    recover,
    scratch,
    swap_in,
    write_file,
)
from pipeline.files.cores import usable_cores
from pipeline.files.hashing import sha256_file
from pipeline.files.paths import is_clutter
from pipeline.pack.discover import read_pack
from pipeline.pack.manifest import (
    CPU,
    MANIFEST,
    ChipEntry,
    Manifest,
    dump_manifest,
    folders,
    merge,
    read_manifest,
)
from pipeline.pack.notices import refresh_notices, write_notices
from pipeline.pack.pairing import with_config
from pipeline.pack.signature import SIG
from pipeline.pack.tree import LocalTree
from pipeline.wording import say_on_stderr

# What --replace-foreign gives up: the files that make a folder a pack, whichever tool wrote them.
PACK_FILE = re.compile(
    rf"{MANIFEST}|v[0-9]{{2,3}}/(config_qnn\.json|qnn/(llm\.mnn|llm_config\.json|selftest\.txt|graph\d+\.bin))"
)
EDITABLE = (".json", ".txt")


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
    if found.manifest:
        return with_config(LocalTree(pack), found)
    if replace_foreign:
        return None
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
            (draft / MANIFEST).write_bytes(dump_manifest(merge(old, new) if old else new))
            manifest = read_manifest(draft)
            if displaced := _carry_over(place, draft, old, manifest) if place.exists() else []:
                kept = kept_folder(pack)
                for name in displaced:
                    link_or_copy(place / name, kept / name)
                say(f"{', '.join(displaced)} could not stay in {pack}, and went to {kept}.")
            swap_in(draft, place)
    with locked(pack.parent):
        write_notices(pack.parent)
    return manifest


def record_checks(
    pack: Path, checked: Manifest, chips: dict[str, ChipEntry], say: Callable[[str], None]
) -> bool:
    """Give chips the entries that a full check earned them, if the pack is still the `checked` one."""
    names, dist = ", ".join(chips), pack.resolve().parent
    try:
        with locked(dist):
            if read_manifest(pack) != checked:
                say(f"{pack} changed during the check, so the result for {names} is not recorded.")
                return False
            write_file(pack / MANIFEST, dump_manifest({**checked, "chips": checked["chips"] | chips}))
            refresh_notices(dist)
    except OSError as error:
        say(
            f"The result for {names} cannot be recorded in {pack}: {error.strerror}. To publish, check a "
            "copy."
        )
        return False
    say(f"Recorded the check of {names} in {pack / MANIFEST}, which `npupack publish` asks for.")
    return True


def _carry_over(pack: Path, draft: Path, old: Manifest | None, new: Manifest) -> list[str]:
    """Give the draft all that stays. Returns the files that cannot stay and that npupack did not write."""
    rewritten = {path.name for path in draft.iterdir()} | ({CPU} - new.keys())
    listed = {entry["path"]: entry for files in (folders(old) if old else {}).values() for entry in files}
    displaced = []
    for name in leaves(pack, ""):
        path, entry = pack / name, listed.get(name)
        if name == MANIFEST or (not old and (PACK_FILE.fullmatch(name) or is_clutter(path.name))):
            continue
        if (
            old
            and name == MANIFEST + SIG
            and (draft / MANIFEST).read_bytes() != (pack / MANIFEST).read_bytes()
        ):
            displaced.append(name)
        elif entry and name.partition("/")[0] in rewritten:
            # A binary that differs from its entry is damaged. A text file was edited by someone.
            if name.endswith(EDITABLE) and path.is_file() and sha256_file(path) != entry["sha256"]:
                displaced.append(name)
        elif old and _is_free(draft, name):
            link_or_copy(path, draft / name)
        elif not (path.is_dir() and not path.is_symlink()):
            displaced.append(name)
    return displaced


def _is_free(draft: Path, name: str) -> bool:
    return not (draft / name).exists() and not any((draft / above).is_file() for above in Path(name).parents)


def _write(path: Path, content: Path | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        shutil.copyfile(content, path)
