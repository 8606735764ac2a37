"""Run a function in a process of its own.

The native libraries that npupack drives print to the terminal, keep state, and sometimes crash or hang.
A process for each call contains all of that, and gives the call's memory back when it ends.
"""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from pipeline.errors import BadInput, CouldNotFinish, NpupackError
from pipeline.jobs.cache import LOG_PREFIX, cache_folder

T = TypeVar("T")
TIME_LIMIT_VARIABLE = "NPUPACK_TIME_LIMIT"
# Work is spread over processes, and fixed thread counts keep every figure repeatable.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# Huge pages and a heap that keeps what it frees: otherwise page faults take a quarter of a compile.
ALLOCATOR = (
    "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=134217728:"
    "glibc.malloc.trim_threshold=268435456:glibc.malloc.top_pad=16777216"
)
COLLECT_EVERY = 100_000


class Crashed(CouldNotFinish):
    """The process died, hung or failed in a way that it could not put into words."""


def time_limit(usual: int = 1800) -> float:
    """The seconds that a call into a native library may take, unless the user allows another number."""
    text = os.environ.get(TIME_LIMIT_VARIABLE) or str(usual)
    if not text.isdecimal() or not 0 < int(text) < 10**6:
        raise BadInput(
            f"{TIME_LIMIT_VARIABLE} is {text!r}. Set it to a whole number of seconds, or unset it."
        )
    return int(text)


class Workers:
    """Starts processes, from any thread, and can stop them all.

    `method` is multiprocessing's: "forkserver" shares the cost of imports between many calls,
    "spawn" suits a single call, and "fork" lets a worker hand what it holds to a child.
    """

    def __init__(self, method: str = "spawn", preload: Sequence[str] = ()) -> None:
        self._context: Any = multiprocessing.get_context(method)
        self._running: set[Any] = set()
        self._lock = threading.Lock()
        self._stopped = False
        os.environ.update(ONE_THREAD)
        os.environ.setdefault("GLIBC_TUNABLES", ALLOCATOR)
        if method != "fork":
            resource_tracker.ensure_running()
        if method == "forkserver":
            forkserver.set_forkserver_preload(list(preload))
            _without_interrupts(forkserver.ensure_running)

    def run(self, what: str, function: Callable[..., T], *args: Any, time_limit: float | None = None) -> T:
        """The function's result. Its output goes to a log, which is kept if it could not finish."""
        logs = cache_folder() / "logs"
        logs.mkdir(parents=True, exist_ok=True)
        handle, name = tempfile.mkstemp(".log", LOG_PREFIX, logs)
        os.close(handle)
        log = Path(name)
        try:
            result = self._run(what, log, time_limit, function, args)
        except CouldNotFinish as error:
            if self._stopped or not log.stat().st_size:
                log.unlink()
                raise
            raise type(error)(f"{error} The log is kept in {log}") from None
        except BaseException:
            log.unlink()
            raise
        log.unlink()
        return result

    def _run(self, what: str, log: Path, limit: float | None, function: Callable[..., T], args: Any) -> T:
        with self._lock:
            if self._stopped:
                raise CouldNotFinish(f"{what} was cancelled.")
            ours, theirs = self._context.Pipe()
            # A forked child has the call already. Any other gets it once its output is redirected.
            forked = (function, args) if self._context.get_start_method() == "fork" else None
            setting = (dict(os.environ), Path.cwd(), log)
            process = self._context.Process(target=_serve, args=(theirs, *setting, forked))
            _without_interrupts(process.start)
            self._running.add(process)
            theirs.close()
        try:
            if not forked:
                ours.send((function, args))
            if not ours.poll(limit):
                raise Crashed(
                    f"{what} hung, and was stopped after {limit:g} s. {TIME_LIMIT_VARIABLE} allows more."
                )
            failure, result = ours.recv()
        except (EOFError, ConnectionError):
            process.join()
            raise Crashed(f"{what} {describe_exit(process.exitcode)}") from None
        finally:
            _kill(process)
            process.join()
            ours.close()
            self._running.discard(process)
        if failure is None:
            return result
        raise Crashed(f"{what} failed: {failure}.") if isinstance(failure, str) else failure

    def stop(self) -> None:
        """Kill whatever runs, and start nothing more."""
        with self._lock:
            self._stopped = True
            for process in list(self._running):
                _kill(process)


def describe_exit(status: int) -> str:
    """How a process ended, and what to do about it."""
    if status == -signal.SIGKILL:
        return "was killed, most likely for lack of memory. Free some, or lower --jobs."
    if status < 0:
        return f"crashed with {signal.Signals(-status).name}."
    return f"stopped with status {status}."


def _without_interrupts(start: Callable[[], object]) -> None:
    """Ctrl-C is for the parent to handle: children inherit a mask that blocks it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _kill(process: Any) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


def _serve(parent: Connection, environment: dict[str, str], folder: Path, log: Path, call: Any) -> None:
    # A group of its own, so that one signal also ends the programs that it starts.
    os.setsid()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    # The modules that it inherits or imports live as long as it does, so collecting rarely loses nothing.
    gc.freeze()
    gc.set_threshold(COLLECT_EVERY)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1, encoding="utf-8", errors="replace")
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    # Under any other method, a library's lock (tqdm has one) is reported as leaked when the worker ends.
    multiprocessing.set_start_method("fork", force=True)
    try:
        function, args = call or parent.recv()
        outcome: tuple[Any, Any] = (None, function(*args))
    except (NpupackError, OSError) as error:
        outcome = (error, None)
    except BaseException as error:
        traceback.print_exc()
        outcome = (f"{type(error).__name__}: {error!s:.300}", None)
    parent.send(outcome)
    os._exit(0)
