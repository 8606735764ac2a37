"""What `npupack pull` placed in a folder, kept there so that it can be replaced and audited later."""

import base64
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.documents import dump_json, read_json, schema_problems
from pipeline.files.hashing import FileEntry
from pipeline.files.paths import is_safe_path
from pipeline.pack.audit import add_pairing
from pipeline.pack.discover import Pack, parse_pack
from pipeline.pack.expect import compare_expected
from pipeline.pack.findings import AuditReport, Finding, PackSummary
from pipeline.pack.manifest import CPU
from pipeline.pack.pairing import WEIGHTS, SourceOnDisk
from pipeline.pack.signature import PublicKey
from pipeline.pack.tree import LocalTree, Tree, Unknown, compare

RECEIPT = ".npupack-pulled.json"


@dataclass(frozen=True)
class Receipt:
    """`files` has the sha256 of each placed file. The first release recorded nothing else."""

    files: dict[str, str] = field(default_factory=dict)
    chip: str | None = None
    manifest: bytes = b""
    signature: bytes | None = None
    beside_source: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Receipt":
        if not (folder / RECEIPT).is_file():
            return cls()
        document = read_json(folder / RECEIPT)
        document = document if isinstance(document.get("files"), dict) else {"files": document}
        try:
            if schema_problems(document, "schemas/receipt.schema.json") or not all(
                map(is_safe_path, document["files"])
            ):
                raise ValueError
            manifest, signature = (
                base64.b64decode(document.get(key) or "") for key in ("manifest", "signature")
            )
        except ValueError:
            raise BadInput(f"{folder / RECEIPT} is damaged. Remove it and pull again.") from None
        beside = document.get("beside_source", False)
        return cls(document["files"], document.get("chip"), manifest, signature or None, beside)

    def dump(self) -> bytes:
        coded = {
            key: base64.b64encode(getattr(self, key) or b"").decode() for key in ("manifest", "signature")
        }
        files = dict(sorted(self.files.items()))
        return dump_json({"files": files, "chip": self.chip, "beside_source": self.beside_source, **coded})


def placed_entries(pack: Pack, chip: str) -> dict[str, FileEntry]:
    """The files that a phone needs, by their paths in a model's folder, which lack `v75/` and `cpu/`."""
    entries = [(entry["path"].removeprefix(pack.folder).partition("/"), entry) for entry in pack.entries()]
    own = [(place, entry) for (top, _, place), entry in entries if top in (chip, CPU)]
    if len(dict(own)) < len(own):
        raise BadInput(f"{pack.name} has the same file name in {CPU}/ and {chip}/. Build it again.")
    return dict(own)


def audit_pulled(
    folder: Path, *, source: Path | None, expect: Tree | None, key: PublicKey | None
) -> AuditReport:
    """Audit a model's folder against the manifest that was pulled into it."""
    tree, receipt = LocalTree(folder), Receipt.read(folder)
    report = AuditReport(tree.name, key=key.fingerprint if key else None)
    pack, chip = parse_pack(receipt.manifest, ""), receipt.chip or ""
    covered = pack.manifest is not None and chip in pack.manifest["chips"]
    if key:
        report.findings += key.compare(RECEIPT, receipt.manifest, receipt.signature if covered else None)
    if not covered:
        if source or expect:
            raise BadInput(f"{folder / RECEIPT} holds only hashes, so --source and --expect cannot be used.")
        report.packs.append(PackSummary(folder.resolve().name, "hashes", [chip] if chip else []))
        report.findings += _against_hashes(tree, receipt.files) + _strays(tree, set(receipt.files))
        return report
    places = placed_entries(pack, chip)
    report.packs.append(PackSummary(pack.name, "full", [chip]))
    report.findings += compare(tree, [{**entry, "path": place} for place, entry in places.items()])
    report.findings += _strays(tree, set(places))
    if source or receipt.beside_source or (WEIGHTS not in places and tree.size(WEIGHTS) is not None):
        add_pairing(report, SourceOnDisk(source or folder), _AsPack(folder), [pack])
    if expect:
        report.findings += compare_expected([pack], expect, only=pack.name)
    return report


class _AsPack(LocalTree):
    """A model's folder, read by the paths that its files have in the pack."""

    def size(self, path: str) -> int | None:
        return super().size(path.partition("/")[2])

    def read(self, path: str) -> bytes:
        return super().read(path.partition("/")[2])


def _against_hashes(tree: LocalTree, wanted: dict[str, str]) -> list[Finding]:
    hashes, findings = tree.hashes([path for path in wanted if tree.size(path) is not None]), []
    for path, digest in wanted.items():
        if (found := hashes.get(path)) is None:
            findings.append(Finding("fault", "missing", path, digest, "no such file"))
        elif isinstance(found, Unknown):
            findings.append(Finding("unchecked", "sha256", path, digest, found.reason))
        elif found != digest:
            findings.append(Finding("fault", "sha256", path, digest, found))
    return findings


def _strays(tree: LocalTree, placed: set[str]) -> list[Finding]:
    """The folders that a pull made hold nothing else. The model's folder itself may."""
    tops = sorted({path.partition("/")[0] for path in placed if "/" in path})
    strays = [path for top in tops for path in tree.files(f"{top}/") if path not in placed]
    return [Finding("fault", "unlisted", path, "no file", "a file that was not pulled") for path in strays]
