"""MANIFEST.json: the value, how it is validated, and how two of one pack merge."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from pipeline.errors import BadInput
from pipeline.files.documents import dump_json, read_json, schema_problems
from pipeline.files.hashing import FileEntry
from pipeline.files.paths import is_safe_path
from pipeline.mnn.configs import CONFIG
from pipeline.settings import DROPIN, FP16, STANDALONE

MANIFEST = "MANIFEST.json"
SCHEMA_VERSION = 1
GENERATOR = "npupack"
CPU = "cpu"
MAX_PROBLEMS = 50
DEFAULT_VARIANT = {"layout": STANDALONE, "scheme": FP16}


class Pairing(TypedDict):
    """The download that a pack was made from. `repo` and `revision` are None unless proven.

    `config` has the keys of an MNN download's config.json that bind the pack in place of that file's hash.
    It exists only in memory: a chip's config_qnn.json repeats those keys, so no manifest needs to.
    """

    repo: str | None
    revision: str | None
    files: list[FileEntry]
    config: NotRequired[dict[str, Any]]


class ChipEntry(TypedDict):
    """One chip's folder. `check` is None when no numerical check stands behind it."""

    soc: str
    min_runtime: str
    min_mnn: str
    files: list[FileEntry]
    build: dict[str, Any]
    check: dict[str, Any] | None


class CpuEntry(TypedDict):
    """The MNN model in `cpu/`, present when the source was not an MNN download."""

    files: list[FileEntry]
    build: NotRequired[dict[str, Any]]


class Manifest(TypedDict):
    """The content of MANIFEST.json."""

    schema_version: int
    generator: NotRequired[str]
    pack: str
    pairs_with: Pairing
    target_runtime: str
    license: str | None
    credits: list[str]
    cpu: NotRequired[CpuEntry]
    chips: dict[str, ChipEntry]


def version_key(version: str) -> tuple[int, ...]:
    """Orders dotted versions, with "2.40" equal to "2.40.0"."""
    return (*map(int, version.split(".")), 0, 0)[:3]


def is_foreign(document: dict[str, Any]) -> bool:
    """Whether another tool wrote this manifest.

    Every manifest that npupack writes names its generator, whatever the schema version. One that lost the
    name is still known by three of six traits, none of which alone would be odd in another tool's.
    """
    if document.get("generator") == GENERATOR:
        return False
    pairing, chips = document.get("pairs_with"), document.get("chips")
    entries = (
        [entry for entry in chips.values() if isinstance(entry, dict)] if isinstance(chips, dict) else []
    )
    traits = (
        "target_runtime" in document,
        {"schema_version", "pack", "credits"} <= document.keys(),
        isinstance(pairing, dict) and {"repo", "revision", "files"} <= pairing.keys(),
        any({"soc", "min_runtime", "files"} <= entry.keys() for entry in entries),
        any("min_mnn" in entry for entry in entries),
        any({"build", "check"} <= entry.keys() for entry in entries),
    )
    return sum(traits) < 3


def folders(manifest: Manifest) -> dict[str, list[FileEntry]]:
    """The pack's own files, by the folder that holds them."""
    listed = {chip: entry["files"] for chip, entry in manifest["chips"].items()}
    return {**listed, CPU: manifest["cpu"]["files"]} if "cpu" in manifest else listed


def validate(document: dict[str, Any], name: str) -> Manifest:
    """The document as a manifest, or an error with all that is wrong in it."""
    version = document.get("schema_version", SCHEMA_VERSION)
    if version != SCHEMA_VERSION:
        raise BadInput(
            f"{name}: schema version {version!r:.40} is unknown; this npupack reads version "
            f"{SCHEMA_VERSION}. Upgrade npupack."
        )
    manifest = cast(Manifest, document)
    problems = schema_problems(document, "MANIFEST.schema.json") or _path_problems(manifest)
    try:
        dump_json(document)
    except ValueError:
        problems.append("it holds NaN, an infinite number or text that is not Unicode.")
    if len(problems) > MAX_PROBLEMS:
        problems[MAX_PROBLEMS:] = [f"and {len(problems) - MAX_PROBLEMS} more."]
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise BadInput(f"{name} is not a valid manifest. Restore it or build the pack again.{listed}")
    return manifest


def _path_problems(manifest: Manifest) -> list[str]:
    lists = [("", manifest["pairs_with"]["files"])]
    lists += [(f"{folder}/", files) for folder, files in folders(manifest).items()]
    problems = []
    for prefix, files in lists:
        counts = Counter(entry["path"] for entry in files)
        parents = {path[:cut] for path in counts for cut, letter in enumerate(path) if letter == "/"}
        for path, count in counts.items():
            if not is_safe_path(path):
                problems.append(f"the path {path!r} leaves the pack or is not a plain relative path.")
            elif not path.startswith(prefix):
                problems.append(f"the path {path!r} is not inside {prefix}.")
            elif path in parents:
                problems.append(f"the path {path!r} is listed as a file and as a folder.")
            if count > 1:
                problems.append(f"the path {path!r} is listed {count} times.")
    return problems


def read_manifest(pack: Path) -> Manifest:
    """The manifest of a pack folder."""
    path = pack / MANIFEST
    if not path.is_file():
        raise BadInput(f"{pack} has no {MANIFEST}. Name a pack folder, or write one with `npupack manifest`.")
    document = read_json(path)
    if is_foreign(document):
        raise BadInput(
            f"{path} was written by another tool. `npupack manifest --replace-foreign` replaces it."
        )
    return validate(document, str(path))


def dump_manifest(manifest: Manifest) -> bytes:
    """The bytes of a valid MANIFEST.json, whatever the order in which its chips were added."""
    header = {"schema_version": manifest["schema_version"], "generator": GENERATOR}
    pairing = {key: value for key, value in manifest["pairs_with"].items() if key != "config"}
    document = {**header, **manifest, "pairs_with": pairing, "chips": dict(sorted(manifest["chips"].items()))}
    return dump_json(validate(document, MANIFEST))


def differing_files(old: list[FileEntry], new: list[FileEntry]) -> list[str]:
    """The paths that are in one list only, or differ in content."""
    before, after = ({(entry["path"], entry["sha256"]) for entry in files} for files in (old, new))
    return sorted({path for path, _ in before ^ after})


def differing_sources(old: Pairing, new: Pairing) -> list[str]:
    """The files that make these two different sources. An edit that leaves the model the same does not."""
    differing = differing_files(old["files"], new["files"])
    same_model = "config" in old and old["config"] == new.get("config")
    return [path for path in differing if path != CONFIG or not same_model]


def binding_files(manifest: Manifest) -> list[FileEntry]:
    """The source's files that must have exactly the paired hash."""
    files = manifest["pairs_with"]["files"]
    return files if "cpu" in manifest else [entry for entry in files if entry["path"] != CONFIG]


def variant_of(entry: ChipEntry) -> dict[str, str]:
    """The chip's `layout` and `scheme`."""
    return {key: str(_settings(entry).get(key, default)) for key, default in DEFAULT_VARIANT.items()}


def history_of(entry: ChipEntry) -> int | None:
    """How many tokens the NPU's history holds. None for `dropin`, which has no limit, or if not recorded."""
    history = _settings(entry).get("history")
    return history if type(history) is int and variant_of(entry)["layout"] != DROPIN else None


def _settings(entry: ChipEntry) -> dict[str, Any]:
    settings = entry["build"].get("settings")
    return settings if isinstance(settings, dict) else {}


def runtime_of_chips(target: str, chips: Mapping[str, ChipEntry]) -> str:
    """A pack's target is a runtime that loads every chip in it."""
    needed = [".".join(entry["min_runtime"].split(".")[:2]) for entry in chips.values()]
    return max([target, *needed], key=version_key)


def merge(old: Manifest, new: Manifest) -> Manifest:
    """`new`, plus the chips that only `old` has. A pack never mixes downloads."""
    if changed := differing_sources(old["pairs_with"], new["pairs_with"]):
        raise BadInput(
            f"{old['pack']} pairs with another download ({', '.join(changed)} differ). "
            "A pack never mixes downloads: give the new one another pack name or another folder."
        )
    kept = {chip: entry for chip, entry in old["chips"].items() if chip not in new["chips"]}
    if kept and old.get("cpu", {}).get("files") != new.get("cpu", {}).get("files"):
        raise BadInput(
            f"{old['pack']}: {', '.join(kept)} came from another cpu/ model than the new chips did. "
            "Build all of its chips together, with the same recipe and npupack version."
        )
    chips = {**kept, **new["chips"]}
    # Apps know a proven source by its hashes, so those stay when only its config.json was edited.
    before, after = old["pairs_with"], new["pairs_with"]
    keep = not after["revision"] or (before["revision"] and differing_files(before["files"], after["files"]))
    target = runtime_of_chips(new["target_runtime"], chips)
    return {**new, "pairs_with": before if keep else after, "target_runtime": target, "chips": chips}
