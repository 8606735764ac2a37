"""One release as a value: the files that change in a repository, and the packs that it then holds."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from pipeline.errors import BadInput, CouldNotFinish, suggest
from pipeline.files.hashing import FileEntry
from pipeline.hub.served import NewFile, Stored
from pipeline.pack.diff import Diff
from pipeline.pack.discover import Pack, find_packs, parse_pack
from pipeline.pack.index import Index, NewerIndex, read_index
from pipeline.pack.manifest import MANIFEST
from pipeline.pack.signature import SIG, SigningKey
from pipeline.pack.tree import INDEX, Tree

Say = Callable[[str], None]


@dataclass(frozen=True)
class ReleaseOptions:
    """What a command that changes a repository may do, and where. docs/releasing.md explains each."""

    repo: str
    branch: str = "main"
    dry_run: bool = False
    deep: bool = False
    raise_runtime: bool = False
    change_settings: bool = False
    replace_foreign: bool = False
    message: str | None = None
    key: SigningKey | None = None
    resign: bool = False
    unsign: bool = False
    attach: Mapping[str, NewFile] = field(default_factory=dict)
    detach: Collection[str] = ()


@dataclass(frozen=True)
class Signed:
    """A document that comes with a signature from elsewhere, by the key with the fingerprint `key`."""

    document: bytes
    signature: bytes
    key: str | None


class ReleasePlan:
    """The changes to `parent`, which holds the packs `before` and will hold those of `after`.

    `copies` come from `origin`, and the packs named in `audited` are audited afterwards. The manifests of
    the `vouched` packs take nothing from `parent`. `offered` has signatures by their documents' paths.
    """

    def __init__(self, parent: Stored, title: str, origin: Stored | None = None) -> None:
        self.parent, self.title, self.origin = parent, title, origin
        self.before = published_packs(parent)
        self.after = dict(self.before)
        self.uploads: dict[str, NewFile] = {}
        self.copies: set[str] = set()
        self.deletions: set[str] = set()
        self.warnings: list[str] = []
        self.audited: list[str] = []
        self.vouched: set[str] = set()
        self.offered: dict[str, Signed] = {}
        self.index = published_index(parent, self.warnings)
        self.attached = attached_files(self.index)
        self.keeps_index = True
        self.diff = Diff(parent.name, parent.name)

    @property
    def is_empty(self) -> bool:
        """Whether the repository is already as wanted."""
        return not (self.uploads or self.copies or self.deletions)

    def send(self, files: Mapping[str, NewFile], listed: Collection[FileEntry] = ()) -> None:
        """Upload those that the repository lacks. Where it gives no hash, what it has `listed` decides."""
        known = {(entry["path"], entry["sha256"]) for entry in listed}
        for path, is_there in self.parent.holds(files).items():
            self.deletions.discard(path)
            self.copies.discard(path)
            if not (is_there or (is_there is None and (path, files[path].sha256) in known)):
                self.uploads[path] = files[path]

    def write(self, files: Mapping[str, bytes]) -> None:
        self.send({path: NewFile.of(data) for path, data in files.items()})

    def copy(self, paths: Collection[str]) -> None:
        """Take those of the origin's files that differ from the repository's."""
        assert self.origin is not None
        ours, theirs = self.parent.fingerprints(paths), self.origin.fingerprints(paths)
        self.copies |= {path for path in theirs if ours.get(path) != theirs[path]}

    def set_manifest(self, name: str, data: bytes) -> None:
        self.write({f"{name}/{MANIFEST}": data})
        self.after[name] = parse_pack(data, f"{name}/")
        self.audited.append(name)

    def remove_pack(self, name: str) -> None:
        self.deletions |= set(self.parent.files(f"{name}/"))
        self.after.pop(name, None)


def published_packs(tree: Tree) -> dict[str, Pack]:
    """The packs of a repository, by folder name. A manifest that did not arrive is never taken as absent."""
    return {pack.name: pack for pack in require_arrived(find_packs(tree)) if pack.folder}


def require_arrived(packs: list[Pack]) -> list[Pack]:
    for pack in packs:
        if pack.problem and pack.problem.level == "unchecked":
            raise CouldNotFinish(pack.problem.found)
    return packs


def require_names(names: Collection[str], packs: Collection[str], place: str, advice: str = "") -> None:
    for name in (name for name in names if name not in packs):
        raise BadInput(
            f"{place} has no pack {name!r}. {suggest(name, packs) if packs else ''} {advice}".strip()
        )


def published_index(tree: Tree, warnings: list[str]) -> Index | None:
    """A damaged index counts as none, since a release writes it anew."""
    try:
        return read_index(tree)
    except NewerIndex:
        raise
    except BadInput:
        warnings.append(f"{INDEX} of {tree.name} is damaged, so its list of attached files is lost.")
        return None


def attached_files(index: Index | None) -> dict[str, FileEntry]:
    return {entry["path"]: entry for entry in index["files"]} if index else {}


def signatures_of(tree: Tree, index: Index | None, packs: Collection[Pack]) -> dict[str, Signed]:
    """The signatures that a tree has for its index and these packs, by the signed files' paths."""
    documents = {f"{pack.name}/{MANIFEST}": pack.folder + MANIFEST for pack in packs if pack.manifest}
    documents |= {INDEX: INDEX} if index else {}
    tree.prefetch([path + SIG for path in documents.values()])
    return {
        name: Signed(tree.read(path), tree.read(path + SIG), index["key"] if index else None)
        for name, path in documents.items()
        if tree.size(path + SIG) is not None
    }
