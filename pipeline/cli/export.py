"""`npupack export`"""

from pathlib import Path

import click

from pipeline.cli.extras import require_extra
from pipeline.cli.output import json_option, print_json, say


@click.command("export")
@click.argument("source")
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A new or empty folder.")
@json_option
def command(source: str, out: Path, as_json: bool) -> None:
    """Make an 8-bit per-channel MNN model with llmexport.

    SOURCE is a folder, a .gguf file or owner/repo[@revision]. The result is held to its logits.
    """
    require_extra()
    from pipeline.build.conversion import export
    from pipeline.check.report import describe_loss

    figures = export(source, out, say)
    if as_json:
        print_json({"folder": str(out), "check": figures})
    else:
        click.echo(f"Wrote an MNN model to {out}. Against the source: {describe_loss(figures)}")
