"""`npupack rollback`"""

from typing import Any

import click

from pipeline.cli.options import (
    release_options,
)
from pipeline.cli.output import finish, say


@click.command("rollback")
@click.argument("repo")
@click.option(
    "--to",
    required=True,
    metavar="REV",
    help="A commit id or its first digits, a tag or a branch. For a repository folder, another folder.",
)
@click.option("--pack", "packs", metavar="NAME", multiple=True, help="Only this pack. The others stay.")
@release_options
def command(as_json: bool, **options: Any) -> None:
    """Restore an earlier release in one new commit.

    Without --pack, every pack goes back, and those that were published after REV are removed. What people
    wrote in the model card stays.
    """
    from pipeline import api

    release = api.rollback(progress=say, **options)
    finish(release, as_json, release.exit_status)
