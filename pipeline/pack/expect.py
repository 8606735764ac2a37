"""Catch a pack or a chip that vanished or changed along with its manifest, against a trusted copy."""

from collections.abc import Iterator
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.hashing import FileEntry
from pipeline.pack.discover import Pack, find_packs
from pipeline.pack.findings import Finding
from pipeline.pack.manifest import CPU, MANIFEST, Manifest, differing_files, folders
from pipeline.pack.tree import LocalTree


def compare_expected(packs: list[Pack], folder: Path) -> list[Finding]:
    """What the manifests in `folder` have and `packs` lack or changed. Further packs and chips are fine."""
    expected = find_packs(LocalTree(folder))
    if not expected:
        raise BadInput(f"--expect {folder} has no {MANIFEST}, at its top or one folder down.")
    present = {pack.name: pack for pack in packs}
    findings = []
    for wanted in expected:
        name = wanted.name if wanted.name != "." else folder.resolve().name
        pack = present.get(name) or present.get(".")
        if wanted.problem:
            raise BadInput(f"--expect {folder}: {wanted.problem.path}: {wanted.problem.found}")
        if not pack:
            findings.append(Finding("fault", "vanished", name, f"the pack that {folder} has", "no such pack"))
        elif wanted.manifest and pack.manifest:
            findings += _changes(name, wanted.manifest, pack.manifest)
        elif not pack.problem and (wanted.manifest or not wanted.foreign_hashes() <= pack.foreign_hashes()):
            path = f"{name}/{MANIFEST}"
            findings.append(Finding("fault", "changed", path, f"the manifest that {folder} has", "another"))
    return findings


def _changes(name: str, wanted: Manifest, found: Manifest) -> Iterator[Finding]:
    yield from _changed_files(
        f"{name}: pairs_with ", wanted["pairs_with"]["files"], found["pairs_with"]["files"]
    )
    if wanted["pairs_with"]["revision"]:
        place = f"{name}: pairs_with"
        yield from _changed_fields(
            place, dict(wanted["pairs_with"]), dict(found["pairs_with"]), "repo", "revision"
        )
    for folder, files in folders(wanted).items():
        if folder not in folders(found):
            yield Finding(
                "fault", "vanished", f"{name}/{folder}", f"{len(files)} files", "not in the manifest"
            )
            continue
        yield from _changed_files(f"{name}/", files, folders(found)[folder])
        if folder != CPU:
            before, after = dict(wanted["chips"][folder]), dict(found["chips"][folder])
            yield from _changed_fields(f"{name}/{folder}:", before, after, "soc", "min_runtime", "min_mnn")


def _changed_files(label: str, wanted: list[FileEntry], found: list[FileEntry]) -> Iterator[Finding]:
    before, after = ({entry["path"]: entry["sha256"] for entry in files} for files in (wanted, found))
    for path in differing_files(wanted, found):
        yield Finding(
            "fault", "changed", label + path, before.get(path, "no entry"), after.get(path, "no entry")
        )


def _changed_fields(
    place: str, wanted: dict[str, object], found: dict[str, object], *keys: str
) -> Iterator[Finding]:
    for key in keys:
        if wanted[key] != found[key]:
            yield Finding("fault", "changed", f"{place} {key}", str(wanted[key]), str(found[key]))
