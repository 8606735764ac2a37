"""`npupack pull`"""

from dataclasses import asdict
from pathlib import Path

import click

from pipeline.chips import find_chip
from pipeline.cli.hub_options import timeout_option
from pipeline.cli.output import json_option, print_json, say

PATH = click.Path(path_type=Path)


@click.command("pull")
@click.argument("ref", metavar="REPO[@REV]")
@click.option("--chip", required=True, help="The phone's chip, such as v75 or SM8650.")
@click.option("--source", required=True, type=PATH, help="The download: its folder, or a .gguf file.")
@click.option("--pack", help="The pack to take when several fit.")
@click.option("--out", type=PATH, help="Put the files here, not with the download.")
@click.option(
    "--replace-foreign", is_flag=True, help="Replace pack files that an earlier pull did not put there."
)
@timeout_option
@json_option
def command(
    ref: str,
    chip: str,
    source: Path,
    pack: str | None,
    out: Path | None,
    replace_foreign: bool,
    timeout: float,
    as_json: bool,
) -> None:
    """Fetch and verify the pack that fits a download.

    The pack is found by the hashes of the download's files. Nothing moves into place until every file of
    the chip is verified.
    """
    from pipeline.hub.client import set_timeout, split_ref
    from pipeline.hub.pull import pull
    from pipeline.pack.findings import WEAKER
    from pipeline.wording import printable

    set_timeout(timeout)
    pulled = pull(
        *split_ref(ref), find_chip(chip), source, say, name=pack, out=out, replace_foreign=replace_foreign
    )
    if as_json:
        print_json(asdict(pulled))
        return
    state = "is now" if pulled.fetched else "is already"
    note = f"It needs QAIRT {pulled.min_runtime} or newer." if pulled.min_runtime else f"It has {WEAKER}."
    click.echo(printable(f"{pulled.pack} for {pulled.chip} {state} in {pulled.folder}, verified. {note}"))
