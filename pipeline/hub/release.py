"""Make a plan one commit, guarded by its parent, and audit what the Hub then holds."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from time import sleep
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationCopy, CommitOperationDelete, HfApi
from huggingface_hub._commit_api import CommitOperation

from pipeline.errors import BadInput, CouldNotFinish, NpupackError
from pipeline.hub.audit import unreachable
from pipeline.hub.client import NotOnHub, Refused, ask, hub_errors, resolve_revision
from pipeline.hub.plan import Options, Plan
from pipeline.hub.tree import HubTree
from pipeline.pack.audit import audit_tree
from pipeline.pack.discover import read_pack
from pipeline.pack.findings import Report
from pipeline.wording import format_size, printable

MAX_RACES = 20
MAX_FAILURES = 5


@dataclass
class Release:
    """What happened. `commit` is the branch's head afterwards, and None in a dry run."""

    options: Options
    plan: Plan
    commit: str | None = None
    audit: Report | None = None

    def as_json(self) -> dict[str, Any]:
        """The outcome for scripts."""
        return {
            "repo": self.options.repo,
            "branch": self.options.branch,
            "dry_run": self.options.dry_run,
            "changed": not self.plan.is_empty,
            "parent": self.plan.parent.commit,
            "commit": self.commit,
            "uploads": [
                {"path": path, "size": each.size} for path, each in sorted(self.plan.uploads.items())
            ],
            "restores": sorted(self.plan.copies),
            "deletions": sorted(self.plan.deletions),
            "warnings": self.plan.warnings,
            "audit": self.audit.as_json() if self.audit else None,
        }

    def as_text(self) -> str:
        """The outcome for people."""
        plan, place = self.plan, f"{self.options.repo}@{self.options.branch}"
        lines = [f"upload   {path} ({format_size(each.size)})" for path, each in sorted(plan.uploads.items())]
        lines += [f"restore  {path}" for path in sorted(plan.copies)]
        lines += [f"delete   {path}" for path in sorted(plan.deletions)]
        lines += [f"WARNING {warning}" for warning in plan.warnings]
        if plan.is_empty:
            lines.append(f"Nothing to change: {place} is up to date at {plan.parent.commit}.")
        elif self.commit:
            lines.append(
                f"Committed {self.commit} to {place}. The release before it is {plan.parent.commit}."
            )
        else:
            lines.append(f"Dry run: {place} stays at {plan.parent.commit}.")
        return "\n".join([*map(printable, lines), *([self.audit.as_text()] if self.audit else [])])


def release(options: Options, make_plan: Callable[[HubTree], Plan], say: Callable[[str], None]) -> Release:
    """Plan against the branch's head and commit. After any failed commit, look again before trying again."""
    head, exists = _head(options)
    plan = make_plan(HubTree(options.repo, head, deep=options.deep))
    if options.dry_run:
        return Release(options, plan)
    if not exists:
        ask(
            options.repo,
            lambda: HfApi().create_branch(options.repo, branch=options.branch, revision=head, exist_ok=True),
        )
    races = failures = 0
    while not plan.is_empty:
        operations = _upload(plan, options, say)
        try:
            head = _commit(plan, operations, options)
            break
        except Refused:
            raise
        except (CouldNotFinish, NotOnHub) as error:
            failure = error
        sleep(random.uniform(0.5, 1) * 2**failures)
        tree = _look_again(options, failure)
        head = tree.commit
        if head == plan.parent.commit:
            failures += 1
            say(f"The commit did not go through. {failure}")
        else:
            races += 1
            replanned = make_plan(tree)
            if replanned.is_empty:
                say("The commit's reply was lost or refused, and the branch holds the release.")
                break
            say(f"Someone else committed to {options.branch} first; merging again.")
            plan = replanned
        if failures == MAX_FAILURES or races == MAX_RACES:
            raise CouldNotFinish(f"{failure} The release is not on {options.branch}; running again is safe.")
    return Release(options, plan, head, _audit(plan, head, options))


def _head(options: Options) -> tuple[str, bool]:
    """The commit to build on, and whether the branch exists. A new branch starts from main."""
    try:
        return resolve_revision(options.repo, options.branch), True
    except NotOnHub:
        try:
            return resolve_revision(options.repo, None), False
        except NotOnHub as error:
            raise NotOnHub(f"{error} If it is new, first run `hf repos create {options.repo}`.") from None


def _look_again(options: Options, failure: NpupackError) -> HubTree:
    try:
        return HubTree(options.repo, resolve_revision(options.repo, options.branch), deep=options.deep)
    except NpupackError:
        raise CouldNotFinish(
            f"{failure} Whether the commit went through is unknown: {options.branch} holds the old "
            "release or the new one, whole, and running again is safe."
        ) from None


def _upload(plan: Plan, options: Options, say: Callable[[str], None]) -> list[CommitOperation]:
    """Send the large files, which nobody sees until a commit names them."""
    if plan.uploads:
        size = format_size(sum(upload.size for upload in plan.uploads.values()))
        say(f"Sending {len(plan.uploads)} files ({size}) to {options.repo}.")
    with hub_errors(options.repo):
        additions = [CommitOperationAdd(path, upload.content) for path, upload in plan.uploads.items()]
        HfApi().preupload_lfs_files(options.repo, additions, revision=options.branch, free_memory=False)
    if ignored := [addition.path_in_repo for addition in additions if addition._should_ignore]:
        raise BadInput(
            f"The .gitignore of {options.repo} would drop {', '.join(ignored)} from the commit. "
            "Nothing was committed. Remove that rule and run again."
        )
    for addition, upload in zip(additions, plan.uploads.values(), strict=True):
        if addition.upload_info.sha256.hex() != upload.sha256:
            raise BadInput(f"{upload.content!s} changed after its audit. Let the build finish and run again.")
    return [
        *additions,
        *(CommitOperationCopy(path, path, src_revision=plan.copy_from) for path in plan.copies),
        *(CommitOperationDelete(path, is_folder=False) for path in plan.deletions),
    ]


def _commit(plan: Plan, operations: list[CommitOperation], options: Options) -> str:
    with hub_errors(options.repo):
        return (
            HfApi()
            .create_commit(
                options.repo,
                operations,
                commit_message=plan.title,
                revision=options.branch,
                parent_commit=plan.parent.commit,
            )
            .oid
        )


def _audit(plan: Plan, commit: str, options: Options) -> Report | None:
    """The packs of this release, as the Hub lists them. None if it only removed packs."""
    if not plan.packs:
        return None
    try:
        tree = plan.parent if plan.is_empty else HubTree(options.repo, commit, deep=options.deep)
        report = audit_tree(tree, [read_pack(tree, f"{name}/") for name in plan.packs], options.repo)
    except NpupackError as error:
        report = unreachable(options.repo, error)
    report.commit = commit
    return report
