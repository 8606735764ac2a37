"""The model's folder on the phone: the CPU model, the chip's files laid over it, and each run's config."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.chips import CHIPS, UNSUPPORTED_SOCS, find_chip
from pipeline.device.adb import Upload
from pipeline.errors import BadInput
from pipeline.files.documents import read_json
from pipeline.files.hashing import describe_files
from pipeline.mnn.configs import CONFIG
from pipeline.pack.audit import add_pairing
from pipeline.pack.discover import Pack
from pipeline.pack.findings import AuditReport, PackSummary
from pipeline.pack.manifest import CPU, Manifest
from pipeline.pack.pairing import SourceOnDisk
from pipeline.pack.runtime_config import CONFIG_QNN
from pipeline.pack.tree import LocalTree, compare

CPU_CONFIG = "npupack-cpu.json"
NPU_CONFIG = "npupack-npu.json"

# Greedy continuation of plain text on the CPU backend, which also hosts the QNN plugin, with no disk cache.
SETTINGS = {
    "backend_type": "cpu",
    "sampler_type": "greedy",
    "speculative_type": "",
    "use_template": False,
    "use_mmap": False,
    "kvcache_mmap": False,
}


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


def choose_folder(manifest: Manifest, reported: str, forced: str | None = None) -> str:
    """The folder for the SoC that the phone reports, or for the chip that the user names."""
    # Variants of one SoC add a suffix, as in SM8650-AC or SM8750P.
    number = re.match(r"SM\d{4}", reported.upper())
    soc = find_chip(forced).soc if forced else number[0] if number else reported
    for folder, entry in manifest["chips"].items():
        if entry["soc"] == soc:
            return folder
    offered = ", ".join(f"{folder} ({entry['soc']})" for folder, entry in manifest["chips"].items())
    buildable = {chip.soc: chip.name for chip in CHIPS.values()}
    if soc in buildable:
        reason = f"Add the folder for {soc} with `npupack build --chip {buildable[soc]}`."
    elif soc in UNSUPPORTED_SOCS:
        reason = f"{soc} is not supported: {UNSUPPORTED_SOCS[soc]}. Use another phone."
    elif soc:
        reason = f"npupack knows no SoC named {soc!r}. Use another phone, or try a folder with --chip."
    else:
        reason = "The phone does not report its SoC in ro.soc.model. Name its chip with --chip."
    raise BadInput(f"No folder of {manifest['pack']} fits: it has {offered}. {reason}")


def trial_configs(model: Mapping[str, Upload]) -> dict[str, dict[str, Any]]:
    """Both configs, by their names in the model's folder."""

    def read(file: object) -> dict[str, Any]:
        if not isinstance(file, str) or file not in model:
            raise BadInput(f"The runner needs {file}, but the manifest lacks it. Build the pack again.")
        return read_json(model[file].local)

    configs = {}
    for name, original in ((CPU_CONFIG, "config.json"), (NPU_CONFIG, CONFIG_QNN)):
        config = read(original)
        # MNN merges the llm_config file over the config. It is merged here, and the result names itself.
        config |= read(config.get("llm_config", "llm_config.json"))
        configs[name] = config | SETTINGS | {"llm_config": name}
    cpu_graph, npu_graph = (config.get("llm_model", "llm.mnn") for config in configs.values())
    if cpu_graph == npu_graph:
        raise BadInput(
            f"{model[CONFIG_QNN].local} leads to the CPU's own {cpu_graph}, so the NPU would not run. "
            "Set llm_model to qnn/llm.mnn, in its llm_config file too if that has the key."
        )
    return configs
