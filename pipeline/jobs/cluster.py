"""Run jobs on Dask workers. A job carries its arguments' content and returns its files: no shared disk."""

import multiprocessing
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from distributed import Client, KilledWorker, get_worker

from pipeline.errors import BadInput, CouldNotFinish, NpupackError
from pipeline.files.hashing import list_files
from pipeline.jobs.cache import Cache
from pipeline.jobs.runner import Runner

CONNECT_SECONDS = 10
# How long a build waits while the scheduler has no worker at all.
PATIENCE_SECONDS = 60


class Equipment(Protocol):
    """What every worker must have, as the machine that starts the work has it."""

    @property
    def preload(self) -> Sequence[str]:
        """The modules that a worker imports once, for all of its jobs."""

    def require(self) -> None:
        """Raises BadInput on a machine that has something else."""

    def adopt(self, argument: Any) -> Any:
        """The argument as this machine has it, such as the same tool in another place."""


class Cluster:
    """A connection to a scheduler whose workers all have the same equipment."""

    def __init__(self, address: str, equipment: Equipment, cache: Cache) -> None:
        self.address, self.equipment, self.cache = address, equipment, cache
        self.slots, self.stopped = 0, threading.Event()
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            self.client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise CouldNotFinish(
                f"No Dask scheduler answers at {address} ({error}). Start one with `dask scheduler`."
            ) from None

    def __enter__(self) -> "Cluster":
        try:
            self.client.wait_for_workers(1, timeout=PATIENCE_SECONDS)
            for worker, outcome in self.client.run(_require, self.equipment, on_error="return").items():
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
    def call(
        self, what: str, function: Callable[..., Any], *args: Any, time_limit: float | None = None
    ) -> Iterator[tuple[Any, Path]]:
        """As `Runner.call`. Dask gives the job to another worker if one dies."""
        travelling = [arg.loaded() if hasattr(arg, "loaded") else arg for arg in args]
        # Sent inside the task, not scattered, so that the scheduler still has it when a worker dies.
        job = pickle.dumps((what, function, travelling, time_limit))
        future = self.client.submit(_run_on_worker, self.equipment, job, pure=False)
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


def _require(equipment: Equipment) -> None:
    # Dask marks its workers as daemons, which may not have children. Ours end with their parent anyway.
    multiprocessing.current_process().daemon = False
    equipment.require()


def _run_on_worker(equipment: Equipment, job: bytes) -> tuple[Any, dict[str, bytes]]:
    address = get_worker().address
    try:
        # A worker may have joined after the build began.
        _require(equipment)
    except BadInput as error:
        raise BadInput(f"The worker {address} is refused: {error}") from None
    what, function, args, time_limit = pickle.loads(job)
    call = Runner(Cache(), preload=equipment.preload).call(
        f"{what} on {address}", function, *map(equipment.adopt, args), time_limit=time_limit
    )
    with call as (result, out):
        return result, {name: (out / name).read_bytes() for name in list_files(out)}
