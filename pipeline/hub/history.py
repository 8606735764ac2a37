"""What a repository's releases were, and how two of them differ."""

from dataclasses import asdict, dataclass
from typing import Any

from pipeline.errors import BadInput
from pipeline.hub.plan import published_index, require_arrived
from pipeline.pack.diff import Diff, diff_packs, diff_repository
from pipeline.pack.discover import find_packs
from pipeline.pack.manifest import MANIFEST
from pipeline.pack.tree import Tree, label
from pipeline.wording import printable


@dataclass(frozen=True)
class LogEntry:
    """One commit. The `message` of one that npupack made says what changed for phones."""

    commit: str
    date: str
    authors: list[str]
    title: str
    message: str


@dataclass(frozen=True)
class Log:
    """The commits of a branch, newest first."""

    repo: str
    commits: list[LogEntry]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def as_text(self) -> str:
        lines = []
        for entry in self.commits:
            authors = f" ({', '.join(entry.authors)})" if entry.authors else ""
            lines.append(f"{entry.commit[:8]}  {entry.date[:16].replace('T', ' ')}  {entry.title}{authors}")
            lines += [f"    {line}" for line in entry.message.splitlines() if line.strip()]
        return "\n".join(map(printable, lines))


def read_log(ref: str, limit: int | None) -> Log:
    from pipeline.hub.client import list_commits, resolve_revision, split_ref

    repo, revision = split_ref(ref)
    commits = list_commits(repo, resolve_revision(repo, revision))[:limit]
    return Log(
        repo,
        [
            LogEntry(c.commit_id, c.created_at.isoformat(), c.authors, c.title, c.message or "")
            for c in commits
        ],
    )


def diff_trees(old: Tree, new: Tree) -> Diff:
    """One pack's folder is compared with the pack of its name, or with another single pack of any name."""
    before, after = ({pack.name: pack for pack in require_arrived(find_packs(tree))} for tree in (old, new))
    indexes = [published_index(tree, []) for tree in (old, new)]
    for tree, packs, index in zip((old, new), (before, after), indexes, strict=True):
        # A Hub repository's first commit is rightly empty. An empty folder is more likely a wrong path.
        if not (packs or index or tree.commit):
            raise BadInput(f"{tree.name} has no {MANIFEST}, at its top or one folder down. Check the path.")
    single = [name for packs in (before, after) for name, pack in packs.items() if not pack.folder]
    if len(single) == 2:
        before = {single[1]: before[single[0]]}
    elif single:
        before, after = ({name: packs[name] for name in single if name in packs} for packs in (before, after))
    sides = [(index["files"], index["key"]) if index else ([], None) for index in indexes]
    return Diff(label(old), label(new), diff_packs(before, after), [] if single else diff_repository(*sides))
