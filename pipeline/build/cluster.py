"""Compile and emulate on Dask workers. A job carries its weights and returns its files: no shared disk."""

import multiprocessing
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from distributed import Client, KilledWorker, get_worker

from pipeline.build.runner import Runner
from pipeline.build.tasks import PartSpec
from pipeline.build.toolchain import fingerprint
from pipeline.errors import BadInput, CouldNotFinish, NpupackError
from pipeline.files.hashing import list_files
from pipeline.jobs.cache import Cache
from pipeline.qnn.compiler import Compiler, find_compiler

CONNECT_SECONDS = 10
# How long a build waits while the scheduler has no worker at all.
PATIENCE_SECONDS = 60

Toolchain = tuple[tuple[str, str], str]


class Cluster(Runner):
    """A connection to a scheduler whose workers all have this machine's compiler and npupack."""

    def __init__(self, address: str, compiler: Compiler, cache: Cache) -> None:
        super().__init__(cache)
        self.address, self.stopped = address, threading.Event()
        warnings.filterwarnings("ignore", "Sending large graph")
        self.toolchain = (compiler.identity, fingerprint())
        try:
            self.client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise CouldNotFinish(
                f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`."
            ) from None

    def __enter__(self) -> "Cluster":
        try:
            self.client.wait_for_workers(1, timeout=PATIENCE_SECONDS)
            for worker, outcome in self.client.run(
                _require_toolchain, self.toolchain, on_error="return"
            ).items():
                if isinstance(outcome, BaseException):
                    raise BadInput(f"The worker {worker} is refused: {outcome}")
            self.slots = sum(self.client.nthreads().values())
        except TimeoutError:
            self.client.close()
            raise self._no_workers() from None
        except BaseException:
            self.client.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()

    def stop(self) -> None:
        self.stopped.set()

    def _no_workers(self) -> CouldNotFinish:
        return CouldNotFinish(
            f"The scheduler at {self.address} has no workers. Start some with `dask worker`."
        )

    @contextmanager
    def run(self, what: str, task: Callable[..., Any], *args: Any) -> Iterator[tuple[Any, Path]]:
        """Dask gives the job to another worker if one dies."""
        travelling = [replace(a, tensors=a.tensors.loaded()) if isinstance(a, PartSpec) else a for a in args]
        # Sent inside the task, not scattered, so that the scheduler still has it when a worker dies.
        future = self.client.submit(
            _run_on_worker, self.toolchain, pickle.dumps((what, task, travelling)), pure=False
        )
        result, files = self._wait(future, what)
        with self.cache.scratch() as folder:
            out = folder / "out"
            out.mkdir()
            for name, content in files.items():
                (out / name).parent.mkdir(exist_ok=True)
                (out / name).write_bytes(content)
            yield result, out

    def _wait(self, future: Any, label: str) -> Any:
        idle = 0.0
        try:
            while not future.done():
                if self.stopped.wait(0.2):
                    raise CouldNotFinish(f"The job of {label} was cancelled.")
                idle = 0 if self.client.nthreads() else idle + 0.2
                if idle > PATIENCE_SECONDS:
                    raise self._no_workers()
            return future.result()
        except NpupackError:
            raise
        except KilledWorker:
            raise CouldNotFinish(
                f"The job of {label} killed every worker that tried it. Give them more memory."
            ) from None
        except Exception as error:
            raise CouldNotFinish(
                f"The cluster at {self.address} failed at {label}: {error!r:.200}. Run again to go on."
            ) from None


@cache
def _worker_compiler() -> Compiler:
    # Dask marks its workers as daemons, which may not have children. Ours end with their parent anyway.
    multiprocessing.current_process().daemon = False
    return find_compiler()


def _require_toolchain(wanted: Toolchain) -> None:
    compiler = _worker_compiler()
    if compiler.identity != tuple(wanted[0]):
        raise BadInput(
            f"it has {compiler}, and the build uses {' '.join(wanted[0])}. Give it the same "
            "compiler (QNN_SDK_ROOT)."
        )
    if fingerprint() != wanted[1]:
        raise BadInput("it has another npupack, or other pinned libraries, than the build. Install the same.")


def _run_on_worker(wanted: Toolchain, job: bytes) -> tuple[Any, dict[str, bytes]]:
    address = get_worker().address
    try:
        # A worker may have joined after the build began.
        _require_toolchain(wanted)
    except BadInput as error:
        raise BadInput(f"The worker {address} is refused: {error}") from None
    what, task, args = pickle.loads(job)
    # The same compiler, wherever this machine has it.
    args = [_worker_compiler() if isinstance(arg, Compiler) else arg for arg in args]
    with Runner(Cache()).run(f"{what} on {address}", task, *args) as (result, out):
        return result, {name: (out / name).read_bytes() for name in list_files(out)}
