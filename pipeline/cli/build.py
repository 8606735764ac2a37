"""`npupack build`"""

from typing import Any

import click

from pipeline.chips import parse_chips
from pipeline.cli.options import PATH, sdk_option
from pipeline.cli.output import json_option, print_json, say


@click.command("build")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--chip", "chips", required=True, multiple=True, help="v75, SM8650, a comma list, or all.")
@click.option("--out", type=PATH, default="dist", show_default=True, help="The folder of packs.")
@click.option("--source", type=PATH, help="A local copy of the recipe's download.")
@click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    help="layout, scheme, runtime, history, chunks or share_weights.",
)
@sdk_option
@click.option(
    "--jobs", type=click.IntRange(1, 1024), help="Worker processes. Default: what cores and memory allow."
)
@click.option("--cluster", metavar="ADDRESS", help="Compile on the workers of this Dask scheduler.")
@click.option("--no-check", is_flag=True, help="Skip the numerical check. Such a pack cannot be published.")
@click.option("--replace-foreign", is_flag=True, help="Replace a pack folder that npupack did not write.")
@json_option
def command(overrides: tuple[str, ...], no_check: bool, as_json: bool, **options: Any) -> None:
    """Build, check and write packs.

    MODEL is a recipe's name, a recipe file, a folder, a .gguf file or owner/repo[@revision].
    """
    from pipeline import api

    settings = {key.strip(): value for key, _, value in (each.partition("=") for each in overrides)}
    packs = api.build(settings=settings, check=not no_check, progress=say, **options)
    if as_json:
        print_json({"packs": [{"folder": str(each.folder), "manifest": each.manifest} for each in packs]})
        return
    from pipeline.check.report import describe_chip, describe_cpu

    for pack in packs:
        if "cpu" in pack.manifest:
            click.echo(describe_cpu(pack.folder / "cpu", pack.manifest["cpu"]))
        for chip in parse_chips(",".join(options["chips"])):
            click.echo(
                describe_chip(pack.folder / chip.name, pack.manifest["chips"][chip.name], figures=True)
            )
