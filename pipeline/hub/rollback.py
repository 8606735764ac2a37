"""Take a release back: restore the packs of an earlier state, or remove a pack or some of its chips."""

from collections.abc import Collection

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.hub.gather import require_attached, require_whole
from pipeline.hub.plan import (
    ReleasePlan,
    Say,
    attached_files,
    published_index,
    published_packs,
    require_names,
    signatures_of,
)
from pipeline.hub.promises import comparable, protect_phones
from pipeline.hub.release import MakePlan, Release, Store, published_notices, release, update_notices
from pipeline.hub.served import Stored
from pipeline.pack.discover import Pack
from pipeline.pack.manifest import MANIFEST, dump_manifest
from pipeline.pack.notices import NOTICES, render_notices
from pipeline.pack.signature import SIG

FAULTY = "Nothing was rolled back, since that release has faults."


def rollback(store: Store, revision: str, names: Collection[str], say: Say) -> Release:
    """Make the named packs, or else all packs and attached files, those of `revision`."""
    target, options = store.open(revision), store.options
    wanted, index = published_packs(target), published_index(target, [])
    if not wanted:
        raise BadInput(
            f"{options.repo}@{revision} holds no pack, so it is not a release. Name another commit."
        )
    require_names(names, wanted, f"{options.repo}@{revision}", "`npupack unpublish` removes a pack.")

    def make_plan(tree: Stored) -> ReleasePlan:
        plan = ReleasePlan(tree, " ".join(["Roll back", *names, "to", target.commit or revision]), target)
        for name in sorted(names or plan.before | wanted):
            _restore_pack(plan, name, wanted.get(name), store)
        restored = [wanted[name] for name in plan.audited]
        require_whole(target, restored, FAULTY, unchecked_passes=True)
        plan.offered = signatures_of(target, index, restored)
        if names:
            update_notices(plan, store)
            _mention_attached(plan, store)
        else:
            plan.attached, plan.keeps_index = attached_files(index), index is not None
            require_attached(target, plan.attached.values(), FAULTY)
            plan.copy(plan.attached)
            _restore_notices(plan, target, store)
        return plan

    return release(store, _unless_moved(make_plan, names, store), say)


def unpublish(store: Store, name: str, chips: Collection[str], say: Say) -> Release:
    """Remove a pack, or some of its chips. The last chip takes the pack with it."""
    options, seen = store.options, list[Stored]()

    def make_plan(tree: Stored) -> ReleasePlan:
        plan = ReleasePlan(tree, " ".join(["Unpublish", name, *chips]))
        seen.append(tree)
        pack = plan.before.get(name)
        present = set(pack.manifest["chips"]) if pack and pack.manifest else set()
        if len(seen) == 1:  # After a lost reply, it is rightly gone.
            require_names([name], plan.before, options.repo)
            if pack and not pack.manifest and (chips or not options.replace_foreign):
                raise BadInput(
                    f"{name} in {options.repo} has no readable manifest of npupack's. To remove its whole "
                    "folder, pass --replace-foreign and no --chip."
                )
            if absent := sorted(set(chips) - present):
                raise BadInput(f"{name} has no {absent[0]}. Choose from: {', '.join(sorted(present))}.")
        if pack and pack.manifest and chips and (left := present - set(chips)):
            plan.deletions |= {path for chip in chips for path in tree.files(f"{name}/{chip}/")}
            entries = {chip: pack.manifest["chips"][chip] for chip in left}
            plan.set_manifest(name, dump_manifest({**pack.manifest, "chips": entries}))
        else:
            plan.remove_pack(name)
        update_notices(plan, store)
        _mention_attached(plan, store)
        return plan

    return release(store, _unless_moved(make_plan, [name], store), say)


def _unless_moved(make_plan: MakePlan, names: Collection[str], store: Store) -> MakePlan:
    """Planning again must not undo, unseen, what someone published meanwhile to the packs in question."""
    plans: list[ReleasePlan] = []

    def guarded(tree: Stored) -> ReleasePlan:
        plans.append(plan := make_plan(tree))
        touched = not names or any(plan.before.get(name) != plans[0].before.get(name) for name in names)
        if len(plans) > 1 and touched and not plan.is_empty:
            raise CouldNotFinish(
                f"{store.options.repo}@{store.options.branch} moved to {tree.commit} meanwhile, and this "
                "would undo that commit too. Look at it with --dry-run, then run again."
            )
        return plan

    return guarded


def _mention_attached(plan: ReleasePlan, store: Store) -> None:
    staying = plan.attached.keys() - {*store.options.attach, *store.options.detach}
    if staying and not plan.is_empty:
        plan.warnings.append(
            f"The attached {', '.join(sorted(staying))} stays as it is. If it names these packs, --attach "
            "a new one."
        )


def _restore_pack(plan: ReleasePlan, name: str, then: Pack | None, store: Store) -> None:
    tree, target, now, folder = plan.parent, plan.origin, plan.before.get(name), f"{name}/"
    assert target is not None
    if _is_foreign(now, then) and not store.options.replace_foreign:
        if tree.fingerprints(tree.files(folder)) != target.fingerprints(target.files(folder)):
            plan.warnings.append(f"{name} is another tool's pack and stays as it is. See --replace-foreign.")
        return
    if not then:
        plan.remove_pack(name)
        return
    if now and now.manifest and then.manifest:
        protect_phones(
            comparable(tree, now, then.manifest), comparable(target, then, now.manifest), store.options
        )
    # The signature of a manifest of npupack's is the seal's to decide.
    apart = {folder + MANIFEST + SIG} if then.manifest and not (now and now.foreign) else set()
    files = set(target.files(folder)) - ({folder + MANIFEST + SIG} if then.manifest else set())
    plan.copy(files)
    plan.deletions |= set(tree.files(folder)) - files - apart
    plan.after[name] = then
    plan.audited.append(name)
    plan.vouched.add(name)


def _is_foreign(now: Pack | None, then: Pack | None) -> bool:
    """A pack with no readable manifest is npupack's to repair only if it was npupack's before."""
    if now and now.manifest:
        return False
    return bool(now and now.foreign) or not (then and then.manifest)


def _restore_notices(plan: ReleasePlan, target: Stored, store: Store) -> None:
    """A notice that only npupack changed since goes back exactly. Any other keeps what people wrote."""

    def render(packs: dict[str, Pack], old: dict[str, bytes], replace: bool = False) -> dict[str, bytes]:
        manifests = [pack.manifest for pack in packs.values() if pack.manifest]
        others = len(manifests) < len(packs)
        return render_notices(manifests, old, other_packs=others, replace_foreign=replace, repo=store.address)

    now, then = published_notices(plan.parent), published_notices(target)
    generated = [render(plan.before, then), render(plan.before, then, replace=True)]
    merged = render(plan.after, now)
    for name in NOTICES:
        if now.get(name) == then.get(name):
            continue
        if (
            store.options.replace_foreign
            or name not in now
            or now[name] in (each.get(name) for each in generated)
        ):
            (plan.copies if name in then else plan.deletions).add(name)
        elif name in merged:
            plan.write({name: merged[name]})
