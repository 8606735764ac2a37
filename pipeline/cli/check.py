"""`npupack check`"""

import re
from pathlib import Path

import click

from pipeline.chips import parse_chips
from pipeline.cli.extras import require_extra, sdk_option
from pipeline.cli.output import json_option, print_json, say
from pipeline.errors import BadInput, CheckFailed
from pipeline.files.atomic import write_file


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
    "--report", "page", type=click.Path(dir_okay=False, path_type=Path), help="Write an HTML page with plots."
)
@sdk_option
@json_option
def command(
    pack: Path,
    source: str | None,
    chips: str | None,
    parts: str | None,
    tokens: int | None,
    text: Path | None,
    page: Path | None,
    sdk: Path | None,
    as_json: bool,
) -> None:
    """Run a pack's real files on Qualcomm's emulator, against its CPU model.

    This takes minutes to hours; an estimate comes first.
    """
    if page and not page.absolute().parent.is_dir():
        raise BadInput(f"The folder of {page} does not exist. Create it, or choose another --report.")
    require_extra()
    from pipeline.check.command import Scope, check_pack
    from pipeline.check.replies import read_prompts
    from pipeline.check.report import describe_check
    from pipeline.qnn.compiler import find_compiler

    scope = Scope(
        None if chips is None else parse_chips(chips),
        _parse_parts(parts),
        tokens,
        read_prompts(text) if text else (),
    )
    report = check_pack(pack, source, scope, find_compiler(sdk), say)
    if page:
        from pipeline.check.page import render_page

        write_file(page, render_page(report, describe_check(report)))
    if as_json:
        print_json(report)
    else:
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
