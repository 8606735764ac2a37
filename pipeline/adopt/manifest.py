"""Write the manifest of a pack folder from its files and its download, whoever built it."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from pipeline.adopt.fit import conversion_misfits, dropin_misfits, misfits
from pipeline.chips import CHIPS
from pipeline.errors import BadInput
from pipeline.files import atomic
from pipeline.files.documents import load_schema, read_json
from pipeline.files.hashing import FileEntry, describe_files, is_lfs_pointer
from pipeline.inspect.agreement import against_entry, disagreements
from pipeline.inspect.contents import Contents, read_contents
from pipeline.layouts.choose import settings_of
from pipeline.layouts.dropin.model import read_cut_model
from pipeline.mnn.configs import Configs
from pipeline.mnn.download import minimum_mnn
from pipeline.mnn.model import read_model
from pipeline.pack import notices
from pipeline.pack.completeness import CHIP_FILES
from pipeline.pack.discover import chip_folders, read_pack
from pipeline.pack.manifest import (
    CPU,
    MANIFEST,
    SCHEMA_VERSION,
    ChipEntry,
    Manifest,
    differing_files,
    differing_sources,
    dump_manifest,
    merge,
    read_manifest,
    version_key,
)
from pipeline.pack.pairing import WEIGHTS, with_config
from pipeline.pack.runtime_config import CONFIG_QNN, LLM_CONFIG
from pipeline.pack.signature import SIG
from pipeline.pack.tree import LocalTree
from pipeline.qnn.compiler import runtime_of
from pipeline.recipe import Recipe
from pipeline.settings import DROPIN, STANDALONE
from pipeline.source.locate import Say, Source, locate
from pipeline.source.selection import MNN
from pipeline.wording import printable


def write_manifest(
    pack: Path, recipe: Recipe, libraries: Path, say: Say, *, replace_foreign: bool
) -> tuple[Manifest, bool]:
    """The manifest, and whether the file changed."""
    tree, dist = LocalTree(pack), pack.resolve().parent
    # What can be refused without the source is refused before a download.
    _require_layout(tree)
    _name(pack, _own_manifest(tree, replace_foreign))
    source = locate(recipe.origin, say)
    with atomic.locked(dist):
        content = dump_manifest(
            _describe(tree, _own_manifest(tree, replace_foreign), recipe, source, libraries)
        )
        changed = tree.size(MANIFEST) is None or tree.read(MANIFEST) != content
        if changed:
            atomic.write_file(pack / MANIFEST, content)
        notices.refresh_notices(dist)
        manifest = read_manifest(pack)
    if strays := [
        name for name in tree.names("") if name not in (MANIFEST, MANIFEST + SIG, CPU, *manifest["chips"])
    ]:
        say(
            printable(f"A manifest cannot list {', '.join(strays)}. Move that out of {pack} before an audit.")
        )
    if recipe.runtime and version_key(manifest["target_runtime"]) > version_key(recipe.runtime):
        say(f"The pack is for QAIRT {manifest['target_runtime']}, not for the recipe's {recipe.runtime}.")
    return manifest, changed


def _refuse(headline: str, problems: Iterable[str], way_out: str) -> None:
    if listed := "".join(f"\n  {printable(problem)}" for problem in dict.fromkeys(problems)):
        raise BadInput(f"{headline}. {way_out}{listed}")


def _require_layout(tree: LocalTree) -> None:
    if not (chips := chip_folders(tree, "")):
        raise BadInput(f"{tree.root} has no chip folder such as v75. Name one pack's folder.")
    paths = [f"{chip}/{name}" for chip in chips for name in CHIP_FILES]
    paths += [path for top in (*chips, CPU) for path in tree.files(f"{top}/")]
    problems = [f"{chip} is not one of the chips {', '.join(CHIPS)}" for chip in chips if chip not in CHIPS]
    for path in paths:
        if tree.size(path) is None:
            problems.append(f"{path} is missing, or is not a regular file")
        elif is_lfs_pointer(tree.root / path):
            problems.append(f"{path} is a Git LFS pointer")
    _refuse(f"{tree.root} is not a whole pack", problems, "Download or build it again.")


def _own_manifest(tree: LocalTree, replace_foreign: bool) -> Manifest | None:
    found = read_pack(tree, "")
    if found.manifest:
        return with_config(tree, found)
    if replace_foreign or MANIFEST not in tree.names(""):
        return None
    state = f"is unusable ({found.problem.found})" if found.problem else "was written by another tool"
    raise BadInput(f"{tree.root / MANIFEST} {state}. Keep a copy, and pass --replace-foreign to replace it.")


def _name(pack: Path, old: Manifest | None) -> str:
    rule, name = load_schema("MANIFEST.schema.json")["properties"]["pack"], pack.resolve().name
    if re.search(rule["pattern"], name):
        return name
    if old:
        return old["pack"]
    raise BadInput(f"{pack} cannot name a pack, which needs {rule['description']}. Rename the folder.")


def _describe(
    tree: LocalTree, old: Manifest | None, recipe: Recipe, source: Source, libraries: Path
) -> Manifest:
    pack, cpu = tree.root, describe_files(tree.root, tree.files(f"{CPU}/"))
    if old:
        _require_same_download(pack, old, source, cpu)
    found = read_contents(libraries, [pack / chip for chip in chip_folders(tree, "")]).values()
    _refuse(
        f"{pack} does not agree with itself",
        (f"{chip.folder.name}: {problem}" for chip in found for problem in disagreements(chip)),
        "Download or build it again.",
    )
    _refuse(f"{recipe.origin} does not fit {pack}", _misfits(pack, found, source), "Name the right download.")
    same_cpu = old is not None and old.get("cpu", {}).get("files", []) == cpu
    cpu_model = source.folder if source.kind == MNN else pack / CPU
    before = old["chips"] if old and same_cpu else {}
    new: Manifest = {
        "schema_version": SCHEMA_VERSION,
        "pack": _name(pack, old),
        "pairs_with": source.pairing,
        "target_runtime": old["target_runtime"] if old else recipe.runtime or "0.0",
        "license": recipe.license or (old["license"] if old else None),
        "credits": recipe.credits or (old["credits"] if old else []),
        "chips": {
            chip.folder.name: _entry(tree, chip, cpu_model, before.get(chip.folder.name)) for chip in found
        },
    }
    if cpu:
        new["cpu"] = old["cpu"] if old and same_cpu else {"files": cpu}
    # Merging keeps a revision that was proven before, and raises the target to what the binaries need.
    return merge({**(old or new), "chips": {}}, new)


def _require_same_download(pack: Path, old: Manifest, source: Source, cpu: list[FileEntry]) -> None:
    different = differing_sources(old["pairs_with"], source.pairing)
    if "cpu" in old:
        different += {f"{CPU}/{WEIGHTS}"} & set(differing_files(old["cpu"]["files"], cpu))
    if different:
        raise BadInput(
            f"{pack} was made from another download: {', '.join(different)} differ. Name the one that its "
            "manifest records, or build a new pack from this one."
        )


def _misfits(pack: Path, chips: Iterable[Contents], source: Source) -> list[str]:
    if source.kind != MNN and not (pack / CPU).is_dir():
        return [f"it is not an MNN download, and the pack has no {CPU}/ that was made from it"]
    folder, problems = source.folder if source.kind == MNN else pack / CPU, list[str]()
    plain, any_dense = cache(read_model), cache(read_cut_model)
    for chip in chips:
        assert chip.driver is not None
        if _layout(chip) == DROPIN:
            shape = any_dense(folder).embedding.columns, any_dense(folder).layers
            problems += dropin_misfits(_configs(chip), chip.driver, any_dense(folder))
        else:
            shape = plain(folder).arch.hidden, plain(folder).arch.layers
            problems += misfits(_configs(chip), chip.driver, plain(folder))
        problems += () if source.kind == MNN else conversion_misfits(source, *shape)
    return problems


def _layout(chip: Contents) -> str:
    return ((chip.driver and settings_of(chip.driver)) or {}).get("layout", STANDALONE)


def _configs(chip: Contents) -> Configs:
    return Configs(chip.folder, read_json(chip.folder / CONFIG_QNN), read_json(chip.folder / LLM_CONFIG))


def _entry(tree: LocalTree, chip: Contents, cpu_model: Path, before: ChipEntry | None) -> ChipEntry:
    files = describe_files(tree.root, tree.files(f"{chip.folder.name}/"))
    if before and not differing_files(before["files"], files) and not any(against_entry(chip, before)):
        return before
    return {
        "soc": CHIPS[chip.folder.name].soc,
        "min_runtime": runtime_of(chip.build_id),
        "min_mnn": minimum_mnn(_configs(chip), cpu_model, _layout(chip)),
        "files": files,
        "build": {"build_id": chip.build_id},
        "check": None,
    }
