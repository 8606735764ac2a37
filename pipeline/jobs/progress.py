"""Progress on stderr: a bar in a terminal, and a line at each tenth of the work in a log."""

from collections.abc import Sequence

from rich import progress
from rich.console import Console
from rich.table import Column


class Progress:
    """Work is counted in any unit; `total` is all of it."""

    def __init__(self, total: float, *, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, highlight=False)
        label = Column(no_wrap=True, overflow="ellipsis", ratio=1)
        self._bar = progress.Progress(
            progress.BarColumn(20),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False, table_column=label),
            console=self._console,
            transient=True,
            expand=True,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=total)
        self._total, self._done = total, 0.0

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def show(self, labels: Sequence[str]) -> None:
        """What is running now."""
        self._bar.update(self._task, description="; ".join(labels))

    def leave(self, label: str, rest: float) -> None:
        """One piece of work has ended, and `rest` is left.

        Work that turns up late never moves the bar back.
        """
        self.finish(label, max(0, self._total - rest - self._done))

    def finish(self, label: str, amount: float) -> None:
        """One piece of work has ended."""
        before, self._done = self._done, self._done + amount
        self._bar.advance(self._task, amount)
        tenths = [int(10 * done / self._total + 1e-6) for done in (before, self._done)]
        if tenths[0] != tenths[1] and not self._console.is_terminal:
            self._console.print(f"{self._done / self._total:4.0%} {label}", soft_wrap=True)
