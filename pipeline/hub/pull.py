"""Find the pack that fits a download, fetch one chip of it, verify it, and move it into place."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pipeline.chips import Chip
from pipeline.errors import BadInput, CheckFailed, CouldNotFinish, suggest
from pipeline.files.hashing import FileEntry
from pipeline.files.paths import is_safe_path
from pipeline.hub.client import resolve_revision
from pipeline.hub.plan import published_packs
from pipeline.hub.tree import HubTree
from pipeline.pack.audit import audit_foreign
from pipeline.pack.discover import Pack, chip_folders
from pipeline.pack.findings import Finding
from pipeline.pack.install import install
from pipeline.pack.manifest import CPU
from pipeline.pack.pairing import Download
from pipeline.pack.tree import compare
from pipeline.wording import format_size


@dataclass(frozen=True)
class Pulled:
    """What `folder` now holds. `fetched` is empty if it was up to date."""

    repo: str
    commit: str
    pack: str
    chip: str
    folder: str
    check: str
    min_runtime: str | None
    fetched: list[str]


def pull(
    repo: str,
    revision: str | None,
    chip: Chip,
    source: Path,
    say: Callable[[str], None],
    *,
    name: str | None = None,
    out: Path | None = None,
    replace_foreign: bool = False,
) -> Pulled:
    """Put the chip's files beside the MNN model: the download itself, or the pack's own `cpu/` model."""
    download = Download(source)
    tree = HubTree(repo, resolve_revision(repo, revision))
    pack = _choose(tree, download, chip.name, name)
    entries = _entries(tree, pack, chip.name)
    has_model = bool(pack.manifest and CPU in pack.manifest)
    folder = out or (download.tree.root / pack.name if has_model else download.tree.root)
    # In the model's folder a file loses its first two steps: the pack, and the chip or cpu.
    places = {entry["path"].split("/", 2)[2]: entry for entry in entries}
    if len(places) < len(entries):
        raise BadInput(
            f"{repo}: {pack.name} has the same file name in {CPU}/ and {chip.name}/. Build it again."
        )
    fetched: list[str] = []

    def fetch(targets: dict[str, Path]) -> None:
        wanted = [places[place] for place in targets]
        size = format_size(sum(entry["size"] for entry in wanted))
        say(f"Fetching {len(wanted)} files ({size}) of {pack.name}.")
        found = tree.download({places[place]["path"]: path for place, path in targets.items()})
        wrong = [entry for entry in wanted if found[entry["path"]] != entry["sha256"]]
        _require(tree, [Finding("fault", "sha256", e["path"], e["sha256"], found[e["path"]]) for e in wrong])
        fetched.extend(sorted(targets))

    paired = pack.manifest["pairs_with"]["files"] if pack.manifest else []
    protected = {download.tree.root / entry["path"] for entry in paired} | {source}
    hashes = {place: entry["sha256"] for place, entry in places.items()}
    install(folder, hashes, fetch, protected=protected, replace_foreign=replace_foreign)
    runtime = pack.manifest["chips"][chip.name]["min_runtime"] if pack.manifest else None
    check = "full" if pack.manifest else "weaker"
    return Pulled(repo, tree.commit, pack.name, chip.name, str(folder), check, runtime, fetched)


def _choose(tree: HubTree, download: Download, chip: str, name: str | None) -> Pack:
    packs = published_packs(tree)
    if not packs:
        raise BadInput(f"{tree.repo} holds no pack. Check the repository's name.")
    if name and name not in packs:
        raise BadInput(f"{tree.repo} has no pack {name!r}. {suggest(name, packs)}")
    candidates = [packs[name]] if name else list(packs.values())
    differences = download.differences(candidates)
    fitting = [packs[each] for each, findings in differences.items() if not findings]
    if not fitting:
        nearest = next(iter(differences), None)
        findings = differences.get(nearest or "", []) + [pack.problem for pack in candidates if pack.problem]
        pairing = manifest["pairs_with"] if nearest and (manifest := packs[nearest].manifest) else None
        advice = f" The nearest is {nearest}." if nearest else ""
        advice += (
            f" It fits {pairing['repo']}@{pairing['revision']}." if pairing and pairing["revision"] else ""
        )
        listed = "\n".join(finding.as_text() for finding in findings)
        raise CheckFailed(f"No pack of {tree.repo} fits this download.{advice}\n{listed}")
    chips = {
        p.name: list(p.manifest["chips"]) if p.manifest else chip_folders(tree, p.folder) for p in fitting
    }
    usable = [pack for pack in fitting if chip in chips[pack.name]]
    usable = [pack for pack in usable if pack.manifest] or usable
    if not usable:
        offered = "; ".join(f"{each} has {', '.join(sorted(names))}" for each, names in chips.items())
        raise BadInput(f"No pack that fits this download has {chip} ({offered}). `npupack build` makes one.")
    if len(usable) > 1:
        raise BadInput(
            f"Several packs fit: {', '.join(pack.name for pack in usable)}. Choose one with --pack."
        )
    return usable[0]


def _entries(tree: HubTree, pack: Pack, chip: str) -> list[FileEntry]:
    """The files to fetch. What the listing already shows to be wrong is refused before any is fetched."""
    tops = (f"{pack.folder}{chip}/", f"{pack.folder}{CPU}/")
    if pack.manifest:
        entries = [entry for entry in pack.entries() if entry["path"].startswith(tops)]
        suspect = [
            entry
            for entry in entries
            if not (remote := tree.listing.get(entry["path"]))
            or remote.size != entry["size"]
            or remote.sha256 not in (None, entry["sha256"])
        ]
        _require(tree, compare(tree, suspect))
        return entries
    paths = [path for path in tree.files(tops[0]) if is_safe_path(path)]
    tree.deep = any(tree.listing[path].large and not tree.listing[path].sha256 for path in paths)
    _require(tree, list(audit_foreign(tree, pack, [chip], paths)))
    hashes = tree.hashes(paths)
    return [{"path": path, "sha256": str(hashes[path]), "size": tree.listing[path].size} for path in paths]


def _require(tree: HubTree, findings: list[Finding]) -> None:
    if findings:
        failure = CheckFailed if any(each.level == "fault" for each in findings) else CouldNotFinish
        listed = "\n".join(finding.as_text() for finding in findings)
        raise failure(f"{tree.repo}@{tree.commit} could not be verified, so nothing was changed.\n{listed}")
