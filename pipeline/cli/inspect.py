"""`npupack inspect`"""

import sys
from pathlib import Path

import click

from pipeline.cli.options import sdk_option
from pipeline.cli.output import json_option, print_json
from pipeline.errors import CheckFailed
from pipeline.extras import require_extra


@click.command("inspect")
@click.argument("path", type=click.Path(path_type=Path))
@sdk_option
@json_option
def command(path: Path, sdk: Path | None, as_json: bool) -> None:
    """Show what a context binary or a pack really holds.

    PATH is a binary, a chip's folder, a pack or a folder of packs, whoever built it. Exit status: 0 read,
    1 the binaries disagree with llm.mnn or the manifest, 2 a file is not a context binary.
    """
    require_extra()
    from pipeline.inspect.report import inspect_path
    from pipeline.inspect.text import describe_report
    from pipeline.qnn.compiler import find_compiler

    report = inspect_path(path, find_compiler(sdk).libraries)
    if as_json:
        print_json(report)
    else:
        click.echo(describe_report(report))
    if not report["agrees"]:
        sys.exit(CheckFailed.exit_status)
