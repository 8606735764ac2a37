"""Measure, and print one line for each figure."""

from pathlib import Path

import click

from benchmarks import builds, cycles, models, quality
from pipeline.files.atomic import scratch
from pipeline.jobs.cache import cache_folder

NAMES = (*models.TRAINED, *models.SHAPES)
SUBJECTS = ("cycles", "quality", "build", "commands")
# Its float32 checkpoint alone is 16 GB.
TOO_LARGE_FOR_STOCK = "4b"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--only", multiple=True, type=click.Choice(SUBJECTS), help="Default: all.")
def main(names: tuple[str, ...], only: tuple[str, ...]) -> None:
    """Benchmark the named models, or all of them."""
    kept: Path = cache_folder() / "benchmarks"
    for name in names or NAMES:
        # The larger trained models add only their quality, and random weights have none.
        possible = {"quality"} if name in models.TRAINED else set()
        possible |= {"cycles", "build", "commands"} if name in (models.SMOLLM2, *models.SHAPES) else set()
        subjects = possible & set(only or SUBJECTS)
        with scratch(kept) as work:
            steps = [cycles.compare(name, kept)] if "cycles" in subjects else []
            if subjects - {"cycles"}:
                download = models.download(name, kept)
            if "quality" in subjects:
                steps += [quality.figures(models.smollm2_checkpoint(name), download, work)]
            if "build" in subjects:
                cold = builds.largest if name == TOO_LARGE_FOR_STOCK else builds.against_stock
                steps += [cold(download, work), builds.on_the_pack(download, work)]
                steps += [builds.publish(work)] if "commands" in subjects else []
            steps += [builds.conversions(download, work)] if "commands" in subjects else []
            for step in steps:
                for label, figure in step:
                    click.echo(f"{name:<5} {label:<40} {figure}")


if __name__ == "__main__":
    main()
