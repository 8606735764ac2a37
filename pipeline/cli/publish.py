"""`npupack publish`"""

from typing import Any

import click

from pipeline.cli.options import (
    release_options,
)
from pipeline.cli.output import finish, say


@click.command("publish")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option("--repo", required=True, metavar="OWNER/REPO|./FOLDER", help="A Hub repository, or a folder.")
@release_options
def command(as_json: bool, **options: Any) -> None:
    """Publish packs to the Hugging Face Hub or to a folder.

    Each DIR is a pack or a folder of packs. They are audited and merged; the packs and chips that the
    repository already has stay. The Hub's token comes from HF_TOKEN or `hf auth login`.
    """
    from pipeline import api

    release = api.publish(progress=say, **options)
    finish(release, as_json, release.exit_status)
