"""The model's folder on the phone: the MNN model that the CPU runs, with one chip's files laid over it."""

from pathlib import Path

from pipeline.device.sync import Upload
from pipeline.errors import BadInput
from pipeline.files.hashing import describe_files
from pipeline.mnn.configs import CONFIG
from pipeline.pack.audit import add_pairing
from pipeline.pack.discover import Pack
from pipeline.pack.findings import AuditReport, PackSummary
from pipeline.pack.manifest import CPU, Manifest
from pipeline.pack.pairing import SourceOnDisk
from pipeline.pack.tree import LocalTree, compare


def model_files(pack: Path, manifest: Manifest, chip: str, source: Path | None) -> dict[str, Upload]:
    """The files by their names on the phone, once each has been held to the manifest."""
    pairing = manifest["pairs_with"]
    if "cpu" in manifest:
        if source:
            raise BadInput(f"{pack} has its own MNN model in {CPU}/. Leave out --source.")
        base = (pack, f"{CPU}/", manifest["cpu"]["files"])
    elif source:
        base = (source, "", pairing["files"])
    else:
        origin = (
            "@".join(filter(None, (pairing["repo"], pairing["revision"]))) or "the folder it was built from"
        )
        raise BadInput(f"{pack} runs beside its MNN download. Give --source a local copy of {origin}.")
    audit = AuditReport(str(pack), packs=[PackSummary(manifest["pack"], "full", [chip])])
    files = {}
    for root, prefix, entries in (base, (pack, f"{chip}/", manifest["chips"][chip]["files"])):
        if prefix:
            audit.findings += compare(LocalTree(root), entries, f"{root}/")
        else:
            add_pairing(audit, SourceOnDisk(root), LocalTree(pack), [Pack("", manifest)])
            # Its config.json may be another than the paired one.
            entries = (
                entries
                if audit.findings
                else [e if e["path"] != CONFIG else describe_files(root, [CONFIG])[0] for e in entries]
            )
        for entry in entries:
            files[entry["path"].removeprefix(prefix)] = Upload(root / entry["path"], entry["sha256"])
    audit.require_pass("Nothing was pushed. Restore these files, or give --source the pack's own download.")
    return files
