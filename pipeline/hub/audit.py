"""Audit a Hub repository at one commit, and the downloads that its packs pair with."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from pipeline.errors import CouldNotFinish, NpupackError
from pipeline.files.hashing import FileEntry
from pipeline.hub.client import NotOnHub, resolve_revision
from pipeline.hub.tree import HubTree
from pipeline.pack.audit import audit_tree
from pipeline.pack.discover import find_packs
from pipeline.pack.findings import Finding, Report
from pipeline.pack.manifest import MANIFEST, Manifest
from pipeline.pack.tree import compare


def audit_repo(
    repo: str,
    revision: str | None = None,
    *,
    deep: bool = False,
    source: Path | None = None,
    expect: Path | None = None,
) -> Report:
    """Without `deep`, only the listing and the small files are fetched."""
    try:
        tree = HubTree(repo, resolve_revision(repo, revision), deep=deep)
    except CouldNotFinish as error:
        return unreachable(repo, error)
    packs = find_packs(tree)
    report = audit_tree(tree, packs, repo, source=source, expect=expect)
    report.commit = tree.commit
    upstream = Upstream(deep)
    for pack in packs:
        if pack.manifest:
            report.findings += upstream.check(pack.manifest)
    report.findings = list(dict.fromkeys(report.findings))
    return report


def unreachable(repo: str, error: NpupackError) -> Report:
    """The report of an audit that could not begin."""
    return Report(repo, findings=[Finding("unchecked", "hub", repo, "the list of its files", str(error))])


class Upstream:
    """The paired repositories. Each is asked once, however many packs share it."""

    def __init__(self, deep: bool) -> None:
        self.deep = deep
        self._resolve = cache(resolve_revision)
        self._tree = cache(HubTree)

    def check(self, manifest: Manifest) -> Iterator[Finding]:
        """Does the paired revision still have the recorded files, and does main?"""
        pairing = manifest["pairs_with"]
        repo, revision, files = pairing["repo"], pairing["revision"], pairing["files"]
        if not repo or not revision:
            path = f"{manifest['pack']}/{MANIFEST}"
            yield Finding("warning", "upstream", path, "a paired revision", "none: only hashes bind the pack")
            return
        place, wanted = f"{repo}@{revision}", f"the download that {manifest['pack']} pairs with"
        try:
            paired = self._tree(repo, self._resolve(repo, revision))
            yield from self._compare(paired, files, f"{place}/")
        except NpupackError as error:
            yield Finding(
                "fault" if isinstance(error, NotOnHub) else "unchecked", "upstream", place, wanted, str(error)
            )
            return
        try:
            main = self._tree(repo, self._resolve(repo, None))
            moved = [
                entry
                for entry in files
                if main.listing.get(entry["path"]) != paired.listing.get(entry["path"])
            ]
            for finding in self._compare(main, moved, f"{repo}@main/"):
                if finding.level == "fault":
                    found = f"{finding.found}; new downloads no longer fit {manifest['pack']}"
                    finding = replace(finding, level="warning", kind="upstream-moved", found=found)
                yield finding
        except NpupackError as error:
            yield Finding("unchecked", "upstream", f"{repo}@main", wanted, str(error))

    def _compare(self, tree: HubTree, files: list[FileEntry], label: str) -> list[Finding]:
        """Upstream's weights are streamed only where the Hub has no sha256 for them."""
        findings = compare(tree, files, label)
        unknown = {finding.path for finding in findings if finding.level == "unchecked"}
        if not (self.deep and unknown):
            return findings
        again = [entry for entry in files if label + entry["path"] in unknown]
        streamed = compare(self._tree(tree.repo, tree.commit, deep=True), again, label)
        return [finding for finding in findings if finding.path not in unknown] + streamed
