"""`npupack export`"""

from pathlib import Path

import click

from pipeline.cli.output import json_option, print_json, say
from pipeline.extras import require_extra
from pipeline.settings import LAYOUTS, STANDALONE


@click.command("export")
@click.argument("source")
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A new or empty folder.")
@click.option(
    "--layout",
    type=click.Choice(LAYOUTS),
    default=STANDALONE,
    help="The layout that the model is for. With dropin, any dense model is exported.",
)
@json_option
def command(source: str, out: Path, layout: str, as_json: bool) -> None:
    """Make an 8-bit per-channel MNN model with llmexport.

    SOURCE is a folder, a .gguf file or owner/repo[@revision]. The result is compared with it.
    """
    require_extra()
    from pipeline.build.conversion import export
    from pipeline.check.report import describe_conversion

    figures = export(source, out, say, layout)
    if as_json:
        print_json({"folder": str(out), "check": figures})
    else:
        click.echo("\n  ".join([f"Wrote an MNN model to {out}", *describe_conversion(figures)]))
