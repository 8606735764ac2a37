"""Does the Hub still have the downloads that packs pair with?"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from pipeline.errors import NpupackError
from pipeline.files.documents import parse_json
from pipeline.files.hashing import FileEntry
from pipeline.hub.client import NotOnHub, resolve_revision
from pipeline.hub.tree import HubTree
from pipeline.mnn.configs import CONFIG
from pipeline.pack.findings import Finding
from pipeline.pack.manifest import MANIFEST, Manifest, Pairing
from pipeline.pack.pairing import binding_config, config_fits
from pipeline.pack.tree import compare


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
            if "cpu" not in manifest:
                yield Finding(
                    "warning", "upstream", path, "a paired revision", "none: only hashes bind the pack"
                )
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
            if [entry["path"] for entry in moved] == [CONFIG] and "cpu" not in manifest and main.size(CONFIG):
                bound: Pairing = {
                    **pairing,
                    "config": binding_config(parse_json(paired.read(CONFIG), CONFIG)),
                }
                moved = [] if config_fits(bound, main.read(CONFIG)) else moved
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
        streamed = compare(self._tree(tree.name, tree.commit, deep=True), again, label)
        return [finding for finding in findings if finding.path not in unknown] + streamed
