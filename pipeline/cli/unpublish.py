"""`npupack unpublish`"""

from typing import Any

import click

from pipeline.cli.options import (
    release_options,
)
from pipeline.cli.output import finish, say


@click.command("unpublish")
@click.argument("repo")
@click.option("--pack", required=True, metavar="NAME", help="The pack's folder in the repository.")
@click.option("--chip", "chips", multiple=True, help="Only this chip, such as v75. The others stay.")
@release_options
def command(as_json: bool, **options: Any) -> None:
    """Remove a pack, or some of its chips, from a repository."""
    from pipeline import api

    release = api.unpublish(progress=say, **options)
    finish(release, as_json, release.exit_status)
