"""`npupack header`."""

import click

from pipeline.files.paths import DATA


@click.command("header")
def command() -> None:
    """Print npupack.hpp, the C++ header for apps.

    It hands a prompt from a pack to the CPU model, and runs a pack's self-test. Save it with
    `npupack header > npupack.hpp`.
    """
    click.echo((DATA / "include" / "npupack.hpp").read_bytes(), nl=False)
