"""`python -m benchmarks.jobs ...` is npupack, adding each job's CPU time to the file that $JOB_TIMES names.

That is the profile of a build: which jobs its time went to.
"""

import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

VARIABLE = "JOB_TIMES"


def seconds_by_task(log: Path) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for task, seconds in map(str.split, log.read_text().splitlines()):
        totals[task] += float(seconds)
    return totals


def _timed(task: Callable[..., Any], *args: Any) -> Any:
    """A job has a process of its own, so all of that process's time is the job's, with its children's."""
    result = task(*args)
    with Path(os.environ[VARIABLE]).open("a") as log:
        print(task.__name__, sum(os.times()[:4]), file=log)
    return result


if __name__ == "__main__":
    from pipeline.cli.main import main
    from pipeline.jobs.runner import Runner

    call = Runner.call
    Runner.call = lambda self, what, task, *args, **limit: call(
        self, what, partial(_timed, task), *args, **limit
    )
    main()
