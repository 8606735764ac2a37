"""`npupack device`."""

from pathlib import Path
from typing import Any

import click

from pipeline.cli.output import json_option, print_json, say
from pipeline.errors import CheckFailed

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command("device", context_settings={"show_default": True})
@click.argument("pack", type=FOLDER)
@click.option("--runner", type=FOLDER, required=True, help="MNN's build for Android, with llm_demo in it.")
@click.option("--source", type=FOLDER, help="The MNN download that the pack pairs with, unless it has cpu/.")
@click.option("--serial", envvar="ANDROID_SERIAL", show_envvar=True, help="The phone, if there are several.")
@click.option("--chip", help="Use this chip's folder, whatever SoC the phone reports.")
@click.option(
    "--prompt",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A text to continue, in place of the built-in passage.",
)
@click.option("--tokens", type=click.IntRange(1, 1 << 20), default=10, help="Tokens in each reply.")
@click.option(
    "--min-agreement",
    type=click.FloatRange(0, 1),
    default=0.5,
    help="Share of the reply that must come before the first difference.",
)
@click.option("--timeout", type=click.IntRange(1, 86400), default=600, help="Seconds allowed for each run.")
@json_option
def command(pack: Path, as_json: bool, **options: Any) -> None:
    """Try a pack on a phone, through adb.

    Runs the pack's self-test, if it has one. Then runs one long prompt on the CPU and on the NPU, and
    compares the replies and how fast each read the prompt.
    """
    from pipeline.device.trial import Options, try_pack

    report = try_pack(pack, Options(**options), say)
    if as_json:
        print_json(report.as_json())
    else:
        click.echo(report.as_text())
    if report.fault:
        raise CheckFailed(report.fault)
