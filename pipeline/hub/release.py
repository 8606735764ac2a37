"""Carry out a plan on any kind of repository, audit the result, and report."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from pipeline.errors import NpupackError
from pipeline.hub.plan import ReleaseOptions, ReleasePlan, Say
from pipeline.hub.seal import seal
from pipeline.hub.served import Stored
from pipeline.pack.audit import audit_tree
from pipeline.pack.card import require_valid_metadata
from pipeline.pack.diff import Diff
from pipeline.pack.discover import read_pack
from pipeline.pack.findings import AuditReport, unreachable
from pipeline.pack.manifest import MANIFEST
from pipeline.pack.notices import CARD, NOTICES, render_notices
from pipeline.pack.signature import SIG
from pipeline.pack.tree import INDEX, Tree
from pipeline.wording import format_size, printable

MakePlan = Callable[[Stored], ReleasePlan]
SYNC_ORDER = (
    "To mirror it, upload in this order, so that nothing names a file that has not arrived:",
    "  1. everything but the manifests and the index",
    f"  2. each {MANIFEST} and its {SIG}",
    f"  3. {INDEX} and its {SIG}",
    "Then delete on the mirror what the folder no longer has, and run `npupack audit` on its address.",
)


class Store(Protocol):
    """A repository that npupack writes to. `address` is what the model card tells people to pull from."""

    options: ReleaseOptions
    address: str

    def open(self, revision: str | None) -> Stored:
        """Another state of the repository, or with None the present one."""

    def branch_point(self, head: Stored, branch: Stored) -> Stored | None:
        """The last state that the two have in common, if that is known."""

    def apply(self, make_plan: MakePlan, say: Say) -> tuple[ReleasePlan, str | None]:
        """Plan against the present state and, unless it is a dry run, change it. Returns the new commit."""


@dataclass(frozen=True)
class Release:
    """What `publish`, `rollback`, `promote` or `unpublish` did, or in a dry run would do.

    `commit` is the branch's head afterwards. A folder has no branch and no commits. `uploads` are in the
    order in which a mirror should get them.
    """

    repo: str
    branch: str | None
    dry_run: bool
    parent: str | None
    commit: str | None
    diff: Diff
    uploads: dict[str, int] = field(default_factory=dict)
    restores: list[str] = field(default_factory=list)
    deletions: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    audit: AuditReport | None = None

    @property
    def changed(self) -> bool:
        return bool(self.uploads or self.restores or self.deletions)

    @property
    def exit_status(self) -> int:
        """That of the audit of the result."""
        return self.audit.exit_status if self.audit else 0

    def as_json(self) -> dict[str, Any]:
        """The outcome for scripts."""
        return {
            **vars(self),
            "changed": self.changed,
            "uploads": [{"path": path, "size": size} for path, size in self.uploads.items()],
            "diff": self.diff.as_json(),
            "audit": self.audit.as_json() if self.audit else None,
        }

    def as_text(self) -> str:
        """The outcome for people. Only a dry run lists every file."""
        place = f"{self.repo}@{self.branch}" if self.branch else self.repo
        lines = self.diff.as_text().splitlines() if self.changed else []
        if self.dry_run:
            lines += [f"upload   {path} ({format_size(size)})" for path, size in self.uploads.items()]
            lines += [f"restore  {path}" for path in self.restores]
        lines += [f"delete   {path}" for path in self.deletions]
        lines += [f"WARNING {warning}" for warning in self.warnings]
        at = f" at {self.parent}" if self.parent else ""
        if not self.changed:
            lines.append(f"Nothing to change: {place} is up to date{at}.")
        elif self.dry_run:
            lines.append(f"Dry run: {place} stays{at or ' as it is'}.")
        elif self.commit:
            lines.append(f"Committed {self.commit} to {place}. The release before it is {self.parent}.")
        else:
            lines += [f"Wrote the release to {place}.", *SYNC_ORDER]
        return "\n".join([*map(printable, lines), *([self.audit.as_text()] if self.audit else [])])


def release(store: Store, make_plan: MakePlan, say: Say) -> Release:
    """`make_plan` settles the packs and the notices. It is called again if someone else commits first."""
    options = store.options

    def sealed(tree: Stored) -> ReleasePlan:
        plan = seal(make_plan(tree), options)
        if CARD in plan.uploads and isinstance(card := plan.uploads[CARD].content, bytes):
            require_valid_metadata(card, options.repo)
        return plan

    plan, commit = store.apply(sealed, say)
    return Release(
        options.repo,
        options.branch if plan.parent.commit else None,
        options.dry_run,
        plan.parent.commit,
        commit,
        plan.diff,
        {path: plan.uploads[path].size for path in sorted(plan.uploads, key=sync_rank)},
        sorted(plan.copies, key=sync_rank),
        sorted(plan.deletions),
        plan.warnings,
        None if options.dry_run else _audit(store, plan, commit),
    )


def sync_rank(path: str) -> tuple[int, str]:
    """Files come before the manifests that name them, and those before the index."""
    name = path.removesuffix(SIG)
    return 2 if name == INDEX else 1 if name.endswith(f"/{MANIFEST}") else 0, path


def published_notices(tree: Tree) -> dict[str, bytes]:
    tree.prefetch(NOTICES)
    return {name: tree.read(name) for name in NOTICES if tree.size(name) is not None}


def update_notices(plan: ReleasePlan, store: Store, card: bytes | None = None) -> None:
    """Make the notices describe the packs that the repository will hold. `card` is for one that has none."""
    manifests = [pack.manifest for pack in plan.after.values() if pack.manifest]
    old = ({CARD: card} if card else {}) | published_notices(plan.parent)
    others, replace = len(manifests) < len(plan.after), store.options.replace_foreign
    notices = render_notices(manifests, old, other_packs=others, replace_foreign=replace, repo=store.address)
    plan.write({name: data for name, data in notices.items() if data})
    plan.deletions |= {name for name, data in notices.items() if old.get(name) and not data}
    plan.warnings += [
        f"{name} is hand-written and stays as it is, so it may not cover these packs. See --replace-foreign."
        for name in NOTICES
        if manifests and name not in notices
    ]
    plan.warnings += [
        f"The index and the notices leave out {name}, whose manifest cannot be read: {pack.problem.found}"
        for name, pack in plan.after.items()
        if pack.problem
    ]


def _audit(store: Store, plan: ReleasePlan, commit: str | None) -> AuditReport | None:
    """The packs of this release and the index, as the repository has them. None if it only removed packs."""
    if not plan.audited:
        return None
    key = store.options.key
    try:
        tree = plan.parent if plan.is_empty else store.open(commit)
        tree.prefetch([f"{name}/{MANIFEST}" for name in plan.audited])
        packs = [read_pack(tree, f"{name}/") for name in plan.audited]
        report = audit_tree(tree, packs, whole=False, key=key.public if key else None)
    except NpupackError as error:
        report = unreachable(store.options.repo, error)
    report.commit = commit
    return report
