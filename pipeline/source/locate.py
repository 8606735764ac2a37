"""Bring a source onto this machine, hash it, and claim a revision only where its files prove one."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.cache import Cache, digest
from pipeline.errors import BadInput, CouldNotFinish
from pipeline.hashing import FileEntry, describe_files
from pipeline.pack.manifest import Pairing
from pipeline.pack.tree import LocalTree, compare
from pipeline.recipe import Origin
from pipeline.source.configs import require_file
from pipeline.source.selection import GGUF, SIDECAR, select_files

Say = Callable[[str], None]
FULL_COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


@dataclass(frozen=True)
class Source:
    """A model's files on this machine. `kind` is "mnn", "transformers" or "gguf"."""

    folder: Path
    kind: str
    files: list[FileEntry]
    repo: str | None = None
    revision: str | None = None

    @property
    def pairing(self) -> Pairing:
        return {"repo": self.repo, "revision": self.revision, "files": self.files}

    @property
    def names(self) -> list[str]:
        return [entry["path"] for entry in self.files]


def locate(origin: Origin, say: Say, copy: Path | None = None) -> Source:
    """The source of an origin. `copy` is a local copy of it, to be used in place of a download."""
    local = copy or origin.path
    if local:
        source = _read_local(local.expanduser().absolute(), origin)
    else:
        assert origin.repo is not None
        source = _download(origin.repo, origin, say)
    found = {entry["path"]: entry for entry in source.files}
    for entry in origin.files:
        if entry != found.get(entry["path"]):
            state = "has another sha256 than" if entry["path"] in found else "is missing, and is among"
            raise BadInput(
                f"{source.folder / entry['path']} {state} what the recipe pins for {origin}. Use that very "
                "download, or write a recipe for this one with `npupack new`."
            )
    return _prove_revision(source, origin.repo, origin, say) if local and origin.repo else source


def _read_local(path: Path, origin: Origin) -> Source:
    if not path.exists():
        raise BadInput(f"{path} does not exist. Check the path.")
    if path.is_dir():
        folders = ("", f"{SIDECAR}/")
        present = [
            folder + file.name for folder in folders for file in (path / folder).glob("*") if file.is_file()
        ]
        folder, pinned = path, [entry["path"] for entry in origin.files]
        kind, names = select_files(str(path), present, path.joinpath, pinned)
    elif path.suffix.lower() == ".gguf":
        folder, kind, names = path.parent, GGUF, [path.name]
    else:
        raise BadInput(f"{path} is neither a folder nor a .gguf file. Name the folder that holds the model.")
    for name in names:
        require_file(folder / name)
    return Source(folder, kind, describe_files(folder, names))


def _prove_revision(source: Source, repo: str, origin: Origin, say: Say) -> Source:
    """By the recipe's own hashes if they cover every file, or else by the Hub's."""
    if FULL_COMMIT.fullmatch(origin.revision or "") and all(entry in origin.files for entry in source.files):
        return replace(source, repo=repo, revision=origin.revision)
    from pipeline.hub.client import NotOnHub, list_tree, matches, resolve_revision

    try:
        commit = resolve_revision(repo, origin.revision)
        tree = list_tree(repo, commit)
        verdicts = {name: name in tree and matches(source.folder / name, tree[name]) for name in source.names}
        if None in verdicts.values():
            raise CouldNotFinish("The Hub gives no hash for some of its files.")
    except (CouldNotFinish, NotOnHub) as error:
        say(
            f"{source.folder} could not be shown to be {origin}, so the manifest will name no "
            f"revision. {error}"
        )
        return source
    if different := [name for name, same in verdicts.items() if not same]:
        raise BadInput(
            f"{source.folder} is not a copy of {repo}@{commit}: {', '.join(different)} differ. "
            "Use that very download, or build the folder itself: `npupack build DIR`."
        )
    return replace(source, repo=repo, revision=commit)


def _download(repo: str, origin: Origin, say: Say) -> Source:
    """A full commit that was verified before, and still lies in the Hub's cache, needs no network."""
    cache, pinned = Cache(), sorted(entry["path"] for entry in origin.files)
    key = f"download-{digest(repo, origin.revision, pinned)}"
    if known := cache.get(key):
        folder, kind, files = Path(known.result["folder"]), known.result["kind"], known.result["files"]
        if folder.is_dir() and not compare(LocalTree(folder), files):
            return Source(folder, kind, files, repo, origin.revision)
        cache.drop(key)
    from pipeline.source.fetch import fetch_model

    commit, folder, kind, files = fetch_model(repo, origin.revision, pinned, say)
    if commit == origin.revision:
        cache.put(key, {"folder": str(folder), "kind": kind, "files": files})
    return Source(folder, kind, files, repo, commit)
