"""The `npupack` command: finds a subcommand's module, and turns failures into messages and statuses."""

import importlib
import sys

import click

from pipeline import __version__
from pipeline.errors import BadInput, CouldNotFinish, NpupackError, suggest
from pipeline.files.paths import PACKAGE

COMMANDS = (
    "build", "dequantize", "export", "manifest", "check", "inspect", "audit", "publish", "rollback", "pull",
    "list", "new", "device", "header", "cache",
)  # fmt: skip
INTERRUPTED = 130


class Commands(click.Group):
    """Each command is the `command` of the module of its name."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in COMMANDS if (PACKAGE / "cli" / f"{name}.py").exists()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            raise click.UsageError(f"No such command {cmd_name!r}. {suggest(cmd_name, COMMANDS)}", ctx)
        return importlib.import_module(f"pipeline.cli.{cmd_name}").command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except NpupackError as error:
            message, status = str(error), error.exit_status
        except BrokenPipeError:
            raise
        except (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
            message, status = f"{error.filename}: {error.strerror}. Check the path.", BadInput.exit_status
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
            message, status = f"{cause}. Put that right and run again.", CouldNotFinish.exit_status
        except KeyboardInterrupt:
            message, status = "interrupted.", INTERRUPTED
        click.echo(f"npupack: {message}", err=True)
        sys.exit(status)


@click.group(cls=Commands, name="npupack", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Turn one exact LLM download into an NPU pack for Snapdragon phones.

    Exit status: 0 good, 1 a check found a fault, 2 bad input, 3 could not finish.
    """
