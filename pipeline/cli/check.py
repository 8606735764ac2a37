"""`npupack check`"""

import re
from pathlib import Path
from typing import Any

import click

from pipeline.cli.options import sdk_option
from pipeline.cli.output import json_option, print_json, say
from pipeline.errors import BadInput, CheckFailed


@click.command("check")
@click.argument("pack", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--source", help="The pack's source. Default: its cpu/ folder, or the paired revision.")
@click.option("--chip", "chips", help="Only these chips.")
@click.option("--parts", help="Emulate only these graph numbers (0,3-5), or none. The host runs the others.")
@click.option("--tokens", type=click.IntRange(1), help="The prompt's length. Default: a chunk and a quarter.")
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Your own prompts, with a line of --- between two. Shows the replies with the pack and without it.",
)
@click.option(
    "--report", type=click.Path(dir_okay=False, path_type=Path), help="Write an HTML page with plots."
)
@sdk_option
@json_option
def command(parts: str | None, as_json: bool, **options: Any) -> None:
    """Run a pack's real files on Qualcomm's emulator, against its CPU model.

    This takes minutes to hours; an estimate comes first.
    """
    from pipeline import api

    report = api.check(parts=_parse_parts(parts), progress=say, **options)
    if as_json:
        print_json(report)
    else:
        from pipeline.check.report import describe_check

        click.echo(describe_check(report))
    if report["fault"]:
        raise CheckFailed(report["fault"])


def _parse_parts(text: str | None) -> set[int] | None:
    if text is None or text.lower() == "all":
        return None
    numbers: set[int] = set()
    for piece in [] if text.lower() == "none" else text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,3})(?:-([0-9]{1,3}))?\s*", piece)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise BadInput(f"--parts {text}: expected graph numbers such as 0,3-5, or none.")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return numbers
