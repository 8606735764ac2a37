"""`npupack cache`"""

import click

from pipeline.cli.output import json_option, print_json
from pipeline.wording import format_size


@click.command("cache")
@click.option(
    "--prune", is_flag=True, help="Remove entries: all, unless --unused-days or --keep-gb narrows it."
)
@click.option("--unused-days", type=click.FloatRange(0), help="Only entries unused for this long.")
@click.option("--keep-gb", type=click.FloatRange(0), help="Keep this much, of the most recently used.")
@json_option
def command(prune: bool, unused_days: float | None, keep_gb: float | None, as_json: bool) -> None:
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
