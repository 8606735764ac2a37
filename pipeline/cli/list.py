"""`npupack list`"""

from collections.abc import Sequence

import click

from pipeline.cli.output import json_option, print_json


@click.command("list")
@json_option
def command(as_json: bool) -> None:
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
