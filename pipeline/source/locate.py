"""Bring a source onto this machine, hash it, and claim a revision only where its files prove one."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.files.documents import read_json
from pipeline.files.hashing import FileEntry, describe_files
from pipeline.files.paths import is_safe_path, user_path
from pipeline.jobs.cache import Cache, digest
from pipeline.mnn.configs import CONFIG, require_file
from pipeline.pack.manifest import Pairing
from pipeline.pack.pairing import binding_config
from pipeline.pack.tree import LocalTree, compare
from pipeline.recipe import Origin
from pipeline.settings import DROPIN
from pipeline.source.selection import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CARD,
    COMPANIONS,
    MNN,
    SIDECAR,
    SIDECAR_TOKENIZERS,
    TRANSFORMERS,
    select_files,
)

Say = Callable[[str], None]
# Changes when a build comes to read other files of a repository, so that earlier choices are forgotten.
SELECTION = 2
FULL_COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


@dataclass(frozen=True)
class Source:
    """A model's files on this machine. `kind` is "mnn", "transformers" or "gguf"."""

    folder: Path
    kind: str
    files: list[FileEntry]
    repo: str | None = None
    revision: str | None = None

    def key(self) -> object:
        """What decides the result of a job on it."""
        return self.kind, self.files

    @property
    def pairing(self) -> Pairing:
        pairing: Pairing = {"repo": self.repo, "revision": self.revision, "files": self.files}
        if self.kind == MNN:
            pairing["config"] = binding_config(read_json(self.folder / CONFIG))
        return pairing

    @property
    def names(self) -> list[str]:
        return [entry["path"] for entry in self.files]


def locate(origin: Origin, say: Say, copy: Path | None = None, layout: str = DROPIN) -> Source:
    """The source of an origin. `copy` is a local copy of it, to be used in place of a download.

    A model that the `layout` cannot build is refused before its weights are fetched.
    """
    local = copy or origin.path
    if local:
        source = read_local(user_path(local).absolute(), [entry["path"] for entry in origin.files], layout)
    else:
        assert origin.repo is not None
        source = _download(origin.repo, origin, say, layout)
    found = {entry["path"]: entry for entry in source.files}
    for entry in origin.files:
        if entry != found.get(entry["path"]):
            state = "has another sha256 than" if entry["path"] in found else "is missing, and is among"
            raise BadInput(
                f"{source.folder / entry['path']} {state} what the recipe pins for {origin}. Use that very "
                "download, or write a recipe for this one with `npupack new`."
            )
    return _prove_revision(source, origin.repo, origin, say) if local and origin.repo else source


def read_local(path: Path, pinned: Collection[str] = (), layout: str = DROPIN) -> Source:
    """A folder or a .gguf file. `pinned` chooses among a folder's GGUF files."""
    if not path.exists():
        raise BadInput(f"{path} does not exist. Check the path.")
    if path.is_dir():
        candidates = [
            *path.glob("*"),
            *path.glob(f"{SIDECAR}/*"),
            *map(path.joinpath, filter(is_safe_path, pinned)),
        ]
        present = {file.relative_to(path).as_posix() for file in candidates if file.is_file()}
        folder = path
    elif path.suffix.lower() == ".gguf":
        folder, present, pinned = path.parent, {path.name}, ()
    else:
        raise BadInput(f"{path} is neither a folder nor a .gguf file. Name the folder that holds the model.")
    kind, names = select_files(str(folder), present, folder.joinpath, pinned, layout)
    for name in names:
        require_file(folder / name)
        if name in COMPANIONS and name.endswith(".json"):
            _require_json(folder / name)
    return Source(folder, kind, describe_files(folder, names))


def _require_json(path: Path) -> None:
    """llmexport would only exit. A vocabulary is too large for `read_json`."""
    try:
        json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is truncated or not valid JSON ({error}). Download it again.") from None


def _prove_revision(source: Source, repo: str, origin: Origin, say: Say) -> Source:
    """By the recipe's own hashes if they cover every file, or else by the Hub's, now or on an earlier run."""
    if FULL_COMMIT.fullmatch(origin.revision or "") and all(entry in origin.files for entry in source.files):
        return replace(source, repo=repo, revision=origin.revision)
    cache, key = Cache(), f"proof-{digest(repo, origin.revision, source.files)}"
    if known := cache.get(key):
        return replace(source, repo=repo, revision=known.result)
    from pipeline.hub.client import NotOnHub, matches
    from pipeline.source.fetch import Snapshot, require_answer

    try:
        require_answer(repo)
        snapshot = Snapshot(repo, origin.revision)
        tree = snapshot.tree
        verdicts = {name: name in tree and matches(source.folder / name, tree[name]) for name in source.names}
        faults = [f"{name} differs" for name, same in verdicts.items() if same is False]
        # A checkpoint builds without these, but with another chat template, other tokens or no adapter.
        if source.kind == TRANSFORMERS and not any(name in tree for name in SIDECAR_TOKENIZERS):
            wanted = (*COMPANIONS, ADAPTER_CONFIG, ADAPTER_WEIGHTS)
            faults += [f"{name} is missing" for name in wanted if name in tree and name not in verdicts]
        if faults:
            raise BadInput(
                f"{source.folder} is not a copy of {repo}@{snapshot.commit}: {', '.join(faults)}. "
                "Use that very download, or build the folder itself: `npupack build DIR`."
            )
        if None in verdicts.values():
            raise CouldNotFinish("The Hub gives no hash for some of its files.")
    except (CouldNotFinish, NotOnHub) as error:
        say(
            f"{source.folder} could not be shown to be {origin}, so the manifest will name no "
            f"revision. {error}"
        )
        return source
    if _is_fixed(origin.revision, snapshot.commit):
        cache.put(key, snapshot.commit)
    return replace(source, repo=repo, revision=snapshot.commit)


def _download(repo: str, origin: Origin, say: Say, layout: str) -> Source:
    """A commit that was verified before, and still lies in the Hub's cache, needs no network."""
    cache, pinned = Cache(), sorted(entry["path"] for entry in origin.files)
    key, damaged = f"snapshot-{digest(repo, origin.revision, pinned, SELECTION)}", []
    if known := cache.get(key):
        commit, place, kind, files, card = known.result
        if Path(place).is_dir():
            damaged = [finding.path for finding in compare(LocalTree(Path(place)), files + card)]
            if not damaged:
                return Source(Path(place), kind, files, repo, commit)
    from pipeline.source.fetch import fetch_model

    commit, folder, kind, files = fetch_model(repo, origin.revision, pinned, say, damaged, layout)
    if _is_fixed(origin.revision, commit):
        card = describe_files(folder, [CARD] if (folder / CARD).is_file() else [])
        cache.drop(key)
        cache.put(key, [commit, str(folder), kind, files, card])
    return Source(folder, kind, files, repo, commit)


def _is_fixed(revision: str | None, commit: str) -> bool:
    """Whether the revision is the commit's id or its first digits. A branch or a tag can move."""
    return revision is not None and len(revision) >= 7 and commit.startswith(revision)
