"""Restore the packs of an earlier commit, in one new commit that uploads no binary."""

from collections.abc import Callable

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.hub.client import resolve_revision
from pipeline.hub.plan import Options, Plan, protect_phones, published_notices, published_packs
from pipeline.hub.release import Release, release
from pipeline.hub.tree import HubTree
from pipeline.pack.audit import audit_tree
from pipeline.pack.discover import Pack
from pipeline.pack.notices import NOTICES, render_notices


def rollback(revision: str, options: Options, say: Callable[[str], None]) -> Release:
    """Make the branch's packs those of `revision`."""
    target = HubTree(options.repo, resolve_revision(options.repo, revision), deep=options.deep)
    wanted = published_packs(target)
    if not wanted:
        raise BadInput(
            f"{options.repo}@{revision} holds no pack, so it is not a release. Name another commit."
        )
    plans: list[Plan] = []

    def make_plan(tree: HubTree) -> Plan:
        plans.append(plan := plan_rollback(tree, target, wanted, options))
        if len(plans) > 1 and not plan.is_empty:
            raise CouldNotFinish(
                f"{options.repo}@{options.branch} moved to {tree.commit} during the rollback, which would "
                "undo that commit too. Look at it with --dry-run, then run again."
            )
        return plan

    return release(options, make_plan, say)


def plan_rollback(tree: HubTree, target: HubTree, wanted: dict[str, Pack], options: Options) -> Plan:
    """The commit that gives `tree` the packs that `target` has. Files outside packs and notices stay."""
    plan = Plan(tree, f"Roll back to {target.commit}", copy_from=target.commit)
    current, after = published_packs(tree), dict(wanted)
    for name in sorted(current | wanted):
        now, then, folder = current.get(name), wanted.get(name), f"{name}/"
        copies = [path for path in target.files(folder) if tree.listing.get(path) != target.listing[path]]
        deletions = [path for path in tree.files(folder) if path not in target.listing]
        if _is_foreign(now, then) and not options.replace_foreign:
            after = {**after, name: now} if now else {key: pack for key, pack in after.items() if key != name}
            if copies or deletions:
                plan.warnings.append(
                    f"{name} is another tool's pack and stays as it is. See --replace-foreign."
                )
            continue
        if now and now.manifest and then and then.manifest:
            protect_phones(now.manifest, then.manifest, options)
        plan.copies += copies
        plan.deletions += deletions
        plan.packs += [name] if then else []
    if plan.packs:
        report = audit_tree(target, [wanted[name] for name in plan.packs], options.repo)
        report.commit = target.commit
        if report.status == "failed":
            report.require_pass("Nothing was rolled back, since that release has faults.")
    _restore_notices(plan, target, list(current.values()), list(after.values()), options)
    return plan


def _is_foreign(now: Pack | None, then: Pack | None) -> bool:
    """A pack with no readable manifest is npupack's to repair only if it was npupack's before."""
    if now and now.manifest:
        return False
    return bool(now and now.foreign) or not (then and then.manifest)


def _restore_notices(
    plan: Plan, target: HubTree, before: list[Pack], after: list[Pack], options: Options
) -> None:
    """A notice that only npupack changed since goes back exactly. Any other keeps what people wrote."""

    def render(packs: list[Pack], old: dict[str, bytes], replace_foreign: bool = False) -> dict[str, bytes]:
        manifests = [pack.manifest for pack in packs if pack.manifest]
        others = len(manifests) < len(packs)
        return render_notices(manifests, old, other_packs=others, replace_foreign=replace_foreign)

    now, then = published_notices(plan.parent), published_notices(target)
    generated = [render(before, then), render(before, then, replace_foreign=True)]
    merged = render(after, now)
    for name in NOTICES:
        if now.get(name) == then.get(name):
            continue
        if options.replace_foreign or name not in now or now[name] in (each.get(name) for each in generated):
            (plan.copies if name in then else plan.deletions).append(name)
        elif name in merged:
            plan.write({name: merged[name]})
