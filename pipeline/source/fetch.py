"""Download a model's files at one commit into the Hub client's cache, and hold each to the Hub's hash."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, get_session, hf_hub_download

from pipeline.errors import CouldNotFinish
from pipeline.files.hashing import FileEntry, describe_files
from pipeline.hub.client import NotOnHub, RemoteFile, ask, hub_errors, list_tree, matches, resolve_revision
from pipeline.mnn.configs import require_file
from pipeline.source.selection import CARD, select_files
from pipeline.wording import format_size

PATIENCE = 5.0


class Snapshot:
    """A repository at one commit. The cached copies of the `damaged` files are not used."""

    def __init__(self, repo: str, revision: str | None, damaged: Collection[str] = ()) -> None:
        self.repo, self.damaged = repo, set(damaged)
        self.commit = resolve_revision(repo, revision)
        self.tree: dict[str, RemoteFile] = list_tree(repo, self.commit)

    def fetch(self, name: str) -> Path:
        """One file. The client checks only sizes, so a damaged copy in its cache is replaced, once."""
        for again in (name in self.damaged, True):
            with hub_errors(self.repo):
                path = Path(hf_hub_download(self.repo, name, revision=self.commit, force_download=again))
            if matches(path, self.tree[name]) is not False:
                self.damaged.discard(name)
                return path.absolute()
        raise CouldNotFinish(f"{self.repo}: {name} arrived with another hash than the Hub lists. Try again.")

    def select(self, pinned: Collection[str], layout: str) -> tuple[str, list[str]]:
        """The kind of model and the files that a build reads, without fetching its weights."""
        return select_files(str(self), self.tree, self.fetch, pinned, layout)

    def card(self) -> Path | None:
        return self.fetch(CARD) if CARD in self.tree else None

    def __str__(self) -> str:
        return f"{self.repo}@{self.commit[:8]}"


def fetch_model(
    repo: str,
    revision: str | None,
    pinned: Collection[str],
    say: Callable[[str], None],
    damaged: Collection[str],
    layout: str,
) -> tuple[str, Path, str, list[FileEntry]]:
    """The full commit id, the local folder, the kind of model, and its files. The card lies beside them."""
    with _offering_a_local_copy(repo):
        snapshot = Snapshot(repo, revision, damaged)
        kind, names = snapshot.select(pinned, layout)
        say(f"Fetching {snapshot} ({format_size(sum(snapshot.tree[name].size for name in names))})")
        paths = [require_file(snapshot.fetch(name)) for name in names]
        snapshot.card()
    folder = paths[0].parents[names[0].count("/")]
    return snapshot.commit, folder, kind, describe_files(folder, names)


def require_answer(repo: str) -> None:
    """One try with a short wait, for work that can go on without the Hub. The client retries for 23 s."""
    url = f"{constants.ENDPOINT}/api/models/{repo}/revision/main"
    ask(repo, lambda: get_session().get(url), PATIENCE)


@contextmanager
def _offering_a_local_copy(repo: str) -> Iterator[None]:
    try:
        yield
    except (CouldNotFinish, NotOnHub) as error:
        raise type(error)(
            f"{error}\nIf you have a copy of {repo}, build from it with --source DIR (with make: SOURCE=DIR)."
        ) from None
