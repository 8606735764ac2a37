"""Catch a pack or a chip that vanished or changed along with its manifest, against a trusted copy."""

from collections.abc import Iterator
from pathlib import Path

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.pack.diff import Change, chip_changes, pack_changes
from pipeline.pack.discover import Pack, find_packs
from pipeline.pack.findings import Finding
from pipeline.pack.manifest import CPU, MANIFEST, Manifest, folders, runtime_of_chips
from pipeline.pack.tree import Tree


def compare_expected(packs: list[Pack], trusted: Tree, only: str | None = None) -> list[Finding]:
    """What the manifests of `trusted` have and `packs` lack or changed. Further packs and chips are fine.

    If `trusted` has the pack `only`, its other packs are not looked for.
    """
    expected, place = find_packs(trusted), trusted.name
    if not expected:
        raise BadInput(f"--expect {place} has no {MANIFEST}, at its top or one folder down.")
    expected = [pack for pack in expected if pack.name == only] or expected
    present = {pack.name: pack for pack in packs}
    findings = []
    for wanted in expected:
        name = Path(place).resolve().name if wanted.name == "." else wanted.name
        pack = present.get(name) or present.get(".")
        if wanted.problem:
            failure = CouldNotFinish if wanted.problem.level == "unchecked" else BadInput
            raise failure(f"--expect {place}: {wanted.problem.path}: {wanted.problem.found}")
        if not pack:
            findings.append(Finding("fault", "vanished", name, f"the pack that {place} has", "no such pack"))
        elif wanted.manifest and pack.manifest:
            findings += _changes(name, wanted.manifest, pack.manifest)
        elif not pack.problem and (wanted.manifest or not wanted.foreign_hashes() <= pack.foreign_hashes()):
            path = f"{name}/{MANIFEST}"
            findings.append(Finding("fault", "changed", path, f"the manifest that {place} has", "another"))
    return findings


def _changes(name: str, wanted: Manifest, found: Manifest) -> Iterator[Finding]:
    gone = folders(wanted).keys() - folders(found).keys()
    for folder in sorted(gone):
        count = f"{len(folders(wanted)[folder])} files"
        yield Finding("fault", "vanished", f"{name}/{folder}", count, "not in the manifest")
    for change in pack_changes(wanted, found):
        # A revision may be proven later, and a further chip may raise the pack's target.
        proven = change.field in ("pairs_with.repo", "pairs_with.revision") and change.old is None
        raised = change.field == "target_runtime" and change.new == runtime_of_chips(
            change.old, found["chips"]
        )
        if not (proven or raised or (CPU in gone and change.field.startswith(CPU))):
            yield _finding(name, name, change)
    for chip in sorted(wanted["chips"].keys() - gone):
        for change in chip_changes(wanted["chips"][chip], found["chips"][chip]):
            yield _finding(name, f"{name}/{chip}", change)


def _finding(pack: str, place: str, change: Change) -> Finding:
    field = change.field.replace("pairs_with.files.", "pairs_with ").replace("pairs_with.", "pairs_with ")
    path = f"{pack}/{field.partition('files.')[2]}" if change.kind == "files" else f"{place}: {field}"
    old, new = ("no entry" if value is None else str(value) for value in (change.old, change.new))
    return Finding("fault", "changed", path, old, new)
