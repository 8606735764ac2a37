"""Making packs and CPU models: build, dequantize, export, cache."""

from pathlib import Path
from typing import Any

import click

from pipeline.chips import parse_chips
from pipeline.cli.options import PATH, sdk_option
from pipeline.cli.output import json_option, print_json, say
from pipeline.extras import require_extra
from pipeline.settings import LAYOUTS, STANDALONE
from pipeline.wording import format_size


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
def build_command(overrides: tuple[str, ...], no_check: bool, as_json: bool, **options: Any) -> None:
    """Build, check and write packs.

    MODEL is a recipe's name, a recipe file, a folder, a .gguf file or owner/repo[@revision].
    """
    from pipeline import api

    settings = {key.strip(): value for key, _, value in (each.partition("=") for each in overrides)}
    packs = api.build(settings=settings, check=not no_check, progress=say, **options)
    if as_json:
        print_json({"packs": [{"folder": str(each.folder), "manifest": each.manifest} for each in packs]})
        return
    from pipeline.check.report import describe_chip, describe_cpu

    for pack in packs:
        if "cpu" in pack.manifest:
            click.echo(describe_cpu(pack.folder / "cpu", pack.manifest["cpu"]))
        for chip in parse_chips(",".join(options["chips"])):
            click.echo(
                describe_chip(pack.folder / chip.name, pack.manifest["chips"][chip.name], figures=True)
            )


@click.command("dequantize")
@click.argument("source")
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A new or empty folder.")
def dequantize_command(source: str, out: Path) -> None:
    """Turn an MNN download into a Transformers checkpoint, in float32.

    SOURCE is a folder or owner/repo[@revision].
    """
    require_extra()
    from pipeline.build.conversion import dequantize

    dequantize(source, out, say)
    click.echo(f"Wrote a Transformers checkpoint to {out}")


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
def export_command(source: str, out: Path, layout: str, as_json: bool) -> None:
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


@click.command("cache")
@click.option(
    "--prune", is_flag=True, help="Remove entries: all, unless --unused-days or --keep-gb narrows it."
)
@click.option("--unused-days", type=click.FloatRange(0), help="Only entries unused for this long.")
@click.option("--keep-gb", type=click.FloatRange(0), help="Keep this much, of the most recently used.")
@json_option
def cache_command(prune: bool, unused_days: float | None, keep_gb: float | None, as_json: bool) -> None:
    """Show or prune the build cache (NPUPACK_CACHE)."""
    from pipeline.jobs.cache import Cache

    if not prune and (unused_days, keep_gb) != (None, None):
        raise click.UsageError("--unused-days and --keep-gb go with --prune.")
    cache = Cache()
    removed = cache.prune(unused_days=unused_days or 0, keep_bytes=(keep_gb or 0) * 1e9) if prune else []
    kinds: dict[str, dict[str, int]] = {}
    for item in cache.usage():
        counts = kinds.setdefault(item.kind, {"entries": 0, "bytes": 0})
        counts["entries"] += 1
        counts["bytes"] += item.size
    total, freed = sum(counts["bytes"] for counts in kinds.values()), sum(item.size for item in removed)
    if as_json:
        print_json({"folder": str(cache.root), "bytes": total, "kinds": kinds, "freed_bytes": freed})
        return
    if prune:
        click.echo(f"Removed {len(removed)} entries, {format_size(freed)}")
    click.echo(f"{cache.root}: {format_size(total)}")
    for kind, counts in sorted(kinds.items()):
        click.echo(f"  {kind:<10}{counts['entries']:>6} entries{format_size(counts['bytes']):>12}")
