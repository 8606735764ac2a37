"""`npupack diff`"""

from typing import Any

import click

from pipeline.cli.options import (
    timeout_option,
)
from pipeline.cli.output import finish, json_option
from pipeline.errors import CouldNotFinish


@click.command("diff")
@click.argument("old")
@click.argument("new")
@timeout_option
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Show what changed for phones between two releases.

    OLD and NEW are each a folder, OWNER/REPO[@REV] or a URL. No binary is read. The exit status is 0 whether
    or not they differ, and 3 if a manifest cannot be read.
    """
    from pipeline import api

    found = api.diff(**options)
    finish(found, as_json, 0 if found.complete else CouldNotFinish.exit_status)
