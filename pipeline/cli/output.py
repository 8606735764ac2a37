"""What every command prints the same way: reports on stdout, progress on stderr."""

import click

from pipeline.files.documents import dump_json

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


def print_json(report: object) -> None:
    """A machine-readable report."""
    click.echo(dump_json(report), nl=False)


def say(message: str) -> None:
    """One line of progress."""
    click.echo(message, err=True)
