"""A build: many packs times many chips, scheduled as one plan."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pipeline.build.order import Order, Request, require_runtime
from pipeline.build.runner import Runner
from pipeline.build.scheduler import run_jobs
from pipeline.errors import BadInput
from pipeline.jobs.cache import Cache
from pipeline.jobs.machine import default_jobs, require_disk
from pipeline.pack.manifest import Manifest
from pipeline.qnn.compile import time_limit
from pipeline.recipe import Recipe
from pipeline.source.card import with_card
from pipeline.source.locate import Say, locate


def build(
    recipes: Sequence[Recipe],
    request: Request,
    say: Say,
    *,
    copy: Path | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
) -> list[Manifest]:
    """The manifests of the finished packs. No pack is written unless every job of the plan went well."""
    pack, count = Counter(recipe.pack for recipe in recipes).most_common(1)[0]
    if count > 1:
        raise BadInput(f"{count} of the models would be written to {request.out / pack}. Build them apart.")
    if copy and len(recipes) > 1:
        raise BadInput("--source is the download of one model. Build the models one at a time.")
    if request.out.exists() and not request.out.is_dir():
        raise BadInput(f"{request.out} is not a folder. Choose another --out.")
    for recipe in recipes:
        require_runtime(recipe, request.compiler)
    time_limit()
    say(f"Compiler: {request.compiler}")

    with ExitStack() as stack:
        runner = Runner(stack.enter_context(Cache().in_use()))
        farm = None
        if cluster:
            from pipeline.build.cluster import Cluster

            farm = stack.enter_context(Cluster(cluster, request.compiler, runner.cache))
        if not all((request.out / recipe.pack).exists() for recipe in recipes):
            # There will be work, so the workers' imports can overlap the hashing of the sources.
            runner.start()
        orders = []
        for recipe in recipes:
            source = locate(recipe.origin, say, copy)
            orders.append(Order(with_card(recipe, source), source, request, runner, farm or runner, say))
        if unfinished := [order for order in orders if order.chips]:
            workers = runner.start()
            todo = [job for order in unfinished for job in order.jobs()]
            to_cache, to_packs = map(sum, zip(*(order.disk() for order in unfinished), strict=True))
            require_disk({runner.cache.root: to_cache, request.out: to_packs})
            slots = jobs or default_jobs([job.memory for job in todo if not job.remote])

            def stop() -> None:
                workers.stop()
                if farm:
                    farm.stop()

            run_jobs(todo, slots, farm.slots if farm else 0, stop)
        return [order.finish() for order in orders]
