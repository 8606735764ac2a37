"""Publish packs: what must change in a repository for it to hold them beside what it has."""

from collections.abc import Callable
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.hashing import FileEntry
from pipeline.hub.client import matches
from pipeline.hub.gather import Gathered, gather
from pipeline.hub.plan import Options, Plan, Upload, protect_phones, published_notices, published_packs
from pipeline.hub.release import Release, release
from pipeline.hub.tree import HubTree
from pipeline.pack.discover import Pack
from pipeline.pack.manifest import CPU, MANIFEST, Manifest, dump_manifest, merge
from pipeline.pack.notices import CARD, NOTICES, render_notices


def publish(folders: list[Path], options: Options, say: Callable[[str], None]) -> Release:
    """Audit and merge the folders, and commit what the repository lacks."""
    say(f"Auditing {', '.join(map(str, folders))}.")
    gathered = gather(folders)
    return release(options, lambda tree: plan_publish(tree, gathered, options), say)


def plan_publish(tree: HubTree, gathered: Gathered, options: Options) -> Plan:
    """The commit that adds the gathered packs to `tree`."""
    names = sorted(gathered.manifests)
    title = "; ".join(f"{name} ({', '.join(sorted(gathered.manifests[name]['chips']))})" for name in names)
    plan = Plan(tree, f"Publish {title}" if len(title) < 150 else f"Publish {len(names)} packs", names)
    published = published_packs(tree)
    manifests = [_add_pack(plan, gathered, name, published.pop(name, None), options) for name in names]
    manifests += [pack.manifest for pack in published.values() if pack.manifest]

    old = ({CARD: gathered.card} if gathered.card else {}) | published_notices(tree)
    others = any(not pack.manifest for pack in published.values())
    notices = render_notices(manifests, old, other_packs=others, replace_foreign=options.replace_foreign)
    plan.write(notices)
    plan.warnings += gathered.warnings
    plan.warnings += [
        f"{name} is hand-written and stays as it is, so it may not cover these packs. See --replace-foreign."
        for name in NOTICES
        if name not in notices
    ]
    plan.warnings += [
        f"The notices leave out {name}, whose manifest cannot be read: {pack.problem.found}"
        for name, pack in published.items()
        if pack.problem
    ]
    return plan


def _add_pack(plan: Plan, gathered: Gathered, name: str, old: Pack | None, options: Options) -> Manifest:
    """Plans one pack, and returns its manifest as it will be."""
    tree, new, folder = plan.parent, gathered.manifests[name], f"{name}/"
    merged, replaced = new, [folder]
    if old and old.manifest:
        protect_phones(old.manifest, new, options)
        merged, replaced = merge(old.manifest, new), [f"{folder}{part}/" for part in (*new["chips"], CPU)]
    elif old and old.problem and old.problem.kind != "missing":
        raise BadInput(
            f"{options.repo}: {old.problem.found} What phones rely on in {name} is unknown, so it stays "
            "as it is. `npupack rollback` restores a release from before that."
        )
    elif tree.files(folder) and not options.replace_foreign:
        raise BadInput(
            f"{name} in {options.repo} was not published by npupack, and installed apps may read its "
            "manifest. Use another pack name, or pass --replace-foreign to replace the whole folder, every "
            "chip included."
        )
    entries = Pack(folder, new).entries()
    for entry in _lacking(tree, entries, gathered.files, old.entries() if old else []):
        plan.uploads[entry["path"]] = Upload(gathered.files[entry["path"]], entry["size"], entry["sha256"])
    plan.write({folder + MANIFEST: dump_manifest(merged)})
    kept = {folder + MANIFEST, *(entry["path"] for entry in entries)}
    plan.deletions += [path for part in replaced for path in tree.files(part) if path not in kept]
    return merged


def _lacking(
    tree: HubTree, entries: list[FileEntry], files: dict[str, Path], listed: list[FileEntry]
) -> list[FileEntry]:
    """The entries that the Hub does not hold. Where it gives no hash, the published manifest decides."""
    present = [entry["path"] for entry in entries if tree.size(entry["path"]) == entry["size"]]
    hashes = tree.hashes([path for path in present if tree.listing[path].large])

    def is_there(entry: FileEntry) -> bool:
        path = entry["path"]
        if path not in hashes:
            return path in present and bool(matches(files[path], tree.listing[path]))
        return hashes[path] == entry["sha256"] if isinstance(hashes[path], str) else entry in listed

    return [entry for entry in entries if not is_there(entry)]
