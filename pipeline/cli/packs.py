"""Working on a finished pack: check, device, header, inspect, manifest."""

import re
import sys
from pathlib import Path
from typing import Any

import click

from pipeline.cli.options import sdk_option
from pipeline.cli.output import json_option, print_json, say
from pipeline.errors import BadInput, CheckFailed
from pipeline.extras import require_extra
from pipeline.files.paths import DATA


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
def check_command(parts: str | None, as_json: bool, **options: Any) -> None:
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
def device_command(pack: Path, as_json: bool, **options: Any) -> None:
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


@click.command("header")
def header_command() -> None:
    """Print npupack.hpp, the C++ header for apps.

    It hands a prompt from a pack to the CPU model, and runs a pack's self-test. Save it with
    `npupack header > npupack.hpp`.
    """
    click.echo((DATA / "include" / "npupack.hpp").read_bytes(), nl=False)


@click.command("inspect")
@click.argument("path", type=click.Path(path_type=Path))
@sdk_option
@json_option
def inspect_command(path: Path, sdk: Path | None, as_json: bool) -> None:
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


@click.command("manifest")
@click.argument("pack", type=click.Path(path_type=Path))
@click.option("--source", metavar="SOURCE", required=True, help="The download that the pack pairs with.")
@click.option("--replace-foreign", is_flag=True, help="Replace another tool's manifest, or an unusable one.")
@sdk_option
@json_option
def manifest_command(pack: Path, source: str, replace_foreign: bool, sdk: Path | None, as_json: bool) -> None:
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
