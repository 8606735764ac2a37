"""`npupack rollback`"""

from typing import Any

import click

from pipeline.cli.hub_options import finish, prepare, release_options
from pipeline.cli.output import say


@click.command("rollback")
@click.argument("repo")
@click.option(
    "--to", required=True, metavar="REV", help="A commit id or its first digits, a tag or a branch."
)
@release_options
def command(to: str, as_json: bool, **options: Any) -> None:
    """Restore an earlier release in one new commit.

    Packs and chips that were published after REV are removed. What people wrote in the model card stays.
    """
    from pipeline.hub.client import split_ref
    from pipeline.hub.rollback import rollback

    prepared = prepare(**options)
    split_ref(f"{prepared.repo}@{to}")
    finish(rollback(to, prepared, say), as_json)
