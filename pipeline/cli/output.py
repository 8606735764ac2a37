"""What every command prints the same way: reports on stdout, progress on stderr."""

import io
import json
import sys
from typing import Any, Protocol

import click

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report, or the error, as JSON.")
PRINTED = "npupack.printed_json"


class Reportable(Protocol):
    def as_json(self) -> dict[str, Any]: ...

    def as_text(self) -> str: ...


def print_json(report: object) -> None:
    """A machine-readable report. The bytes of a path that are not UTF-8 become \\udcXX escapes."""
    text = json.dumps(report, indent=2, ensure_ascii=False, allow_nan=False)
    click.echo(text.encode(errors="backslashreplace"))
    click.get_current_context().meta[PRINTED] = True


def finish(report: Reportable, as_json: bool, status: int = 0) -> None:
    """Print a command's report, and exit."""
    if as_json:
        print_json(report.as_json())
    else:
        click.echo(report.as_text())
    sys.exit(status)


def say(message: str) -> None:
    """One line of progress."""
    click.echo(message, err=True)


class _Unheeded(io.FileIO):
    """Output that nobody reads any more is dropped."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


def outlive_readers() -> None:
    """Let `npupack ... | head` finish its work and keep its exit status, and let any path be printed."""
    for name in ("stdout", "stderr"):
        if (old := getattr(sys, name)) and old is getattr(sys, f"__{name}__"):
            raw = io.BufferedWriter(_Unheeded(old.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(raw, old.encoding, "backslashreplace", line_buffering=True))
