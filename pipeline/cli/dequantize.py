"""`npupack dequantize`"""

from pathlib import Path

import click

from pipeline.cli.output import say
from pipeline.extras import require_extra


@click.command("dequantize")
@click.argument("source")
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A new or empty folder.")
def command(source: str, out: Path) -> None:
    """Turn an MNN download into a Transformers checkpoint, in float32.

    SOURCE is a folder or owner/repo[@revision].
    """
    require_extra()
    from pipeline.build.conversion import dequantize

    dequantize(source, out, say)
    click.echo(f"Wrote a Transformers checkpoint to {out}")
