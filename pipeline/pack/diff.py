"""What changed for phones between two sets of packs. Only manifests are compared, so no binary is read."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from pipeline.files.hashing import FileEntry, total_size
from pipeline.pack.discover import Pack
from pipeline.pack.manifest import ChipEntry, Manifest, variant_of
from pipeline.wording import format_size, printable

Status = Literal["added", "removed", "changed", "unreadable"]
# The first step of a field's name gives its kind, unless a longer start of it is listed.
KINDS = {
    "pairs_with": "pairing", "target_runtime": "runtime", "min_runtime": "runtime", "min_mnn": "runtime",
    "soc": "runtime", "build.settings": "settings", "check": "quality", "cpu.build.check": "quality",
    "cpu.build.quantization": "settings", "files": "files", "cpu.files": "files", "license": "licence",
    "credits": "licence",
}  # fmt: skip
SHOWN_OF_A_KIND = 6


@dataclass(frozen=True)
class Change:
    """One field of a manifest, by its dotted name. None stands for a field that is absent."""

    kind: str
    field: str
    old: Any
    new: Any


@dataclass
class ChipDiff:
    """`download_bytes` is what a phone with this chip must fetch, its share of `cpu/` included."""

    name: str
    status: Status
    download_bytes: int = 0
    changes: list[Change] = field(default_factory=list)


@dataclass
class PackDiff:
    name: str
    status: Status
    changes: list[Change] = field(default_factory=list)
    chips: list[ChipDiff] = field(default_factory=list)


@dataclass
class Diff:
    """`packs` has those that differ. `repository` has the attached files and the signing key."""

    old: str
    new: str
    packs: list[PackDiff] = field(default_factory=list)
    repository: list[Change] = field(default_factory=list)

    @property
    def changed(self) -> bool:
        return bool(self.packs or self.repository)

    @property
    def complete(self) -> bool:
        """Whether every manifest could be read."""
        return all(pack.status != "unreadable" for pack in self.packs)

    @property
    def download_bytes(self) -> int:
        """The sum over all chips. One phone fetches the bytes of one chip."""
        return sum(chip.download_bytes for pack in self.packs for chip in pack.chips)

    def as_json(self) -> dict[str, Any]:
        return {"changed": self.changed, "download_bytes": self.download_bytes, **asdict(self)}

    def as_text(self) -> str:
        lines = []
        for pack in self.packs:
            lines += [f"{pack.name}: {pack.status}", *_describe(pack.changes, "  ")]
            for chip in pack.chips:
                cost = "nothing" if not chip.download_bytes else format_size(chip.download_bytes)
                again = "" if chip.status == "removed" else f", and a phone downloads {cost}"
                lines += [f"  {chip.name}: {chip.status}{again}", *_describe(chip.changes, "    ")]
        lines += _describe(self.repository, "")
        return "\n".join(map(printable, lines or ["Nothing changes for phones."]))


def diff_packs(old: Mapping[str, Pack], new: Mapping[str, Pack]) -> list[PackDiff]:
    """The packs that differ, by name."""
    found = (_diff_pack(name, old.get(name), new.get(name)) for name in sorted({*old, *new}))
    return [each for each in found if each]


def diff_repository(
    old: tuple[list[FileEntry], str | None], new: tuple[list[FileEntry], str | None]
) -> list[Change]:
    """Each side is the attached files and the signing key's fingerprint."""
    attached = [Change("attached", *each) for each in _differences(_hashes(old[0]), _hashes(new[0]))]
    return attached + ([Change("signature", "key", old[1], new[1])] if old[1] != new[1] else [])


def pack_changes(old: Manifest, new: Manifest) -> list[Change]:
    """The fields that differ, apart from the chips."""

    def fields(manifest: Manifest) -> dict[str, Any]:
        own: dict[str, Any] = {k: v for k, v in manifest.items() if k not in ("chips", "generator")}
        pairing = manifest["pairs_with"]
        own["pairs_with"] = {**pairing, "files": _hashes(manifest["pairs_with"]["files"])}
        if "cpu" in manifest:
            own["cpu"] = {**manifest["cpu"], "files": _hashes(manifest["cpu"]["files"])}
        return own

    return _changes(fields(old), fields(new))


def chip_changes(old: ChipEntry, new: ChipEntry) -> list[Change]:
    def fields(entry: ChipEntry) -> dict[str, Any]:
        settings = entry["build"].get("settings")
        settings = {**(settings if isinstance(settings, dict) else {}), **variant_of(entry)}
        return {**entry, "files": _hashes(entry["files"]), "build": {**entry["build"], "settings": settings}}

    return _changes(fields(old), fields(new))


def _diff_pack(name: str, old: Pack | None, new: Pack | None) -> PackDiff | None:
    problems = [pack.problem.found if pack and pack.problem else None for pack in (old, new)]
    if any(problems):
        return PackDiff(name, "unreadable", [Change("manifest", "problem", *problems)])
    if old and new and old.data == new.data:
        return None
    before, after = (pack.manifest if pack else None for pack in (old, new))
    found = PackDiff(name, "changed" if old and new else "added" if new else "removed")
    if before and after:
        found.changes = pack_changes(before, after)
    elif old and new:
        authors = ("npupack" if manifest else "another tool" for manifest in (before, after))
        found.changes = [Change("manifest", "written by", *authors)]
    for chip in sorted({chip for manifest in (before, after) if manifest for chip in manifest["chips"]}):
        had, has = (_needed(manifest, chip) for manifest in (before, after))
        held = _hashes(had)
        size = total_size(entry for entry in has if held.get(entry["path"]) != entry["sha256"])
        if not (before and after and had and has):
            found.chips.append(ChipDiff(chip, "added" if has else "removed", size))
        elif (changes := chip_changes(before["chips"][chip], after["chips"][chip])) or size:
            found.chips.append(ChipDiff(chip, "changed", size, changes))
    return found if found.changes or found.chips or found.status != "changed" else None


def _needed(manifest: Manifest | None, chip: str) -> list[FileEntry]:
    if not manifest or chip not in manifest["chips"]:
        return []
    return manifest["chips"][chip]["files"] + (manifest["cpu"]["files"] if "cpu" in manifest else [])


def _hashes(files: list[FileEntry]) -> dict[str, str]:
    return {entry["path"]: entry["sha256"] for entry in files}


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
    def kind(name: str) -> str:
        starts = [start for start in KINDS if f"{name}.".startswith(f"{start}.")]
        return KINDS[max(starts, key=len)] if starts else "build"

    return [Change(kind(name), name, before, after) for name, before, after in _differences(old, new)]


def _differences(old: Any, new: Any, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    tables: list[Any] = [{} if each is None else each for each in (old, new)]
    if all(isinstance(table, dict) for table in tables):
        for key in sorted({*tables[0], *tables[1]}):
            yield from _differences(tables[0].get(key), tables[1].get(key), f"{name}.{key}" if name else key)
    elif old != new:
        yield name, old, new


def _describe(changes: list[Change], indent: str) -> list[str]:
    def shown(value: object) -> str:
        text = "none" if value is None else str(value)
        return text[:12] if len(text) in (40, 64) and text.isalnum() else text[:200]

    lines = []
    for kind in dict.fromkeys(change.kind for change in changes):
        own = [change for change in changes if change.kind == kind]
        if kind == "files":
            lines.append(f"{indent}files: {len(own)} added, removed or changed")
            continue
        for change in own[:SHOWN_OF_A_KIND]:
            name = change.field.removeprefix("build.").removeprefix("settings.").removeprefix("check.")
            lines.append(f"{indent}{kind}: {name} {shown(change.old)} -> {shown(change.new)}")
        if len(own) > SHOWN_OF_A_KIND:
            lines.append(f"{indent}{kind}: {len(own) - SHOWN_OF_A_KIND} more, which --json lists")
    return lines
