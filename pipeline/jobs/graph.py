"""The job graph as plain data: a job is a function, its arguments and the jobs that it needs."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.jobs.cache import Entry


@dataclass(frozen=True)
class Cost:
    """Rough CPU seconds, peak bytes of memory, and bytes left in the cache."""

    seconds: float = 1
    memory: int = 0
    disk: int = 0


@dataclass(frozen=True, eq=False)
class Job:
    """`function(*args, out, work)` in a process of its own. It fills `out`, and returns a JSON value.

    An argument that is a `Job` or a `Later`, also inside a list, tuple or dict, is a need: the function
    gets its value. The value of a job is its cache `Entry`.

    Jobs that differ only in their `variant` share one process. Their function takes the list of variants
    after `args`, fills `out/0`, `out/1` and so on, and returns a list. Their `label` has `{}` for the list.
    """

    kind: str
    label: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    cost: Cost = Cost()
    variant: Any = None
    travels: bool = False
    time_limit: float | None = None


@dataclass(frozen=True, eq=False)
class Later:
    """The value of `function(*args)`, called in the planning process once the needs in `args` are met.

    It may return further jobs, whose cost `seconds` foretells.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    seconds: float = 0


@dataclass(frozen=True)
class File:
    """A file as an argument. Its hash, and not its place, goes into a job's key."""

    path: Path
    sha256: str
    content: bytes | None = field(default=None, repr=False)

    @classmethod
    def of(cls, entry: Entry, name: str) -> "File":
        """One that a job left."""
        return cls(entry.folder / name, next(file["sha256"] for file in entry.files if file["path"] == name))

    def key(self) -> str:
        return self.sha256

    def loaded(self) -> "File":
        """The same, ready to travel to another machine."""
        return replace(self, content=self.path.read_bytes())

    def on_disk(self, work: Path) -> Path:
        """Where it lies. One that has travelled is first written into `work`."""
        if self.content is None:
            return self.path
        (work / self.sha256).write_bytes(self.content)
        return work / self.sha256
