"""Run tasks in worker processes, with the cache in front of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.build.toolchain import fingerprint
from pipeline.jobs.cache import Cache, Entry, digest
from pipeline.jobs.workers import Workers

# Imported once, by the process that the workers are forked from.
PRELOAD = ["pipeline.build.tasks", "pipeline.schemes.fp16"]


def job_key(kind: str, *facts: object) -> str:
    """The cache key of a job whose result these facts decide."""
    return f"{kind}-{digest(fingerprint(), *facts)}"


class Runner:
    """No process is started until a task needs one."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._workers: Workers | None = None

    def start(self) -> Workers:
        """Call before running tasks from several threads."""
        self._workers = self._workers or Workers("forkserver", PRELOAD)
        return self._workers

    @contextmanager
    def run(self, what: str, task: Callable[..., Any], *args: Any) -> Iterator[tuple[Any, Path]]:
        """The task's result, and the folder that it filled, which lasts as long as the block."""
        with self.cache.scratch() as folder:
            out, work = folder / "out", folder / "work"
            out.mkdir()
            work.mkdir()
            yield self.start().run(what[0].upper() + what[1:], task, *args, out, work), out

    def run_and_keep(self, key: str, what: str, task: Callable[..., Any], *args: Any) -> Entry:
        with self.run(what, task, *args) as (result, out):
            return self.cache.put(key, result, out)
