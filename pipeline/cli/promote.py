"""`npupack promote`"""

from typing import Any

import click

from pipeline.cli.options import (
    release_options,
)
from pipeline.cli.output import finish, say


@click.command("promote")
@click.argument("repo")
@click.option(
    "--from", "origin", required=True, metavar="BRANCH", help="For a repository folder, another folder."
)
@click.option("--pack", "packs", metavar="NAME", multiple=True, help="Only this pack.")
@release_options
def command(as_json: bool, **options: Any) -> None:
    """Release what was staged on a branch.

    The chips that were published to BRANCH are copied on the Hub, so no local folder is needed. Nothing is
    removed.
    """
    from pipeline import api

    release = api.promote(progress=say, **options)
    finish(release, as_json, release.exit_status)
