"""`npupack publish`"""

from pathlib import Path
from typing import Any

import click

from pipeline.cli.hub_options import finish, prepare, release_options
from pipeline.cli.output import say


@click.command("publish")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--repo", required=True, metavar="OWNER/REPO", help="An existing model repository.")
@release_options
def command(folders: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Publish packs to the Hugging Face Hub in one commit.

    Each DIR is a pack or a folder of packs. They are audited and merged; the packs and chips that the
    repository already has stay. The token comes from HF_TOKEN or `hf auth login`.
    """
    from pipeline.hub.publish import publish

    finish(publish(list(folders), prepare(**options), say), as_json)
