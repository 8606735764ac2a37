"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

from pipeline.cli.output import json_option

Command = TypeVar("Command", bound=Callable[..., None])
PATH = click.Path(path_type=Path)

sdk_option = click.option(
    "--sdk", type=PATH, help="The QAIRT SDK. Default: QNN_SDK_ROOT, else the embedded compiler."
)
key_option = click.option("--key", metavar="PUBLIC.pem", help="Require valid signatures by this public key.")
layout_option = click.option("--layout", help="Only packs of this layout: standalone, dropin or handoff.")
scheme_option = click.option("--scheme", help="Only packs of this scheme: fp16, exact or int16.")
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="Give up on a request that takes longer, or a transfer that stands still for longer.",
)
RELEASE_FLAGS = {
    "--dry-run": "Show what would change, and change nothing.",
    "--resign": "With --sign: change keys, or sign files whose earlier signatures are not valid.",
    "--unsign": "Remove all signatures from the repository.",
    "--raise-runtime": "Allow a published pack to need a newer QAIRT or MNN.",
    "--change-settings": "Allow a published pack a shorter history, or another layout or scheme.",
    "--replace-foreign": "Allow changes to other tools' packs and hand-written notices.",
    "--deep": "Verify by downloading every byte, not by the Hub's hashes.",
}


def release_options(command: Command) -> Command:
    """The options of a command that changes a repository."""
    options = (
        click.option("--message", "-m", help="The commit's title, which `npupack log` shows."),
        click.option(
            "--sign", metavar="KEY.pem", help="Sign the manifests and the index with this private key."
        ),
        click.option(
            "--attach", metavar="FILE", multiple=True, help="Put a file of yours in the same release."
        ),
        click.option("--detach", metavar="NAME", multiple=True, help="Remove a file that was attached."),
        click.option(
            "--branch", default="main", show_default=True, help="Commit here. A new branch starts from main."
        ),
        *(click.option(name, is_flag=True, help=text) for name, text in RELEASE_FLAGS.items()),
        timeout_option,
        json_option,
    )
    for option in reversed(options):
        command = option(command)
    return command
