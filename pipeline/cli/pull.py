"""`npupack pull`"""

from typing import Any

import click

from pipeline.cli.options import (
    PATH,
    key_option,
    layout_option,
    scheme_option,
    timeout_option,
)
from pipeline.cli.output import finish, json_option, say


@click.command("pull")
@click.argument("repo", metavar="REPO[@REV]|DIR|URL")
@click.option("--chip", required=True, help="The phone's chip, such as v75 or SM8650.")
@click.option("--source", type=PATH, help="The download: its folder, or a .gguf file.")
@click.option("--pack", help="The pack to take when several fit.")
@layout_option
@scheme_option
@key_option
@click.option("--out", type=PATH, help="Put the files here, not with the download.")
@click.option(
    "--replace-foreign", is_flag=True, help="Replace pack files that an earlier pull did not put there."
)
@timeout_option
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Fetch and verify the pack that fits a download.

    The pack is found by the hashes of the download's files. One that carries its own CPU model needs no
    --source. Nothing moves into place until every file of the chip is verified.
    """
    from pipeline import api

    finish(api.pull(progress=say, **options), as_json)
