"""Audit the folders of a release and merge them, since chips are often built on separate runners."""

from dataclasses import dataclass, field
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.pack.audit import audit_tree
from pipeline.pack.discover import Pack, find_packs
from pipeline.pack.manifest import MANIFEST, Manifest, differing_files, merge
from pipeline.pack.notices import CARD
from pipeline.pack.tree import LocalTree


@dataclass
class Gathered:
    """The packs to publish. `files` gives each file's place on disk by its path in the repository."""

    manifests: dict[str, Manifest] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    card: bytes | None = None
    warnings: list[str] = field(default_factory=list)


def gather(folders: list[Path]) -> Gathered:
    """The packs of these folders, if every one is whole, checked and bound to a revision."""
    gathered = Gathered()
    found: list[tuple[Path, Pack]] = []
    for folder in dict.fromkeys(folders):
        tree = LocalTree(folder)
        everything = find_packs(tree)
        packs = [pack for pack in everything if not pack.foreign]
        if not packs:
            raise BadInput(
                f"Nothing to publish: {folder} has no {MANIFEST} of npupack's, at its top or one level down. "
                "`npupack manifest` writes one for a pack that was built elsewhere."
            )
        audit_tree(tree, packs, str(folder)).require_pass("Nothing was published.")
        found += [(folder / pack.folder, pack) for pack in packs]
        gathered.warnings += [
            f"{folder / pack.folder} is another tool's pack and is not published."
            for pack in everything
            if pack.foreign
        ]
        if gathered.card is None and (folder / CARD).is_file():
            gathered.card = (folder / CARD).read_bytes()
    # Sorted by content, so that the order of the folders does not change a merged manifest.
    for path, pack in sorted(found, key=lambda item: repr(item[1].manifest)):
        if pack.manifest:
            _add(gathered, path, pack.manifest)
            names = (entry["path"].removeprefix(pack.folder) for entry in pack.entries())
            gathered.files |= {f"{pack.name}/{name}": path / name for name in names}
    for manifest in gathered.manifests.values():
        _require_proof(manifest)
    return gathered


def _add(gathered: Gathered, path: Path, manifest: Manifest) -> None:
    name = manifest["pack"]
    if earlier := gathered.manifests.get(name):
        for chip in earlier["chips"].keys() & manifest["chips"].keys():
            if differing := differing_files(
                earlier["chips"][chip]["files"], manifest["chips"][chip]["files"]
            ):
                raise BadInput(
                    f"{name} has two different builds of {chip}: {path} and another folder differ in "
                    f"{', '.join(differing)}. Leave one of the folders out."
                )
        manifest = merge(earlier, manifest)
    gathered.manifests[name] = manifest


def _require_proof(manifest: Manifest) -> None:
    name = manifest["pack"]
    if unchecked := [chip for chip, entry in manifest["chips"].items() if not entry["check"]]:
        raise BadInput(
            f"{name}: no numerical check stands behind {', '.join(unchecked)}, so it is not published. "
            "Build it with `npupack build`, with the check on."
        )
    if not (manifest["pairs_with"]["repo"] and manifest["pairs_with"]["revision"]):
        raise BadInput(
            f"{name} has no proven revision, so nobody could find the download that it fits. "
            "Build it from owner/repo@revision, or from a recipe that has the download's hashes."
        )
