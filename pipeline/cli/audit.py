"""`npupack audit`"""

from typing import Any

import click

from pipeline.cli.options import (
    PATH,
    key_option,
    layout_option,
    scheme_option,
    timeout_option,
)
from pipeline.cli.output import finish, json_option


@click.command("audit")
@click.argument("target", metavar="DIR|REPO[@REV]|URL")
@click.option("--source", type=PATH, help="A download, which one of the packs must fit.")
@click.option(
    "--expect", metavar="DIR|REPO|URL", help="Trusted manifests, whose packs must be there unchanged."
)
@key_option
@layout_option
@scheme_option
@click.option("--deep", is_flag=True, help="On the Hub, download and hash every byte.")
@click.option("--strict", is_flag=True, help="Fail on warnings, such as an upstream main with other weights.")
@timeout_option
@json_option
def command(as_json: bool, **options: Any) -> None:
    """Check that packs match their manifests.

    DIR is a pack, a folder of packs, or a folder that a pack was pulled into. Exit status: 0 passed,
    1 a fault, 2 nothing to audit, 3 something could not be checked.
    """
    from pipeline import api

    report = api.audit(**options)
    finish(report, as_json, report.exit_status)
