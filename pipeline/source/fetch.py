"""Download a model's files at one commit into the Hub client's cache, and hold each to the Hub's hash."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download

from pipeline.errors import CouldNotFinish
from pipeline.hashing import FileEntry, describe_files
from pipeline.hub.client import NotOnHub, RemoteFile, hub_errors, list_tree, matches, resolve_revision
from pipeline.source.selection import select_files
from pipeline.units import format_size


class Snapshot:
    """A repository at one commit."""

    def __init__(self, repo: str, revision: str | None) -> None:
        self.repo = repo
        self.commit = resolve_revision(repo, revision)
        self.tree: dict[str, RemoteFile] = list_tree(repo, self.commit)

    def fetch(self, name: str) -> Path:
        """One file. The client checks only sizes, so a damaged copy in its cache is replaced, once."""
        for again in (False, True):
            with hub_errors(self.repo):
                path = Path(hf_hub_download(self.repo, name, revision=self.commit, force_download=again))
            if matches(path, self.tree[name]) is not False:
                return path.absolute()
        raise CouldNotFinish(f"{self.repo}: {name} arrived with another hash than the Hub lists. Try again.")

    def select(self, pinned: Collection[str] = ()) -> tuple[str, list[str]]:
        """The kind of model and the files that a build reads, without fetching its weights."""
        return select_files(f"{self.repo}@{self.commit[:8]}", self.tree, self.fetch, pinned)


def fetch_model(
    repo: str, revision: str | None, pinned: Collection[str], say: Callable[[str], None]
) -> tuple[str, Path, str, list[FileEntry]]:
    """The full commit id, the local folder, the kind of model, and its files."""
    with _offering_a_local_copy(repo):
        snapshot = Snapshot(repo, revision)
        kind, names = snapshot.select(pinned)
        say(
            f"Fetching {repo}@{snapshot.commit[:8]} "
            f"({format_size(sum(snapshot.tree[n].size for n in names))})"
        )
        paths = [snapshot.fetch(name) for name in names]
    folder = paths[0].parents[names[0].count("/")]
    return snapshot.commit, folder, kind, describe_files(folder, names)


@contextmanager
def _offering_a_local_copy(repo: str) -> Iterator[None]:
    try:
        yield
    except (CouldNotFinish, NotOnHub) as error:
        raise type(error)(
            f"{error}\nIf you have a copy of {repo}, build from it with --source DIR (with make: SOURCE=DIR)."
        ) from None
