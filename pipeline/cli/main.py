"""The `npupack` command: finds a subcommand's module, and turns failures into messages and statuses."""

import importlib
import sys
from itertools import takewhile

import click

from pipeline import __version__
from pipeline.cli.output import PRINTED, outlive_readers, print_json
from pipeline.errors import BadInput, CouldNotFinish, NpupackError, suggest

MODULES = {
    "recipes": ("list", "new"),
    "building": ("build", "dequantize", "export", "cache"),
    "packs": ("check", "device", "header", "inspect", "manifest"),
    "releases": ("publish", "audit", "pull", "diff", "log", "promote", "rollback", "unpublish"),
}
COMMANDS = {name: module for module, names in MODULES.items() for name in names}
INTERRUPTED = 130
KINDS = {1: "fault", 2: "bad-input", 3: "could-not-finish", INTERRUPTED: "interrupted"}
WANTS_JSON = "npupack.wants_json"


class Commands(click.Group):
    """Only the module of the command that runs is imported."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            raise click.UsageError(f"No such command {cmd_name!r}. {suggest(cmd_name, COMMANDS)}", ctx)
        return getattr(importlib.import_module(f"pipeline.cli.{COMMANDS[cmd_name]}"), f"{cmd_name}_command")

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        outlive_readers()
        ctx.meta[WANTS_JSON] = "--json" in takewhile(lambda word: word != "--", args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            _print_error(ctx, error.format_message(), BadInput.exit_status)
            raise
        except NpupackError as error:
            message, status = str(error), error.exit_status
        except (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
            message, status = f"{error.filename}: {error.strerror}. Check the path.", BadInput.exit_status
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            message, status = f"{cause}. Put that right and run again.", CouldNotFinish.exit_status
        except KeyboardInterrupt:
            message, status = "interrupted.", INTERRUPTED
        click.echo(f"npupack: {message}".encode(errors="backslashreplace").decode(), err=True)
        _print_error(ctx, message, status)
        sys.exit(status)


def _print_error(ctx: click.Context, message: str, status: int) -> None:
    """With --json, stdout always holds one JSON value: the report if there was one, or else this."""
    if ctx.meta[WANTS_JSON] and not ctx.meta.get(PRINTED):
        print_json({"error": message, "kind": KINDS[status], "exit_status": status})


@click.group(cls=Commands, name="npupack", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Turn one exact LLM download into an NPU pack for Snapdragon phones.

    Exit status: 0 good, 1 a check found a fault, 2 bad input, 3 could not finish.
    """
