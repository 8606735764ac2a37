"""What every remote host shares: deadlines, downloads that resume, and work on several connections."""

import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TypeVar

from pipeline.errors import CouldNotFinish

if TYPE_CHECKING:
    import httpx2

T = TypeVar("T")
Respond = Callable[[dict[str, str]], AbstractContextManager["httpx2.Response"]]
Stoppable = Callable[[Iterable[bytes]], Iterator[bytes]]
DEFAULT_TIMEOUT = 60.0
DOWNLOAD_ATTEMPTS = 3
CONNECTIONS = 8

timeout = DEFAULT_TIMEOUT


def set_timeout(seconds: float) -> None:
    """How long one question may take, and how long a transfer may stand still."""
    global timeout
    timeout = seconds


def within_deadline(host: str, question: Callable[[], T], seconds: float | None = None) -> T:
    """The answer to a small question, retries included. `host` begins the error's sentence."""
    answer: Future[T] = Future()

    def work() -> None:
        try:
            answer.set_result(question())
        except BaseException as error:
            answer.set_exception(error)

    # A daemon thread, because a trickling reply or a long Retry-After outlasts any socket time-out.
    threading.Thread(target=work, daemon=True).start()
    if not wait([answer], seconds or timeout).done:
        raise CouldNotFinish(f"{host} gave no answer within {seconds or timeout:g} s. Try again later.")
    return answer.result()


def stream(shown: str, respond: Respond, size: int, start: int = 0) -> Iterator[bytes]:
    """A file's bytes from `start` on. A cut transfer resumes where it stopped.

    `respond` sends the request with the given headers. `size` is what the file should have: a shorter file
    ends early, and a longer one ends just past `size`.
    """
    import httpx2

    done, failures = start, 0
    while True:
        before, is_cut = done, False
        with respond(
            {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
        ) as response:
            if response.status_code == 416:
                return
            span = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            position = int(span[1]) if span and response.status_code == 206 else 0
            try:
                for chunk in response.iter_bytes() if position <= done else ():
                    fresh = chunk[max(done - position, 0) :][: size + 1 - done]
                    position, done = position + len(chunk), done + len(fresh)
                    yield fresh
                    if done > size:
                        return
            except httpx2.TransportError:
                is_cut = True
            # Where a reply states no length, a cut looks like the end, until a second request adds nothing.
            has_length = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers
            if done == size or (not is_cut and ((has_length and not span) or done == before)):
                return
        failures = 0 if done > before else failures + 1
        if failures == DOWNLOAD_ATTEMPTS:
            raise CouldNotFinish(f"{shown} keeps breaking off at byte {done}. Try again.")


def on_connections(work: Callable[[str, Stoppable], T], paths: Collection[str]) -> dict[str, T]:
    """`work` on each path. A stream that it passes through its second argument ends if another work fails."""
    stopped = threading.Event()

    def stoppable(chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            if stopped.is_set():
                raise CouldNotFinish("The transfer was stopped.")
            yield chunk

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        try:
            return dict(zip(paths, pool.map(lambda path: work(path, stoppable), paths), strict=True))
        except BaseException:
            stopped.set()  # Or Ctrl-C would wait for gigabytes.
            raise


def without_secrets(text: str) -> str:
    """One line, whose addresses have lost their passwords and their signed queries."""
    text = re.sub(r"(?i)(https?://)(?:[^\s/]*@)?([^\s?#]*)\S*", r"\1\2", text)
    return " ".join(re.sub(r"Bearer \S+", "Bearer ***", text).split())[:300]
