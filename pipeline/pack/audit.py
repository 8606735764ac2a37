"""Do the files of a tree match its manifests?"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.pack.discover import Pack, chip_folders, find_packs
from pipeline.pack.expect import compare_expected
from pipeline.pack.findings import Finding, PackSummary, Report
from pipeline.pack.manifest import MANIFEST
from pipeline.pack.notices import NOTICES
from pipeline.pack.pairing import Download
from pipeline.pack.runtime_config import CONFIG_QNN, DRIVER, LLM_CONFIG
from pipeline.pack.tree import POINTER_FOUND, LocalTree, Tree, Unknown, compare

CHIP_FILES = (CONFIG_QNN, DRIVER, LLM_CONFIG, "qnn/graph0.bin")
GRAPH_PATH = re.compile(r"\bv[0-9]{2,3}/qnn/graph[0-9]{1,3}\.bin\b")


def audit_folder(folder: Path, *, source: Path | None = None, expect: Path | None = None) -> Report:
    """Audit one pack, or every pack of a repository folder."""
    tree = LocalTree(folder)
    return audit_tree(tree, find_packs(tree), str(folder), source=source, expect=expect)


def audit_tree(
    tree: Tree, packs: list[Pack], target: str, *, source: Path | None = None, expect: Path | None = None
) -> Report:
    """Every finding about `packs`. `source` is a download to pair with, `expect` holds manifests to find."""
    download = Download(source) if source else None
    missed = compare_expected(packs, expect) if expect else []
    if not packs and not missed:
        raise BadInput(f"Nothing to audit: {target} has no {MANIFEST}, at its top or one folder down.")
    # One comparison for all packs keeps every core busy to the end.
    report = Report(target, findings=compare(tree, (entry for pack in packs for entry in pack.entries())))
    for pack in packs:
        if pack.manifest:
            report.packs.append(PackSummary(pack.name, "full", sorted(pack.manifest["chips"])))
            report.findings += _beyond_entries(tree, pack, pack.manifest["pack"], pack.manifest["chips"])
        elif pack.problem:
            report.packs.append(PackSummary(pack.name, "none", []))
            report.findings.append(pack.problem)
        else:
            named = (path.partition("/")[0] for path in GRAPH_PATH.findall(pack.foreign or ""))
            chips = sorted({*chip_folders(tree, pack.folder), *named})
            report.packs.append(PackSummary(pack.name, "weaker", chips))
            report.findings += audit_foreign(tree, pack, chips, _files(tree, pack))
    report.findings.sort(key=lambda finding: finding.path)
    if download:
        differences = download.differences(packs)
        for summary in report.packs:
            found = differences.get(summary.name)
            known = found is not None and not any(finding.level == "unchecked" for finding in found)
            summary.fits_source = not found if known else None
        report.findings += next(iter(differences.values()), [])
    report.findings += missed
    return report


def _files(tree: Tree, pack: Pack) -> list[str]:
    return [path for path in tree.files(pack.folder) if path != pack.folder + MANIFEST]


def _beyond_entries(tree: Tree, pack: Pack, name: str, chips: Collection[str]) -> Iterator[Finding]:
    listed = {entry["path"] for entry in pack.entries()}
    if name != pack.name:
        yield Finding("fault", "name", pack.folder + MANIFEST, f"the pack {pack.name}", f"the pack {name}")
    for path in _files(tree, pack):
        if path not in listed:
            yield Finding("fault", "unlisted", path, "no file", "a file that the manifest does not list")
    for path in sorted(_layout(pack.folder, chips, listed) - listed):
        yield Finding("warning", "layout", path, "a file that every chip needs", "not in the manifest")


def _layout(folder: str, chips: Collection[str], paths: Collection[str]) -> set[str]:
    """The files that these chips need, given that their graphs are numbered without a gap."""
    needed = set()
    for top in (f"{folder}{chip}/" for chip in chips):
        graphs = (re.fullmatch(re.escape(top) + r"qnn/graph([0-9]{1,3})\.bin", path) for path in paths)
        last = max((int(graph[1]) for graph in graphs if graph), default=0)
        needed |= {top + name for name in (*CHIP_FILES, *(f"qnn/graph{n}.bin" for n in range(last + 1)))}
    return needed


def audit_foreign(tree: Tree, pack: Pack, chips: list[str], paths: list[str]) -> Iterator[Finding]:
    """The weaker check, for a manifest of unknown shape: a whole layout, and only hashes that it holds."""
    if not chips:
        yield Finding("fault", "missing", pack.name, "a chip folder such as v75", "none")
    regular = [path for path in paths if tree.size(path) is not None]
    # Only the manifest can tell that the last graph is gone.
    named = GRAPH_PATH.findall(pack.foreign or "")
    for path in sorted(
        _layout(pack.folder, chips, regular + [pack.folder + n for n in named]) - set(regular)
    ):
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
