"""The report of `npupack inspect`, as schemas/inspect.schema.json describes it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.errors import BadInput
from pipeline.files.documents import load_schema
from pipeline.inspect.agreement import against_entry, disagreements, soc_of
from pipeline.inspect.contents import Contents, read_contents
from pipeline.pack.discover import Pack, chip_folders, find_packs, read_pack
from pipeline.pack.manifest import MANIFEST
from pipeline.pack.tree import LocalTree
from pipeline.qnn.compiler import runtime_of
from pipeline.qnn.readback import BinaryInfo, read_binaries
from pipeline.wording import printable

Report = dict[str, Any]
CYCLES = "estimated_cycles"


def inspect_path(path: Path, libraries: Path) -> Report:
    """Of a binary, a chip's folder, a pack or a folder of packs."""
    if not path.is_dir():
        binary = _binary(str(path), read_binaries(libraries, [path])[path])
        return {"kind": "binary", "agrees": True, "binary": binary}
    if (path / "qnn").is_dir():
        contents = read_contents(libraries, [path])[path]
        chip = _chip(contents, None)
        # The manifest beside it is not what was asked about, but knows its cycles if the two agree.
        in_pack = _chip(contents, read_pack(LocalTree(path.absolute().parent), ""))
        chip[CYCLES] = None if in_pack["problems"] else in_pack[CYCLES]
        return {"kind": "chip", "agrees": not chip["problems"], "chip": chip}
    tree = LocalTree(path)
    packs = find_packs(tree)
    if not packs and chip_folders(tree, ""):
        packs = [read_pack(tree, "")]
    if not packs:
        raise BadInput(
            f"{path} holds no context binary and no pack. Name a binary, a chip's folder such as v75, "
            "a pack or a folder of packs."
        )
    chips = {
        pack.folder: [path / pack.folder / name for name in chip_folders(tree, pack.folder)] for pack in packs
    }
    found = read_contents(libraries, [folder for folders in chips.values() for folder in folders])
    reports = [
        _pack(path / pack.folder, pack, [found[chip] for chip in chips[pack.folder]]) for pack in packs
    ]
    agrees = not any(each["problems"] for pack in reports for each in (pack, *pack["chips"]))
    return {"kind": "packs", "agrees": agrees, "packs": reports}


def _pack(folder: Path, pack: Pack, chips: list[Contents]) -> Report:
    present, problems = {chip.folder.name for chip in chips}, []
    if pack.manifest:
        state, listed = "npupack", pack.manifest["chips"].keys()
        problems += [f"the manifest lists {name}, which is missing" for name in sorted(listed - present)]
        problems += [f"the manifest does not list {name}" for name in sorted(present - listed)]
    elif pack.problem and pack.problem.kind != "missing":
        state = "unusable"
        problems.append(f"{MANIFEST} is unusable: {pack.problem.found}")
    else:
        state = "foreign" if pack.foreign else "none"
    if not chips:
        problems.append("it has no chip folder such as v75")
    return {
        "folder": printable(str(folder)),
        "manifest": state,
        "chips": [_chip(chip, pack) for chip in chips],
        "problems": list(map(printable, problems)),
    }


def _chip(contents: Contents, pack: Pack | None) -> Report:
    problems = list(disagreements(contents))
    cycles = None
    if pack and pack.manifest and (entry := pack.manifest["chips"].get(contents.folder.name)):
        problems += against_entry(contents, entry)
        cycles = entry["build"].get(CYCLES)
    return {
        "folder": printable(str(contents.folder)),
        "min_runtime": runtime_of(contents.build_id) if contents.binaries else None,
        "binaries": [_binary(path, binary) for path, binary in contents.binaries.items()],
        CYCLES: cycles if _is_estimate(cycles) else None,
        "problems": list(map(printable, problems)),
    }


def _is_estimate(cycles: object) -> bool:
    """The manifest's format leaves a chip's `build` open."""
    rule = load_schema("schemas/inspect.schema.json")["$defs"]["cycles"]["items"]
    return isinstance(cycles, list) and all(
        isinstance(prompt, dict)
        and prompt.keys() == set(rule["required"])
        and all(type(value) is int and 0 <= value < 2**63 for value in prompt.values())
        for prompt in cycles
    )


def _binary(path: str, binary: BinaryInfo) -> Report:
    return {
        "path": printable(path),
        "chip": f"v{binary.arch}",
        "soc": soc_of(binary),
        "soc_model": binary.soc_model,
        "build_id": binary.build_id,
        "min_runtime": runtime_of(binary.build_id),
        "size": binary.size,
        "graphs": [asdict(graph, dict_factory=_with_encoding_only_of_integers) for graph in binary.graphs],
    }


def _with_encoding_only_of_integers(pairs: list[tuple[str, Any]]) -> Report:
    return {key: value for key, value in pairs if key != "encoding" or value}
