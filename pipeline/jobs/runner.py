"""Run a job graph: from the cache where it can, and the rest in parallel, the longest path first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from pipeline.files.cores import usable_cores
from pipeline.jobs.cache import Cache, Entry
from pipeline.jobs.graph import Job, Later
from pipeline.jobs.keys import job_key
from pipeline.jobs.machine import default_jobs, require_disk
from pipeline.jobs.progress import Progress
from pipeline.jobs.workers import Workers

# Modules that every runner's workers have imported, beside those that a runner names.
ALWAYS_PRELOAD: list[str] = []
PENDING = object()


class Farm(Protocol):
    """Other machines, for the jobs that can travel."""

    slots: int

    def call(
        self, what: str, function: Callable[..., Any], *args: Any, time_limit: float | None = None
    ) -> AbstractContextManager[tuple[Any, Path]]: ...

    def stop(self) -> None: ...


@dataclass(eq=False)
class Batch:
    """Jobs that are ready and share a process, by their keys. `path` is the seconds that they hold up."""

    job: Job
    args: tuple[Any, ...]
    path: float
    members: dict[str, Job] = field(default_factory=dict)

    @property
    def label(self) -> str:
        variants = ", ".join(str(job.variant) for job in self.members.values())
        return self.job.label if self.job.variant is None else self.job.label.format(variants)

    @property
    def seconds(self) -> float:
        return sum(job.cost.seconds for job in self.members.values())


class Evaluation:
    """What is known of one graph so far."""

    def __init__(self, goal: Any, cache: Cache) -> None:
        self.goal, self.cache = goal, cache
        self.entries: dict[str, Entry] = {}
        self.waiting: list[Batch] = []
        self._keys: dict[Job, str] = {}
        self._returned: dict[Later, Any] = {}
        self._fresh: dict[Job, tuple[tuple[Any, ...], float]] = {}
        # The jobs that have yet to finish, and the seconds of those that are not even known.
        self.unfinished: dict[Job | Later, float] = {}

    def advance(self) -> Any:
        """The goal's value, or PENDING with every job that can start in `waiting`."""
        while True:
            self._fresh, self.unfinished = {}, {}
            value = self._settle(self.goal, 0)
            if not self._fresh:
                return value
            self._look_up()

    def _settle(self, node: Any, after: float) -> Any:
        if isinstance(node, dict):
            values = self._settle(list(node.values()), after)
            return PENDING if values is PENDING else dict(zip(node, values, strict=True))
        if type(node) in (list, tuple):
            values = [self._settle(item, after) for item in node]
            return PENDING if any(value is PENDING for value in values) else type(node)(values)
        if isinstance(node, Later):
            if node not in self._returned:
                if (args := self._settle(node.args, after + node.seconds)) is PENDING:
                    self.unfinished[node] = node.seconds
                    return PENDING
                self._returned[node] = node.function(*args)
            return self._settle(self._returned[node], after)
        if not isinstance(node, Job):
            return node
        if entry := self.entries.get(self._keys.get(node, "")):
            return entry
        self.unfinished[node] = node.cost.seconds
        if (
            node not in self._keys
            and (args := self._settle(node.args, after + node.cost.seconds)) is not PENDING
        ):
            self._fresh[node] = (args, max(after, self._fresh.get(node, ((), 0))[1]))
        return PENDING

    def _look_up(self) -> None:
        """In threads, since keys hash weights and the cache verifies what it finds."""
        groups: dict[object, list[Job]] = {}
        for job in self._fresh:
            groups.setdefault(job if job.variant is None else (job.function, *map(id, job.args)), []).append(
                job
            )
        with ThreadPoolExecutor(usable_cores()) as threads:
            found = list(threads.map(self._keys_and_entries, groups.values()))
        for jobs, pairs in zip(groups.values(), found, strict=True):
            batch = Batch(jobs[0], *self._fresh[jobs[0]])
            for job, (key, entry) in zip(jobs, pairs, strict=True):
                if entry:
                    self.entries[key] = entry
                elif key not in self._keys.values():
                    batch.members[key] = job
                self._keys[job] = key
            if batch.members:
                batch.path += batch.seconds
                self.waiting.append(batch)

    def _keys_and_entries(self, jobs: list[Job]) -> list[tuple[str, Entry | None]]:
        keys = [job_key(job.kind, job.function, *self._fresh[job][0], job.variant) for job in jobs]
        return [(key, self.cache.get(key)) for key in keys]


class Runner:
    """No process is started until a job needs one. `slots` of None is what the machine allows.

    The `preload` modules are imported once, by the process that the workers are forked from.
    """

    def __init__(
        self, cache: Cache, slots: int | None = None, farm: Farm | None = None, preload: Sequence[str] = ()
    ) -> None:
        self.cache, self.slots, self.farm, self.preload = cache, slots, farm, [*preload, *ALWAYS_PRELOAD]
        self._workers: Workers | None = None

    def start(self) -> Workers:
        self._workers = self._workers or Workers("forkserver", self.preload)
        return self._workers

    @contextmanager
    def call(
        self, what: str, function: Callable[..., Any], *args: Any, time_limit: float | None = None
    ) -> Iterator[tuple[Any, Path]]:
        """One job's work, past the cache: its result, and its folder, which lasts as long as the block."""
        with self.cache.scratch() as folder:
            out, work = folder / "out", folder / "work"
            out.mkdir()
            work.mkdir()
            what = what[0].upper() + what[1:]
            yield self.start().run(what, function, *args, out, work, time_limit=time_limit), out

    def run(
        self, goal: Any, disk: Mapping[Path, float] | None = None, announce: Callable[[], None] | None = None
    ) -> Any:
        """`goal` with each job in it replaced by its value. `disk` is room that the caller needs afterwards.

        The first failure, or Ctrl-C, stops every running job. If there is work to do, `announce` takes the
        place of the progress lines.
        """
        graph = Evaluation(goal, self.cache)
        value = graph.advance()
        costs = [node.cost for node in graph.unfinished if isinstance(node, Job)]
        needs = {self.cache.root: sum(cost.disk for cost in costs), **(disk or {})}
        require_disk({folder: need for folder, need in needs.items() if need})
        if value is not PENDING:
            return value
        if announce:
            announce()
        workers, running = self.start(), dict[Future[dict[str, Entry]], Batch]()
        local = [batch.job.cost.memory for batch in graph.waiting if not self._travels(batch)]
        free = {False: self.slots or default_jobs(local), True: self.farm.slots if self.farm else 0}
        progress = Progress(sum(graph.unfinished.values()), quiet=bool(announce))
        with progress, ThreadPoolExecutor(sum(free.values())) as threads:
            try:
                while value is PENDING:
                    # Longest path first, so that no core is left alone with a long job at the end.
                    for batch in sorted(graph.waiting, key=lambda batch: -batch.path):
                        if free[self._travels(batch)]:
                            free[self._travels(batch)] -= 1
                            graph.waiting.remove(batch)
                            running[threads.submit(self._run_batch, batch)] = batch
                    progress.show([batch.label for batch in running.values()])
                    future = next(iter(wait(running, return_when=FIRST_COMPLETED).done))
                    batch = running.pop(future)
                    free[self._travels(batch)] += 1
                    graph.entries |= future.result()
                    value = graph.advance()
                    progress.leave(batch.label, sum(graph.unfinished.values()))
            except BaseException:
                workers.stop()
                if self.farm:
                    self.farm.stop()
                raise
        return value

    def _travels(self, batch: Batch) -> bool:
        return bool(self.farm and batch.job.travels)

    def _run_batch(self, batch: Batch) -> dict[str, Entry]:
        job, keys = batch.job, list(batch.members)
        place = self.farm if self.farm and job.travels else self
        variants: Sequence[Any] = (
            [] if job.variant is None else [[each.variant for each in batch.members.values()]]
        )
        with place.call(batch.label, job.function, *batch.args, *variants, time_limit=job.time_limit) as (
            result,
            out,
        ):
            if not variants:
                return {keys[0]: self.cache.put(keys[0], result, out)}
            return {key: self.cache.put(key, result[n], out / str(n)) for n, key in enumerate(keys)}
