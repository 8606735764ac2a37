"""Reading from the Hub: the one place where its errors get their words and its calls their deadlines."""

import hashlib
import logging
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import httpx2
from huggingface_hub import (
    GitCommitInfo,
    HfApi,
    RepoFile,
    constants,
    errors,
    get_token,
    hf_hub_url,
    hf_raise_for_status,
    set_client_factory,
)
from huggingface_hub.utils import build_hf_headers, disable_progress_bars, http_backoff, http_stream_backoff

# The client exports no factory, and its own holds the hook that honours HF_HUB_OFFLINE.
from huggingface_hub.utils._http import default_client_factory

from pipeline.errors import BadInput, CouldNotFinish, NpupackError
from pipeline.files.hashing import git_blob_id, sha256_file
from pipeline.hub import transfer

T = TypeVar("T")
REPO_ID = re.compile(r"(?!.*(--|\.\.))\w([\w.-]{0,94}\w)?/\w([\w.-]{0,94}\w)?(?<!\.git)", re.ASCII)


class NotOnHub(BadInput):
    """The Hub says that the repository, revision or file does not exist."""


class Refused(CouldNotFinish):
    """The Hub answered 401 or 403."""


@dataclass(frozen=True)
class RemoteFile:
    """A file in a tree listing. The blob id of a `large` file is that of its pointer, not its content."""

    size: int
    sha256: str | None
    blob_id: str
    large: bool = False


def split_ref(text: str) -> tuple[str, str | None]:
    """The repository and the revision of `owner/repo[@revision]`."""
    repo, at, revision = text.partition("@")
    bad_revision = at and (
        not re.fullmatch(r"[^\s~^:?*\[\\]+", revision) or ".." in revision or revision == "."
    )
    if not REPO_ID.fullmatch(repo) or bad_revision or not revision.isprintable():
        raise BadInput(f"{text!r} is not a Hub repository. Write it as owner/repo or owner/repo@revision.")
    return repo, revision or None


def resolve_revision(repo: str, revision: str | None) -> str:
    """The full commit id of a branch, a tag, a commit id or its first digits. None means main."""
    name = revision or "main"
    url = f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(name, safe='')}"

    def lookup() -> str | None:
        # HfApi.repo_info never retries, and one 429 would end a release.
        response = http_backoff("GET", url, headers=build_hf_headers())
        if response.status_code == 400 or response.headers.get("X-Error-Code") == "RevisionNotFound":
            return None
        hf_raise_for_status(response)
        if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", commit := response.json()["sha"]):
            raise ValueError("it holds no commit id")
        return commit

    if commit := ask(repo, lookup):
        return commit
    found = []
    if re.fullmatch("[0-9a-f]{4,63}", name.lower()) and len(name) != 40:
        history = list_commits(repo, None)
        found = [each.commit_id for each in history if each.commit_id.startswith(name.lower())]
    if len(found) > 1:
        raise BadInput(f"{repo}@{name} is ambiguous: it begins {' and '.join(found)}. Give more digits.")
    if not found:
        raise NotOnHub(f"{repo} has no branch, tag or commit {name!r}. Check the revision.")
    return found[0]


def list_tree(repo: str, commit: str) -> dict[str, RemoteFile]:
    """Every file of a commit, by path."""
    items = ask(repo, lambda: list(HfApi().list_repo_tree(repo, revision=commit, recursive=True)))
    files = {}
    for item in items:
        if isinstance(item, RepoFile):
            # A gated repository masks its hashes with asterisks.
            sha256 = item.lfs.sha256 if item.lfs and re.fullmatch("[0-9a-f]{64}", item.lfs.sha256) else None
            files[item.path] = RemoteFile(item.size, sha256, item.blob_id, bool(item.lfs or item.xet_hash))
    return files


def matches(path: Path | bytes, remote: RemoteFile) -> bool | None:
    """Whether a local file (or its bytes) is the Hub's file. None: the Hub gives no hash that could tell."""
    if (path.stat().st_size if isinstance(path, Path) else len(path)) != remote.size:
        return False
    if remote.sha256:
        found = sha256_file(path) if isinstance(path, Path) else hashlib.sha256(path).hexdigest()
        return found == remote.sha256
    if remote.large or len(remote.blob_id) not in (40, 64):
        return None
    return git_blob_id(path, "sha1" if len(remote.blob_id) == 40 else "sha256") == remote.blob_id


def stream_file(repo: str, commit: str, path: str, size: int, start: int = 0) -> Iterator[bytes]:
    """A file's bytes, from the Hub and never from a cache. A cut transfer resumes where it stopped."""

    @contextmanager
    def respond(headers: dict[str, str]) -> Iterator[httpx2.Response]:
        url = hf_hub_url(repo, path, revision=commit)
        with http_stream_backoff("GET", url, headers=build_hf_headers() | headers) as response:
            hf_raise_for_status(response)
            yield response

    done = start
    with hub_errors(repo):
        for chunk in transfer.stream(f"{repo}: {path}", respond, size, start) if start < size else ():
            if (done := done + len(chunk)) > size:
                break
            yield chunk
    if done != size:
        raise CouldNotFinish(
            f"{repo}: {path} arrived with another size than the {size} bytes listed. Try again."
        )


def list_commits(repo: str, revision: str | None) -> list[GitCommitInfo]:
    """Newest first."""
    for _ in range(transfer.DOWNLOAD_ATTEMPTS - 1):  # The client does not retry the first page.
        try:
            return ask(repo, lambda: HfApi().list_repo_commits(repo, revision=revision))
        except Refused:
            raise
        except CouldNotFinish:
            continue
    return ask(repo, lambda: HfApi().list_repo_commits(repo, revision=revision))


def require_valid_card(repo: str, card: str) -> None:
    """Ask the Hub whether it will take this README.md. The client itself asks only after the uploads."""

    def validate() -> None:
        url, question = f"{constants.ENDPOINT}/api/validate-yaml", {"content": card, "repoType": "model"}
        response = http_backoff("POST", url, json=question, headers=build_hf_headers())
        if response.status_code == 400:
            reasons = "; ".join(str(each.get("message")) for each in response.json().get("errors", []))
            raise BadInput(
                f"{repo}: the Hub refuses the metadata of README.md ({_redact(reasons)}). Nothing was "
                "changed. Correct the card, or the `license` of the recipe, and run again."
            )
        hf_raise_for_status(response)

    try:
        ask(repo, validate)
    except NotOnHub as error:
        raise CouldNotFinish(str(error)) from None


def ask(repo: str, question: Callable[[], T], seconds: float | None = None) -> T:
    """The answer to a small question, retries included, within the deadline."""

    def worded() -> T:
        with hub_errors(repo):
            return question()

    return transfer.within_deadline(f"{repo}: the Hub", worded, seconds)


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    """Around any call of `huggingface_hub`: no wait is endless, and a failure names the repository."""
    try:
        yield
    except NpupackError:
        raise
    except Exception as error:
        if worded := _explain(repo, error):
            raise worded from None
        raise


def _explain(repo: str, error: BaseException) -> NpupackError | None:
    """The client often wraps the real cause, so the whole chain is read."""
    chain = [error]
    while chain[-1].__cause__:
        chain.append(chain[-1].__cause__)
    for cause in chain:
        if isinstance(cause, errors.BadRequestError) and cause is not error:
            return BadInput(f"{repo}: the Hub refused: {_redact(str(error))}. Correct that and run again.")
        if isinstance(cause, errors.HfHubHTTPError):
            return _explain_status(repo, cause)
        if isinstance(cause, errors.OfflineModeIsEnabled):
            return CouldNotFinish(f"{repo}: the Hub is out of reach while HF_HUB_OFFLINE is set. Unset it.")
        if isinstance(cause, httpx2.HTTPError):
            reason = _redact(str(cause) or type(cause).__name__)
            return CouldNotFinish(
                f"{repo}: no answer from the Hub ({reason}). Check the network and try again."
            )
    if isinstance(error, errors.HFValidationError):
        return BadInput(f"{repo}: {error}")
    if isinstance(error, OSError) and error.errno:
        return None
    if isinstance(error, OSError | ValueError | KeyError | TypeError | RuntimeError):
        return CouldNotFinish(f"{repo}: the exchange with the Hub failed ({_redact(str(error))}). Try again.")
    return None


def _explain_status(repo: str, error: errors.HfHubHTTPError) -> NpupackError:
    status = error.response.status_code
    said = f"{repo}: the Hub answered {status}"
    said += f" ({_redact(error.server_message)})" if error.server_message else ""
    if status == 401:
        return Refused(f"{said}. Check the name; to write, or to read a private repository, set HF_TOKEN.")
    if status == 403:
        return Refused(
            f"{said}. Set HF_TOKEN to a token with this right; a gated model needs its terms accepted."
        )
    if status == 404:
        return NotOnHub(f"{said}. Check the name and the revision, and that HF_TOKEN may see the repository.")
    if status in (400, 422):
        return BadInput(f"{said}. Correct that and run again.")
    return CouldNotFinish(f"{said}. Try again later.")


def _redact(text: str) -> str:
    """One line, without the token and without the signatures of upload and download addresses."""
    return transfer.without_secrets(text.replace(token, "***") if (token := get_token()) else text)


def _redact_log(record: logging.LogRecord) -> bool:
    record.msg, record.args = _redact(record.getMessage()), None
    return True


def _limit_request(request: httpx2.Request) -> None:
    """Set on each request, because several of the client's calls override the session's time-out."""
    request.extensions["timeout"] = httpx2.Timeout(transfer.timeout).as_dict()


def _session() -> httpx2.Client:
    session = default_client_factory()
    session.event_hooks["request"].append(_limit_request)
    return session


set_client_factory(_session)
if not (sys.stderr and sys.stderr.isatty()) and constants.HF_HUB_DISABLE_PROGRESS_BARS is None:
    disable_progress_bars()
logging.getLogger("huggingface_hub.utils._http").addFilter(_redact_log)
