"""Audit the folders of a release and merge them, since chips are often built on separate runners."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.hashing import FileEntry
from pipeline.hub.plan import Signed, published_index, signatures_of
from pipeline.hub.promises import comparable
from pipeline.pack.audit import audit_packs
from pipeline.pack.discover import Pack, find_packs
from pipeline.pack.findings import AuditReport
from pipeline.pack.manifest import MANIFEST, Manifest, differing_files, merge
from pipeline.pack.notices import CARD
from pipeline.pack.tree import LocalTree, Tree, compare


@dataclass
class Gathered:
    """The packs to publish, each with a tree that it came from.

    `files` gives each file's place on disk by its path in the repository.
    """

    packs: dict[str, tuple[Tree, Pack]] = field(default_factory=dict)
    manifests: dict[str, Manifest] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    signatures: dict[str, Signed] = field(default_factory=dict)
    card: bytes | None = None
    warnings: list[str] = field(default_factory=list)


def gather(folders: list[Path]) -> Gathered:
    """The packs of these folders, if every one is whole, checked and bound to a source that can be had."""
    gathered = Gathered()
    found: list[tuple[LocalTree, Pack]] = []
    for folder in dict.fromkeys(folders):
        tree = LocalTree(folder)
        everything = find_packs(tree)
        packs = [pack for pack in everything if not pack.foreign]
        if not packs:
            raise BadInput(
                f"Nothing to publish: {folder} has no {MANIFEST} of npupack's, at its top or one level down. "
                "`npupack manifest` writes one for a pack that was built elsewhere."
            )
        require_whole(tree, packs, "Nothing was published.")
        found += [(tree, pack) for pack in packs]
        gathered.signatures |= signatures_of(tree, published_index(tree, gathered.warnings), packs)
        gathered.warnings += [
            f"{folder / pack.folder} is another tool's pack and is not published."
            for pack in everything
            if pack.foreign
        ]
        if gathered.card is None and (folder / CARD).is_file():
            gathered.card = (folder / CARD).read_bytes()
    # Sorted by content, so that the order of the folders does not change a merged manifest.
    for tree, pack in sorted(found, key=lambda item: repr(item[1].manifest)):
        _add(gathered, tree, pack)
        names = (entry["path"].removeprefix(pack.folder) for entry in pack.entries())
        gathered.files |= {f"{pack.name}/{name}": tree.root / pack.folder / name for name in names}
    for manifest in gathered.manifests.values():
        require_proof(manifest)
    return gathered


def require_whole(tree: Tree, packs: list[Pack], consequence: str, *, unchecked_passes: bool = False) -> None:
    """Stop unless the packs pass a strict audit."""
    report = replace(audit_packs(tree, packs), strict=True)
    if report.status == "failed" or not unchecked_passes:
        report.require_pass(consequence)


def require_attached(tree: Tree, files: Iterable[FileEntry], consequence: str) -> None:
    """Stop if attached files are not as the index lists them."""
    faults = [finding for finding in compare(tree, files) if finding.level == "fault"]
    AuditReport(tree.name, tree.commit, findings=faults).require_pass(consequence)


def _add(gathered: Gathered, tree: LocalTree, pack: Pack) -> None:
    name, manifest = pack.name, pack.manifest
    assert manifest is not None
    if earlier := gathered.manifests.get(name):
        for chip in earlier["chips"].keys() & manifest["chips"].keys():
            if differing := differing_files(
                earlier["chips"][chip]["files"], manifest["chips"][chip]["files"]
            ):
                raise BadInput(
                    f"{name} has two different builds of {chip}: {tree.root / pack.folder} and another "
                    f"folder differ in {', '.join(differing)}. Leave one of the folders out."
                )
        manifest = merge(pairable(gathered, name, manifest), comparable(tree, pack, earlier))
    gathered.packs.setdefault(name, (tree, pack))
    gathered.manifests[name] = manifest


def pairable(gathered: Gathered, name: str, other: Manifest) -> Manifest:
    """A gathered manifest, with what it takes to tell whether `other` pairs with the same model."""
    manifest, first = gathered.manifests[name], comparable(*gathered.packs[name], other)["pairs_with"]
    if "config" not in first:
        return manifest
    return {**manifest, "pairs_with": {**manifest["pairs_with"], "config": first["config"]}}


def require_proof(manifest: Manifest) -> None:
    """A pack that carries its own CPU model needs no download, so its source may be private."""
    name = manifest["pack"]
    if unchecked := [chip for chip, entry in manifest["chips"].items() if not entry["check"]]:
        raise BadInput(
            f"{name}: no numerical check stands behind {', '.join(unchecked)}, so it is not published. "
            "Build it with the check on, or run `npupack check` on all of it."
        )
    if "cpu" not in manifest and not (manifest["pairs_with"]["repo"] and manifest["pairs_with"]["revision"]):
        raise BadInput(
            f"{name} has no proven revision, so nobody could find the download that it fits. "
            "Build it from owner/repo@revision, or from a recipe that has the download's hashes."
        )
