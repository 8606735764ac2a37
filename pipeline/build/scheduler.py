"""Run jobs in parallel, the most urgent first. A finished job may hand back further jobs."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from pipeline.jobs.progress import Progress


@dataclass(frozen=True)
class Job:
    """`seconds` is a rough cost. `then` is that of the jobs that wait for this one."""

    label: str
    run: Callable[[], Iterable["Job"] | None]
    seconds: float
    memory: int
    then: float = 0
    remote: bool = False


def run_jobs(jobs: Sequence[Job], local_slots: int, remote_slots: int, stop: Callable[[], None]) -> None:
    """The first failure, or Ctrl-C, calls `stop`, which must make every running job return."""
    waiting, free = list(jobs), {False: local_slots, True: remote_slots}
    running: dict[Future[Iterable[Job] | None], Job] = {}
    total = sum(job.seconds + job.then for job in jobs)
    with Progress(total) as progress, ThreadPoolExecutor(local_slots + remote_slots) as threads:
        try:
            while waiting or running:
                # Longest path first, so that no core is left alone with a long job at the end.
                for job in sorted(waiting, key=lambda job: -(job.seconds + job.then)):
                    if free[job.remote]:
                        free[job.remote] -= 1
                        waiting.remove(job)
                        running[threads.submit(job.run)] = job
                progress.show([job.label for job in running.values()])
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    job = running.pop(future)
                    free[job.remote] += 1
                    further = list(future.result() or ())
                    waiting += further
                    progress.finish(job.label, job.seconds + job.then - sum(each.seconds for each in further))
        except BaseException:
            stop()
            raise
