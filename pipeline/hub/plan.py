"""One commit as a value, and the promises that every commit keeps to the phones in the field."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.hub.client import matches
from pipeline.hub.tree import HubTree
from pipeline.pack.discover import Pack, find_packs
from pipeline.pack.manifest import Manifest, differing_files, version_key
from pipeline.pack.notices import NOTICES


@dataclass(frozen=True)
class Options:
    """What `publish` and `rollback` may do, and where."""

    repo: str
    branch: str = "main"
    dry_run: bool = False
    deep: bool = False
    raise_runtime: bool = False
    replace_foreign: bool = False


@dataclass(frozen=True)
class Upload:
    """A file to send, and the hash that it had when it was audited."""

    content: Path | bytes
    size: int
    sha256: str


@dataclass
class Plan:
    """The changes to `parent`. `copies` come from the commit `copy_from`; `packs` are audited afterwards."""

    parent: HubTree
    title: str
    packs: list[str] = field(default_factory=list)
    uploads: dict[str, Upload] = field(default_factory=dict)
    copies: list[str] = field(default_factory=list)
    copy_from: str | None = None
    deletions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        """Whether the repository is already as wanted."""
        return not (self.uploads or self.copies or self.deletions)

    def write(self, files: Mapping[str, bytes]) -> None:
        """Add those of these generated files that differ from the Hub's."""
        for path, data in files.items():
            if path not in self.parent.listing or not matches(data, self.parent.listing[path]):
                self.uploads[path] = Upload(data, len(data), hashlib.sha256(data).hexdigest())


def published_packs(tree: HubTree) -> dict[str, Pack]:
    """The packs of a commit, by folder name. A manifest that did not arrive is never taken as absent."""
    packs = find_packs(tree)
    for pack in packs:
        if pack.problem and pack.problem.level == "unchecked":
            raise CouldNotFinish(pack.problem.found)
    return {pack.name: pack for pack in packs if pack.folder}


def published_notices(tree: HubTree) -> dict[str, bytes]:
    """The notices of a commit."""
    return {name: tree.read(name) for name in NOTICES if name in tree.listing}


def protect_phones(old: Manifest, new: Manifest, options: Options) -> None:
    """Refuse a change after which a phone that loads the pack today could not."""
    pack = f"{old['pack']} in {options.repo}"
    if changed := differing_files(old["pairs_with"]["files"], new["pairs_with"]["files"]):
        raise BadInput(
            f"{pack} pairs with another download (differences: {', '.join(changed)}), and phones rely on "
            "that. A published pack's paired hashes never change: give the new download a new pack name."
        )
    rises = []
    for chip, entry in new["chips"].items():
        if before := old["chips"].get(chip):
            rises.append((f"min_runtime of {chip}", before["min_runtime"], entry["min_runtime"]))
            rises.append((f"min_mnn of {chip}", before["min_mnn"], entry["min_mnn"]))
        else:
            promised = [old["target_runtime"], *(each["min_runtime"] for each in old["chips"].values())]
            rises.append((f"min_runtime, with {chip},", max(promised, key=version_key), entry["min_runtime"]))
    risen = [
        f"{what} from {low} to {high}" for what, low, high in rises if version_key(high) > version_key(low)
    ]
    if risen and not options.raise_runtime:
        raise BadInput(
            f"{pack}: this would raise {' and '.join(risen)}, so apps with the older runtime could no longer "
            "load it. Use a build for the older runtime, or pass --raise-runtime."
        )
