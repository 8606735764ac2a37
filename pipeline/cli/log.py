"""`npupack log`"""

from typing import Any

import click

from pipeline.cli.options import (
    timeout_option,
)
from pipeline.cli.output import finish, json_option


@click.command("log")
@click.argument("repo", metavar="REPO[@BRANCH]")
@click.option("--limit", "-n", type=click.IntRange(1), help="Show only this many commits.")
@timeout_option
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Show the releases of a Hub repository, newest first."""
    from pipeline import api

    finish(api.log(**options), as_json)
