"""What an argument names: a folder, a Hub repository or an address. Each loads only the library it needs."""

import os
import re
from typing import TYPE_CHECKING

from pipeline.errors import BadInput
from pipeline.files.paths import names_a_repository, user_path
from pipeline.hub.served import FolderTree, Served
from pipeline.hub.transfer import without_secrets

if TYPE_CHECKING:
    from pipeline.hub.plan import ReleaseOptions
    from pipeline.hub.release import Store

Place = str | os.PathLike[str]


def is_address(place: Place) -> bool:
    return isinstance(place, str) and bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", place))


def shown(place: Place) -> str:
    return without_secrets(os.fspath(place)) if is_address(place) else os.fspath(place)


def on_the_hub(place: Place) -> bool:
    """Whether a place to read from is owner/repo[@revision]. A Path object is always a folder."""
    return isinstance(place, str) and not is_address(place) and names_a_repository(place)


def open_tree(place: Place, *, deep: bool = False) -> Served:
    """A place to read packs from."""
    text = os.fspath(place)
    if is_address(place):
        if not text.lower().startswith(("http://", "https://")):
            raise BadInput(
                f"{text.partition(':')[0]}:// cannot be read. Give an http(s) address, a folder or "
                "owner/repo."
            )
        from pipeline.hub.web import WebTree

        return WebTree(text)
    if on_the_hub(place):
        from pipeline.hub.client import resolve_revision, split_ref
        from pipeline.hub.tree import HubTree

        repo, revision = split_ref(text)
        return HubTree(repo, resolve_revision(repo, revision), deep=deep)
    if not text or not user_path(text).is_dir():
        hub = f", or write {text}@main for a Hub repository" if names_a_repository(f"{text}@main") else ""
        raise BadInput(f"{text!r} is not a folder. Check the path{hub}.")
    return FolderTree(user_path(text))


def repository_name(place: Place) -> str:
    """A repository to write to, with ./ before a folder's name where it could be taken for the Hub's."""
    text = os.fspath(place)
    if is_address(place):
        raise BadInput(
            f"{without_secrets(text)} cannot be written to. Use a folder (./NAME), and upload that with the "
            "host's own tool."
        )
    is_folder = not isinstance(place, str) or (
        text.count("/") != 1 and text != "" and user_path(text).is_dir()
    )
    return f"./{text}" if is_folder and not spells_a_folder(text) else text


def open_store(options: "ReleaseOptions") -> "Store":
    """owner/repo is always the Hub here, even if a clone of it lies under that name."""
    if spells_a_folder(options.repo):
        from pipeline.hub.folder import FolderStore

        return FolderStore(options)
    from pipeline.hub.client import split_ref
    from pipeline.hub.commits import HubStore

    if options.repo.partition("@")[0].count("/") != 1:
        raise BadInput(
            f"{options.repo!r} is no repository. Write owner/repo for the Hub, or ./{options.repo} for a "
            "folder."
        )
    if split_ref(options.repo)[1]:
        raise BadInput(
            f"{options.repo}: name the repository without @, and the branch to commit to with --branch."
        )
    split_ref(f"{options.repo}@{options.branch}")
    return HubStore(options)


def spells_a_folder(text: str) -> bool:
    return text.startswith((".", "/", "~"))
