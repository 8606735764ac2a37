"""`npupack audit`"""

import sys
from pathlib import Path

import click

from pipeline.cli.hub_options import timeout_option
from pipeline.cli.output import json_option, print_json
from pipeline.errors import BadInput

PATH = click.Path(path_type=Path)


@click.command("audit")
@click.argument("target", metavar="DIR|REPO[@REV]")
@click.option("--source", type=PATH, help="A download, which one of the packs must fit.")
@click.option(
    "--expect", type=PATH, help="A folder of trusted manifests, whose packs must be there unchanged."
)
@click.option("--deep", is_flag=True, help="On the Hub, download and hash every byte.")
@click.option("--strict", is_flag=True, help="Fail on warnings, such as an upstream main with other weights.")
@timeout_option
@json_option
def command(
    target: str,
    source: Path | None,
    expect: Path | None,
    deep: bool,
    strict: bool,
    timeout: float,
    as_json: bool,
) -> None:
    """Check that packs match their manifests, on disk or on the Hub.

    DIR is a pack or a folder of packs. Exit status: 0 passed, 1 a fault, 2 nothing to audit,
    3 something could not be checked.
    """
    if _is_local(target):
        from pipeline.pack.audit import audit_folder

        report = audit_folder(Path(target), source=source, expect=expect)
    else:
        from pipeline.hub.audit import audit_repo
        from pipeline.hub.client import set_timeout, split_ref

        set_timeout(timeout)
        report = audit_repo(*split_ref(target), deep=deep, source=source, expect=expect)
    report.strict = strict
    if as_json:
        print_json(report.as_json())
    else:
        click.echo(report.as_text())
    sys.exit(report.exit_status)


def _is_local(target: str) -> bool:
    """A mistyped path is not sent to the Hub as a repository's name."""
    name, at, _ = target.partition("@")
    if target and (Path(target).exists() or name.count("/") != 1 or name.startswith((".", "/", "~"))):
        return True
    if target and not at and Path(target).parent.is_dir():
        raise BadInput(
            f"{target} is not a folder. Check the path, or write {target}@main for a Hub repository."
        )
    return False
