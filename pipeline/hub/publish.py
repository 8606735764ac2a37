"""Add packs to a repository, beside what it has: from local folders, or from another branch."""

from collections.abc import Collection
from functools import cache
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.hashing import FileEntry
from pipeline.hub.gather import gather, pairable, require_attached, require_proof, require_whole
from pipeline.hub.plan import (
    ReleaseOptions,
    ReleasePlan,
    Say,
    attached_files,
    published_index,
    published_packs,
    require_names,
    signatures_of,
)
from pipeline.hub.promises import comparable, protect_phones
from pipeline.hub.release import Release, Store, release, update_notices
from pipeline.hub.served import NewFile, Stored
from pipeline.pack.discover import Pack
from pipeline.pack.manifest import CPU, MANIFEST, Manifest, dump_manifest, merge
from pipeline.pack.signature import SIG


def publish(store: Store, folders: list[Path], say: Say) -> Release:
    """Audit and merge the folders, and add what the repository lacks."""
    say(f"Auditing {', '.join(map(str, folders))}.")
    gathered = gather(folders)

    def make_plan(tree: Stored) -> ReleasePlan:
        plan = ReleasePlan(tree, _title("Publish", gathered.manifests))
        plan.offered = gathered.signatures
        plan.warnings += gathered.warnings
        for name, new in sorted(gathered.manifests.items()):
            old = plan.before.get(name)
            new = pairable(gathered, name, old.manifest) if old and old.manifest else new
            entries = _add_pack(plan, new, store.options)
            files = {e["path"]: NewFile(gathered.files[e["path"]], e["size"], e["sha256"]) for e in entries}
            plan.send(files, old.entries() if old else [])
        update_notices(plan, store, gathered.card)
        return plan

    return release(store, make_plan, say)


def promote(store: Store, branch: str, names: Collection[str], say: Say) -> Release:
    """Add the chips that changed on `branch` since it left the repository's line. No binary is uploaded."""
    origin = store.open(branch)
    staged, index = published_packs(origin), published_index(origin, [])
    require_names(names, staged, f"{branch} of {store.options.repo}")
    chosen = [pack for name, pack in staged.items() if name in names or not (names or pack.foreign)]
    if foreign := [pack.name for pack in chosen if pack.foreign]:
        raise BadInput(f"{foreign[0]} is another tool's pack, which npupack does not promote.")
    if not chosen:
        raise BadInput(
            f"{branch} of {store.options.repo} holds no pack. Name the branch that was published to."
        )

    @cache
    def audit(*names: str) -> None:
        packs = [staged[name] for name in names]
        require_whole(
            origin, packs, f"Nothing was promoted, since {branch} has faults.", unchecked_passes=True
        )

    def make_plan(tree: Stored) -> ReleasePlan:
        plan, point = ReleasePlan(tree, "", origin), store.branch_point(tree, origin)
        base = published_packs(point) if point else {}
        packs = [pack for pack in chosen if pack.name not in base or pack.data != base[pack.name].data]
        audit(*(pack.name for pack in packs))
        manifests = {pack.name: _staged_part(plan, pack, base.get(pack.name)) for pack in packs}
        plan.title = f"{_title('Promote', manifests)} from {branch}"
        plan.offered = signatures_of(origin, index, packs)
        for name, new in manifests.items():
            require_proof(new)
            plan.copy([entry["path"] for entry in _add_pack(plan, new, store.options)])
            plan.vouched |= {name} if plan.after[name].data == staged[name].data else set()
        if not names:
            earlier = attached_files(published_index(point, [])) if point else {}
            changed = {
                name: entry for name, entry in attached_files(index).items() if earlier.get(name) != entry
            }
            require_attached(origin, changed.values(), f"Nothing was promoted, since {branch} has faults.")
            plan.copy(changed)
            plan.attached |= changed
        plan.warnings += [
            f"{branch} no longer has all of {name}. A promotion removes nothing; `npupack unpublish` does."
            for name, pack in base.items()
            if name in plan.before
            and (name in names or not names)
            and _chips(pack) - _chips(staged.get(name))
        ]
        update_notices(plan, store)
        return plan

    return release(store, make_plan, say)


def _chips(pack: Pack | None) -> set[str]:
    return set(pack.manifest["chips"]) if pack and pack.manifest else set()


def _staged_part(plan: ReleasePlan, pack: Pack, base: Pack | None) -> Manifest:
    """The staged manifest, without the chips that it only inherited: those may be outdated by now."""
    assert pack.manifest is not None and plan.origin is not None
    live = plan.before.get(pack.name)
    if not (live and live.manifest):
        return pack.manifest
    manifest = comparable(plan.origin, pack, live.manifest)
    inherited = base.manifest["chips"] if base and base.manifest else {}
    chips = {chip: entry for chip, entry in manifest["chips"].items() if inherited.get(chip) != entry}
    plan.warnings += [
        f"{pack.name}/{chip} also changed here since the branch began, and the branch's build replaces it."
        for chip, entry in live.manifest["chips"].items()
        if base and chip in chips and entry not in (inherited.get(chip), chips[chip])
    ]
    return {**manifest, "chips": chips}


def _title(verb: str, manifests: dict[str, Manifest]) -> str:
    packs = "; ".join(f"{name} ({', '.join(sorted(manifests[name]['chips']))})" for name in sorted(manifests))
    return f"{verb} {packs}" if 0 < len(packs) < 150 else f"{verb} {len(manifests)} packs"


def _add_pack(plan: ReleasePlan, new: Manifest, options: ReleaseOptions) -> list[FileEntry]:
    """Plan one pack's manifest and deletions. Returns the files that the repository must have for it."""
    tree, name = plan.parent, new["pack"]
    old, folder = plan.before.get(name), f"{name}/"
    merged, replaced = new, [folder]
    if old and old.manifest:
        published = comparable(tree, old, new)
        protect_phones(published, new, options)
        merged, replaced = merge(published, new), [f"{folder}{part}/" for part in (*new["chips"], CPU)]
    elif old and old.problem and old.problem.kind != "missing":
        raise BadInput(
            f"{options.repo}: {old.problem.found} What phones rely on in {name} is unknown, so it stays "
            "as it is. `npupack rollback` restores a release from before that."
        )
    elif tree.size(name) is not None:
        raise BadInput(f"{options.repo} has a file named {name}. Use another pack name, or remove the file.")
    elif tree.files(folder) and not options.replace_foreign:
        raise BadInput(
            f"{name} in {options.repo} was not published by npupack, and installed apps may read its "
            "manifest. Use another pack name, or pass --replace-foreign to replace the whole folder, every "
            "chip included."
        )
    entries = Pack(folder, new).entries()
    kept = {folder + MANIFEST, *(entry["path"] for entry in entries)}
    kept |= {folder + MANIFEST + SIG} if old and not old.foreign else set()
    plan.deletions |= {path for part in replaced for path in tree.files(part) if path not in kept}
    plan.set_manifest(name, dump_manifest(merged))
    plan.vouched |= {name} if merged == new else set()
    return entries
