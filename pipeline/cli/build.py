"""`npupack build`"""

from pathlib import Path

import click

from pipeline.chips import parse_chips
from pipeline.cli.extras import require_extra, sdk_option
from pipeline.cli.output import json_option, print_json, say

PATH = click.Path(path_type=Path)


@click.command("build")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--chip", "chips", required=True, multiple=True, help="v75, SM8650, a comma list, or all.")
@click.option("--out", type=PATH, default="dist", show_default=True, help="The folder of packs.")
@click.option("--source", type=PATH, help="A local copy of the recipe's download.")
@click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    help="layout, scheme, runtime, history, chunks or share_weights.",
)
@sdk_option
@click.option(
    "--jobs", type=click.IntRange(1, 1024), help="Worker processes. Default: what cores and memory allow."
)
@click.option("--cluster", metavar="ADDRESS", help="Compile on the workers of this Dask scheduler.")
@click.option("--no-check", is_flag=True, help="Skip the numerical check. Such a pack cannot be published.")
@click.option("--replace-foreign", is_flag=True, help="Replace a pack folder that npupack did not write.")
@json_option
def command(
    models: tuple[str, ...],
    chips: tuple[str, ...],
    out: Path,
    source: Path | None,
    overrides: tuple[str, ...],
    sdk: Path | None,
    jobs: int | None,
    cluster: str | None,
    no_check: bool,
    replace_foreign: bool,
    as_json: bool,
) -> None:
    """Build, check and write packs.

    MODEL is a recipe's name, a recipe file, a folder, a .gguf file or owner/repo[@revision].
    """
    from pipeline.recipe import load_recipe

    targets = parse_chips(",".join(chips))
    recipes = [load_recipe(model, overrides) for model in dict.fromkeys(models)]
    require_extra()
    if cluster:
        require_extra("cluster")
    from pipeline.build.plan import Request
    from pipeline.build.run import build
    from pipeline.check.report import describe_chip, describe_cpu
    from pipeline.qnn.compiler import find_compiler

    request = Request(targets, out, find_compiler(sdk), not no_check, replace_foreign)
    manifests = build(recipes, request, say, copy=source, jobs=jobs, cluster=cluster)
    if as_json:
        print_json({"packs": [{"folder": str(out / each["pack"]), "manifest": each} for each in manifests]})
        return
    for manifest in manifests:
        if "cpu" in manifest:
            click.echo(describe_cpu(out / manifest["pack"] / "cpu", manifest["cpu"]))
        for chip in targets:
            entry = manifest["chips"][chip.name]
            click.echo(describe_chip(out / manifest["pack"] / chip.name, entry, figures=True))
