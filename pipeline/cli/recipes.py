"""Finding and pinning a model: list, new."""

from collections.abc import Sequence

import click

from pipeline.cli.output import json_option, print_json, say
from pipeline.settings import FP16, LAYOUTS, SCHEMES
from pipeline.wording import format_size


@click.command("list")
@json_option
def list_command(as_json: bool) -> None:
    """Show the recipes and the chips."""
    from pipeline.recipe import catalog

    report = catalog()
    if as_json:
        print_json(report)
        return
    rows = [
        (each["name"], each["runtime"] or "any", each["path"] or f"{each['repo']}@{each['revision'][:8]}")
        for each in report["recipes"]
        if not each["error"]
    ]
    _table([("RECIPE", "RUNTIME", "SOURCE"), *rows])
    click.echo()
    _table([("CHIP", "SOC", "PRODUCT"), *(tuple(chip.values()) for chip in report["chips"])])
    click.echo()
    _table([("NOT SUPPORTED", "WHY"), *(tuple(soc.values()) for soc in report["unsupported_socs"])])
    for each in report["recipes"]:
        if each["error"]:
            click.echo(f"\nThe recipe {each['name']} is broken: {each['error']}")


def _table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


FORMATS = {"mnn": "an MNN download", "transformers": "a Transformers checkpoint", "gguf": "a GGUF file"}


@click.command("new")
@click.argument("name")
@click.option(
    "--from",
    "source",
    metavar="SOURCE",
    required=True,
    help="A folder, a .gguf file or owner/repo[@revision].",
)
@click.option("--file", metavar="X.gguf", help="Which GGUF file, where the source holds several.")
@click.option(
    "--layout",
    type=click.Choice(LAYOUTS),
    help="Default: standalone, or dropin for a model that only dropin builds.",
)
@click.option("--scheme", type=click.Choice(SCHEMES), default=FP16, help="Default: fp16.")
@click.option(
    "--bits",
    type=click.Choice([4, 8]),
    help="The bits of the CPU model that is made from a checkpoint or a GGUF file. Default: 8.",
)
@json_option
def new_command(
    name: str, source: str, file: str | None, layout: str | None, scheme: str, bits: int | None, as_json: bool
) -> None:
    """Write a recipe for a model, if it is supported.

    packs/NAME.toml pins the full revision and the hash of every file that a build reads.
    """
    from pipeline.source.new_recipe import write_recipe

    report = write_recipe(name, source, file, say, layout=layout, scheme=scheme, bits=bits)
    if as_json:
        print_json(report)
        return
    recipe = report["recipe"]
    place, files = recipe["source"], recipe["source"]["files"]
    shown = f"{place['repo']}@{place['revision']}" if "repo" in place else source
    verdict = (
        "yes, by its configuration; a build checks the weights"
        if report["supported"]
        else "not known: reading a GGUF file needs the [build] extra"
    )
    click.echo(
        f"Wrote {report['file']}\n"
        f"  source     {shown}\n"
        f"  format     {FORMATS[report['format']]}, {format_size(sum(each['size'] for each in files))}\n"
        f"  licence    {recipe.get('license', 'none found in a model card; add `license` to the recipe')}\n"
        f"  supported  {verdict}\n"
        f"  settings   {', '.join(f'{key} {value}' for key, value in recipe['settings'].items())}\n"
        f"Next: npupack build {name} --chip v75"
    )
