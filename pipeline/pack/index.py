"""index.json: every pack of a repository in one small file, with the hash of each manifest."""

from collections.abc import Iterable, Iterator
from typing import Any, TypedDict, cast

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.files.documents import dump_json, parse_json, schema_problems
from pipeline.files.hashing import FileEntry, describe_bytes, total_size
from pipeline.pack.discover import Pack, has_index
from pipeline.pack.findings import Finding
from pipeline.pack.manifest import GENERATOR, MANIFEST, binding_files, history_of, variant_of
from pipeline.pack.signature import PublicKey
from pipeline.pack.tree import INDEX, Tree, compare

INDEX_VERSION = 1


class Index(TypedDict):
    """`key` is the fingerprint of the key that signed the release. `files` are the attached files."""

    schema_version: int
    generator: str
    key: str | None
    packs: list[dict[str, Any]]
    files: list[FileEntry]


class NewerIndex(BadInput):
    """A later npupack wrote the index."""


def describe_pack(pack: Pack) -> dict[str, Any]:
    """What an app needs to choose a pack, without its manifest."""
    manifest = pack.manifest
    assert manifest is not None
    pairing = manifest["pairs_with"]
    return {
        "name": pack.name,
        "manifest": describe_bytes(pack.folder + MANIFEST, pack.data),
        "license": manifest["license"],
        "pairs_with": {
            "repo": pairing["repo"],
            "revision": pairing["revision"],
            "files": binding_files(manifest),
        },
        "cpu_size": total_size(manifest["cpu"]["files"]) if "cpu" in manifest else None,
        "chips": {
            chip: {
                "soc": entry["soc"],
                "min_runtime": entry["min_runtime"],
                "min_mnn": entry["min_mnn"],
                **variant_of(entry),
                "history": history_of(entry),
                "size": total_size(entry["files"]),
            }
            for chip, entry in sorted(manifest["chips"].items())
        },
    }


def dump_index(packs: Iterable[Pack], attached: Iterable[FileEntry], key: str | None) -> bytes:
    """The same release always gives the same bytes."""
    index: Index = {
        "schema_version": INDEX_VERSION,
        "generator": GENERATOR,
        "key": key,
        "packs": [describe_pack(pack) for pack in sorted(packs, key=lambda pack: pack.name) if pack.manifest],
        "files": sorted(attached, key=lambda entry: entry["path"]),
    }
    return dump_json(index)


def read_index(tree: Tree) -> Index | None:
    """None if the tree has no index.json of npupack's."""
    if not has_index(tree):
        return None
    document = parse_json(tree.read(INDEX), INDEX)
    if type(version := document.get("schema_version")) is int and version > INDEX_VERSION:
        raise NewerIndex(f"{INDEX} has schema version {version}; this npupack reads 1. Upgrade npupack.")
    if problems := schema_problems(document, "schemas/index.schema.json"):
        raise BadInput(f"{INDEX} is not a valid index. Publish again to rewrite it. {problems[0]}")
    return cast(Index, document)


def audit_index(tree: Tree, packs: list[Pack], key: PublicKey | None, *, whole: bool) -> list[Finding]:
    """Whether the index is signed and describes `packs`. With `whole`, they are all that it may list."""
    try:
        index = read_index(tree)
    except BadInput as error:
        return [Finding("fault", "index", INDEX, "a valid index", str(error))]
    except (CouldNotFinish, OSError) as error:
        return [Finding("unchecked", "index", INDEX, "a valid index", str(error))]
    if not index:
        return [Finding("fault", "signature", INDEX, "a signed index", "none of npupack's")] if key else []
    findings = key.findings(tree, INDEX, tree.read(INDEX)) if key else []
    listed = {entry["name"]: entry for entry in index["packs"]}
    for pack in packs:
        findings += _against_entry(pack, listed.pop(pack.name, None))
    if whole:
        wanted = f"the manifest that {INDEX} lists"
        findings += [
            Finding("fault", "stale", f"{name}/{MANIFEST}", wanted, "no such file") for name in listed
        ]
        findings += compare(tree, index["files"])
    return findings


def _against_entry(pack: Pack, entry: dict[str, Any] | None) -> Iterator[Finding]:
    path = pack.folder + MANIFEST
    if pack.problem or not (entry or pack.manifest):
        return
    found = describe_bytes(path, pack.data)["sha256"]
    if not entry:
        yield Finding("fault", "stale", path, f"a pack that {INDEX} lists", "one that it does not list")
    elif entry["manifest"]["sha256"] != found:
        yield Finding("fault", "stale", path, f"{entry['manifest']['sha256']}, as {INDEX} lists", found)
    elif not pack.manifest or not _covers(entry, describe_pack(pack)):
        yield Finding("fault", "index", INDEX, f"what {path} says", f"other facts about {pack.name}")


def _covers(found: object, wanted: object) -> bool:
    """Equal, but for fields that a later release may add. A further chip is not such a field."""
    if not (isinstance(found, dict) and isinstance(wanted, dict)):
        return found == wanted
    same_chips = found.get("chips", {}).keys() == wanted.get("chips", {}).keys()
    return same_chips and all(_covers(found.get(key), value) for key, value in wanted.items())
