"""The options that the Hub commands share, and how `publish` and `rollback` end."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from pipeline.cli.output import json_option, print_json
from pipeline.errors import BadInput

if TYPE_CHECKING:
    from pipeline.hub.plan import Options
    from pipeline.hub.release import Release

Command = TypeVar("Command", bound=Callable[..., None])

timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="Give up on a Hub request that takes longer, or a transfer that stands still for longer.",
)


def release_options(command: Command) -> Command:
    """The options of a command that commits."""
    options = (
        click.option(
            "--branch", default="main", show_default=True, help="Commit here. A new branch starts from main."
        ),
        click.option("--dry-run", is_flag=True, help="Show the plan and change nothing."),
        click.option("--raise-runtime", is_flag=True, help="Allow a published pack to need a newer runtime."),
        click.option(
            "--replace-foreign",
            is_flag=True,
            help="Allow changes to other tools' packs and hand-written notices.",
        ),
        click.option(
            "--deep", is_flag=True, help="Verify by downloading every byte, not by the Hub's hashes."
        ),
        timeout_option,
        json_option,
    )
    for option in reversed(options):
        command = option(command)
    return command


def prepare(repo: str, branch: str, timeout: float, **flags: Any) -> "Options":
    """The options as a value, once the names are known to be well formed."""
    from pipeline.hub.client import set_timeout, split_ref
    from pipeline.hub.plan import Options

    if split_ref(repo)[1]:
        raise BadInput(f"{repo}: name the repository without @, and the branch to commit to with --branch.")
    split_ref(f"{repo}@{branch}")
    set_timeout(timeout)
    return Options(repo, branch, **flags)


def finish(release: "Release", as_json: bool) -> None:
    """Print the outcome, and exit as the audit of the result says."""
    if as_json:
        print_json(release.as_json())
    else:
        click.echo(release.as_text())
    sys.exit(release.audit.exit_status if release.audit else 0)
