"""Do the files of a tree match its manifests, its index and its signatures?"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.pack.completeness import needed_files, omissions
from pipeline.pack.discover import Pack, chip_folders, find_packs, has_index
from pipeline.pack.expect import compare_expected
from pipeline.pack.findings import MIRROR, AuditReport, Finding, PackSummary
from pipeline.pack.index import audit_index
from pipeline.pack.manifest import DEFAULT_VARIANT, MANIFEST, variant_of
from pipeline.pack.notices import NOTICES
from pipeline.pack.pairing import SourceOnDisk
from pipeline.pack.runtime_config import DRIVER
from pipeline.pack.signature import SIG, PublicKey
from pipeline.pack.tree import POINTER_FOUND, LocalTree, Tree, Unknown, compare

GRAPH_PATH = re.compile(r"\bv[0-9]{2,3}/qnn/graph[0-9]{1,3}\.bin\b")


def audit_folder(folder: Path) -> AuditReport:
    """Audit one pack, or every pack of a folder."""
    tree = LocalTree(folder)
    return audit_tree(tree, find_packs(tree))


def audit_tree(
    tree: Tree,
    packs: list[Pack],
    *,
    whole: bool = True,
    source: Path | None = None,
    expect: Tree | None = None,
    key: PublicKey | None = None,
    variant: Mapping[str, str] | None = None,
) -> AuditReport:
    """Every finding about `packs`, which with `whole` are all that the tree should have.

    `source` is a source to pair with, `expect` holds manifests to find, and `key` must have signed them.
    `variant` leaves out the packs that have no chip of that layout or scheme.
    """
    on_disk = SourceOnDisk(source) if source else None
    missed = compare_expected(packs, expect) if expect else []
    in_repository = all(pack.folder for pack in packs) and bool(packs or has_index(tree))
    of_index = audit_index(tree, packs, key, whole=whole) if in_repository else []
    if not packs and not missed and not of_index and whole:
        raise BadInput(f"Nothing to audit: {tree.name} has no {MANIFEST}, at its top or one folder down.")
    if variant and not (packs := [pack for pack in packs if _has_variant(pack, variant)]):
        asked = " and ".join(f"the {name} {value}" for name, value in variant.items())
        raise BadInput(f"Nothing to audit: no pack of {tree.name} has {asked}.")
    report = audit_packs(tree, packs, key)
    report.findings = sorted(report.findings + of_index, key=lambda finding: finding.path)
    faults = {finding.kind for finding in report.findings + missed if finding.level == "fault"}
    if "stale" in faults or (faults - {"signature", "layout"} and tree.is_mirror):
        report.notes.append(MIRROR)
    if on_disk:
        add_pairing(report, on_disk, tree, packs)
    report.findings += missed
    return report


def audit_packs(tree: Tree, packs: list[Pack], key: PublicKey | None = None) -> AuditReport:
    """The packs' own files, whatever lies around them."""
    # One comparison for all packs keeps every core busy to the end.
    findings = compare(tree, (entry for pack in packs for entry in pack.entries()))
    report = AuditReport(tree.name, tree.commit, findings=findings, key=key.fingerprint if key else None)
    if key:
        tree.prefetch([pack.folder + MANIFEST + SIG for pack in packs])
    for pack in packs:
        if pack.manifest:
            report.packs.append(PackSummary(pack.name, "full", sorted(pack.manifest["chips"])))
            report.findings += _beyond_entries(tree, pack)
        elif pack.problem:
            report.packs.append(PackSummary(pack.name, "none", []))
            report.findings.append(pack.problem)
        else:
            named = (path.partition("/")[0] for path in GRAPH_PATH.findall(pack.foreign or ""))
            chips = sorted({*chip_folders(tree, pack.folder), *named})
            report.packs.append(PackSummary(pack.name, "weaker", chips))
            report.findings += audit_foreign(tree, pack, chips, _files(tree, pack))
        if key and not pack.problem:
            report.findings += key.findings(tree, pack.folder + MANIFEST, pack.data)
    return report


def add_pairing(report: AuditReport, source: SourceOnDisk, tree: Tree, packs: list[Pack]) -> None:
    """Say which packs fit the source. If none does, the differences from the nearest are findings."""
    differences = source.differences(tree, packs)
    for summary in report.packs:
        found = differences.get(summary.name)
        known = found is not None and not any(finding.level == "unchecked" for finding in found)
        summary.fits_source = not found if known else None
    report.findings += next(iter(differences.values()), [])
    report.notes += source.notes.values()


def _has_variant(pack: Pack, variant: Mapping[str, str]) -> bool:
    """A pack that cannot be read may be of any variant."""
    chips = map(variant_of, pack.manifest["chips"].values()) if pack.manifest else [DEFAULT_VARIANT]
    return bool(pack.problem) or any(variant.items() <= each.items() for each in chips)


def _files(tree: Tree, pack: Pack) -> list[str]:
    own = (pack.folder + MANIFEST, pack.folder + MANIFEST + SIG)
    return [path for path in tree.files(pack.folder) if path not in own]


def _beyond_entries(tree: Tree, pack: Pack) -> Iterator[Finding]:
    assert pack.manifest is not None
    listed, name = {entry["path"] for entry in pack.entries()}, pack.manifest["pack"]
    if name != pack.name:
        yield Finding("fault", "name", pack.folder + MANIFEST, f"the pack {pack.name}", f"the pack {name}")
    for path in _files(tree, pack):
        if path not in listed:
            yield Finding("fault", "unlisted", path, "no file", "a file that the manifest does not list")
    for chip in pack.manifest["chips"]:
        driver = tree.root / pack.folder / chip / DRIVER if isinstance(tree, LocalTree) else None
        yield from omissions(pack, chip, driver if driver and os.access(driver, os.R_OK) else None)


def audit_foreign(tree: Tree, pack: Pack, chips: list[str], paths: list[str]) -> Iterator[Finding]:
    """The weaker check, for a manifest of unknown shape: a whole layout, and only hashes that it holds."""
    if not chips:
        yield Finding("fault", "missing", pack.name, "a chip folder such as v75", "none")
    regular = [path for path in paths if tree.size(path) is not None]
    # Only the manifest can tell that the last graph is gone.
    named = [pack.folder + path for path in GRAPH_PATH.findall(pack.foreign or "")]
    for top in (f"{pack.folder}{chip}/" for chip in chips):
        needed = needed_files([path.removeprefix(top) for path in regular + named])
        for path in sorted({top + name for name in needed} - set(regular)):
            yield Finding("fault", "missing", path, "a file that every chip needs", "no such file")
    known, wanted = pack.foreign_hashes(), f"a sha256 that {MANIFEST} holds"
    for path, found in tree.hashes(regular).items():
        if isinstance(found, Unknown):
            yield Finding("unchecked", "sha256", path, wanted, found.reason)
        elif found in known or path.removeprefix(pack.folder) in NOTICES:
            continue
        elif tree.is_pointer(path):
            yield Finding("fault", "lfs-pointer", path, wanted, POINTER_FOUND)
        else:
            yield Finding("fault", "sha256", path, wanted, found)
