"""Find the pack that fits a source, fetch one chip of it, verify it, and move it into place."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pipeline.errors import BadInput, CheckFailed, CouldNotFinish, suggest
from pipeline.files.hashing import FileEntry, total_size
from pipeline.files.paths import is_safe_path
from pipeline.hub.download import download
from pipeline.hub.plan import Say, published_index, require_arrived
from pipeline.hub.served import Served
from pipeline.pack.audit import audit_foreign
from pipeline.pack.completeness import omissions
from pipeline.pack.discover import Pack, chip_folders, find_packs, pack_names, read_pack
from pipeline.pack.findings import MIRROR, WEAKER, Finding
from pipeline.pack.index import Index, audit_index
from pipeline.pack.install import install
from pipeline.pack.manifest import CPU, DEFAULT_VARIANT, MANIFEST, variant_of
from pipeline.pack.pairing import SourceOnDisk
from pipeline.pack.receipt import Receipt, placed_entries
from pipeline.pack.runtime_config import DRIVER
from pipeline.pack.signature import SIG, PublicKey
from pipeline.pack.tree import compare, label
from pipeline.wording import format_size, printable


@dataclass(frozen=True)
class Wish:
    """Which pack to take. `variant` has the `layout` and the `scheme`, where they were named."""

    chip: str
    source: Path | None = None
    pack: str | None = None
    variant: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Pulled:
    """What `folder` now holds. `fetched` is empty if it was up to date. `key` verified its signature."""

    repo: str
    commit: str | None
    pack: str
    chip: str
    folder: str
    check: str
    min_runtime: str | None
    layout: str | None
    scheme: str | None
    key: str | None
    fetched: list[str]
    notes: list[str]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def as_text(self) -> str:
        state = "is now" if self.fetched else "is already"
        proof = f"verified and signed by the key {self.key[:16]}" if self.key else "verified"
        needs = f"It needs QAIRT {self.min_runtime} or newer." if self.min_runtime else f"It has {WEAKER}."
        line = f"{self.pack} for {self.chip} {state} in {self.folder}, {proof}. {needs}"
        return "\n".join(map(printable, [line, *self.notes]))


def pull(
    tree: Served, wish: Wish, say: Say, *, key: PublicKey | None, out: Path | None, replace_foreign: bool
) -> Pulled:
    """Put the chip's files beside the CPU model: the download itself, or the pack's own `cpu/` model."""
    source, chip = SourceOnDisk(wish.source) if wish.source else None, wish.chip
    index = published_index(tree, [])
    pack = _choose(tree, index, source, wish)
    signature = _verified_signature(tree, index, pack, key)
    places = _places(tree, pack, chip)
    home = source.tree.root if source else Path()
    has_model = bool(pack.manifest and CPU in pack.manifest)
    folder = out or (home / pack.name if has_model else home)
    fetched: list[str] = []

    def fetch(targets: dict[str, Path]) -> None:
        size = format_size(total_size(places[place] for place in targets))
        say(f"Fetching {len(targets)} files ({size}) of {pack.name}.")
        _require(tree, download(tree, {path: places[place] for place, path in targets.items()}, folder))
        if pack.manifest:
            _require(tree, list(omissions(pack, chip, targets.get(DRIVER, folder / DRIVER))))
        fetched.extend(sorted(targets))

    paired = pack.manifest["pairs_with"]["files"] if pack.manifest and source else []
    protected = {home / entry["path"] for entry in paired} | ({wish.source} if wish.source else set())
    beside = bool(source and not has_model and folder.resolve() == home.resolve())
    hashes = {place: entry["sha256"] for place, entry in places.items()}
    install(
        folder,
        Receipt(hashes, chip, pack.data, signature, beside),
        fetch,
        protected=protected,
        replace_foreign=replace_foreign,
    )
    entry = pack.manifest["chips"][chip] if pack.manifest else None
    variant = variant_of(entry) if entry else {}
    return Pulled(
        tree.name, tree.commit, pack.name, chip, str(folder), "full" if entry else "weaker",
        entry["min_runtime"] if entry else None, variant.get("layout"), variant.get("scheme"),
        key.fingerprint if key else None, fetched,
        [source.notes[pack.name]] if source and pack.name in source.notes else [],
    )  # fmt: skip


def _listed(index: Index | None) -> dict[str, list[FileEntry]]:
    """The index's packs, each with the files that its source must have."""
    return {entry["name"]: entry["pairs_with"]["files"] for entry in index["packs"]} if index else {}


def _candidates(
    tree: Served, index: Index | None, source: SourceOnDisk | None, name: str | None
) -> list[Pack]:
    """The packs whose manifests are worth reading. The index rules out most, unless it rules out all."""
    if not (names := sorted({*pack_names(tree), *_listed(index)})) or chip_folders(tree, ""):
        packs = find_packs(tree)
        names = [pack.name for pack in packs]
    else:
        chosen = [each for each in names if name in (None, each)]
        if source and not name:
            others = {each for each, files in _listed(index).items() if not source.has(files)}
            chosen = [each for each in names if each not in others] or names
        tree.prefetch([f"{each}/{MANIFEST}" for each in chosen])
        packs = [read_pack(tree, f"{each}/") for each in chosen]
    if not names:
        raise BadInput(f"{tree.name} holds no pack. Check the repository's name.")
    if name and name not in names:
        raise BadInput(f"{tree.name} has no pack {name!r}. {suggest(name, names)}")
    return require_arrived(packs)


def _choose(tree: Served, index: Index | None, source: SourceOnDisk | None, wish: Wish) -> Pack:
    candidates = _candidates(tree, index, source, wish.pack)
    # A listed pack that has not arrived on a mirror may be the very one that is wanted.
    if index and tree.is_mirror:
        names = _listed(index)
        listed = [pack for pack in candidates if pack.name in names]
        problems = [pack.problem for pack in listed if pack.problem]
        _require(tree, problems + audit_index(tree, listed, None, whole=False))
    fitting = _fitting(tree, candidates, source)
    chips = {
        p.name: list(p.manifest["chips"]) if p.manifest else chip_folders(tree, p.folder) for p in fitting
    }
    if not (usable := [pack for pack in fitting if wish.chip in chips[pack.name]]):
        offered = "; ".join(f"{each} has {', '.join(sorted(names))}" for each, names in chips.items())
        raise BadInput(
            f"No pack that fits this download has {wish.chip} ({offered}). `npupack build` makes one."
        )
    usable = [pack for pack in usable if pack.manifest] or usable
    variants = {
        p.name: variant_of(p.manifest["chips"][wish.chip]) if p.manifest else DEFAULT_VARIANT for p in usable
    }
    wanted = [pack for pack in usable if wish.variant.items() <= variants[pack.name].items()]
    # What was not named is the default if there is such a pack, as it is in a build.
    exact = [pack for pack in wanted if variants[pack.name] == {**DEFAULT_VARIANT, **wish.variant}]
    if len(chosen := exact or wanted) != 1:
        offered = ", ".join(
            f"{pack.name} ({', '.join(variants[pack.name].values())})" for pack in chosen or usable
        )
        if chosen:
            raise BadInput(f"Several packs fit: {offered}. Choose one with --pack, --layout or --scheme.")
        asked = " and ".join(f"the {key} {value}" for key, value in wish.variant.items())
        raise BadInput(f"No pack that fits this download has {asked}. These fit: {offered}.")
    return chosen[0]


def _fitting(tree: Served, candidates: list[Pack], source: SourceOnDisk | None) -> list[Pack]:
    problems = [pack.problem for pack in candidates if pack.problem]
    if not source:
        if whole := [pack for pack in candidates if pack.manifest and CPU in pack.manifest]:
            return whole
        _require(tree, problems)
        raise BadInput(
            "Name the download with --source. Only a pack that carries its own CPU model needs none."
        )
    packs, differences = {pack.name: pack for pack in candidates}, source.differences(tree, candidates)
    if fitting := [packs[each] for each, findings in differences.items() if not findings]:
        return fitting
    nearest = next(iter(differences), None)
    pairing = manifest["pairs_with"] if nearest and (manifest := packs[nearest].manifest) else None
    advice = f" The nearest is {nearest}." if nearest else ""
    advice += f" It fits {pairing['repo']}@{pairing['revision']}." if pairing and pairing["revision"] else ""
    listed = "\n".join(finding.as_text() for finding in differences.get(nearest or "", []) + problems)
    raise CheckFailed(f"No pack of {tree.name} fits this download.{advice}\n{listed}")


def _verified_signature(tree: Served, index: Index | None, pack: Pack, key: PublicKey | None) -> bytes | None:
    """The manifest's signature, for later audits of the folder.

    With a key, it and the index's must be good.
    """
    path = pack.folder + MANIFEST
    if key:
        of_index = audit_index(tree, [pack], key, whole=False) if pack.folder else []
        _require(tree, of_index + key.findings(tree, path, pack.data))
    with suppress(BadInput, CouldNotFinish):
        if (key or not index or index["key"]) and tree.size(path + SIG):
            return tree.read(path + SIG)
    return None


def _places(tree: Served, pack: Pack, chip: str) -> dict[str, FileEntry]:
    """The files to fetch, by their paths in the model's folder.

    What is known to be wrong is refused first.
    """
    if pack.manifest:
        places = placed_entries(pack, chip)
        suspect = [
            entry
            for entry in places.values()
            if tree.size(entry["path"]) != entry["size"]
            or tree.listed_hash(entry["path"]) not in (None, entry["sha256"])
        ]
        _require(tree, [*compare(tree, suspect), *omissions(pack, chip, None)])
        return places
    top = f"{pack.folder}{chip}/"
    paths = [path for path in tree.files(top) if is_safe_path(path)]
    tree.hash_by_reading(paths)
    _require(tree, list(audit_foreign(tree, pack, [chip], paths)))
    hashes = tree.hashes(paths)
    return {
        p.removeprefix(top): {"path": p, "sha256": str(hashes[p]), "size": tree.size(p) or 0} for p in paths
    }


def _require(tree: Served, findings: list[Finding]) -> None:
    if findings:
        faults = {each.kind for each in findings if each.level != "unchecked"}
        lines = [f"{label(tree)} could not be verified, so nothing was changed."]
        lines += [finding.as_text() for finding in findings]
        lines += (
            [MIRROR] if "stale" in faults or (tree.is_mirror and faults - {"signature", "layout"}) else []
        )
        raise (CheckFailed if faults else CouldNotFinish)("\n".join(lines))
