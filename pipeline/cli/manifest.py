"""`npupack manifest`"""

from pathlib import Path

import click

from pipeline.cli.options import sdk_option
from pipeline.cli.output import json_option, print_json, say
from pipeline.extras import require_extra


@click.command("manifest")
@click.argument("pack", type=click.Path(path_type=Path))
@click.option("--source", metavar="SOURCE", required=True, help="The download that the pack pairs with.")
@click.option("--replace-foreign", is_flag=True, help="Replace another tool's manifest, or an unusable one.")
@sdk_option
@json_option
def command(pack: Path, source: str, replace_foreign: bool, sdk: Path | None, as_json: bool) -> None:
    """Write the manifest of a pack folder, also one built elsewhere.

    SOURCE is a folder, a .gguf file or owner/repo[@revision]. A recipe also gives licence and credits.
    """
    require_extra()
    from pipeline.adopt.manifest import write_manifest
    from pipeline.check.report import describe_chip
    from pipeline.pack.manifest import MANIFEST
    from pipeline.qnn.compiler import find_compiler
    from pipeline.recipe import load_recipe

    recipe, libraries = load_recipe(source), find_compiler(sdk).libraries
    manifest, changed = write_manifest(pack, recipe, libraries, say, replace_foreign=replace_foreign)
    if as_json:
        print_json({"folder": str(pack), "changed": changed, "manifest": manifest})
        return
    click.echo(f"Wrote {pack / MANIFEST}" if changed else f"{pack / MANIFEST} is up to date")
    for chip, entry in manifest["chips"].items():
        click.echo(describe_chip(pack / chip, entry, figures=False))
