"""A build: many packs times many chips, run as one job graph."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pipeline import costs
from pipeline.build.assemble import assemble, pack_jobs
from pipeline.build.plan import Plan, Request, calibration_text, plan_pack, require_limits, require_runtime
from pipeline.errors import BadInput
from pipeline.jobs.cache import Cache
from pipeline.jobs.keys import fingerprint
from pipeline.jobs.runner import Runner
from pipeline.jobs.workers import time_limit
from pipeline.pack.manifest import Manifest
from pipeline.qnn.compiler import Compiler, find_compiler
from pipeline.recipe import Recipe
from pipeline.source.card import with_card
from pipeline.source.locate import Say, locate

# Imported once, by the process that the workers are forked from.
PRELOAD = [__name__, "torch"]


def build(
    recipes: Sequence[Recipe],
    request: Request,
    say: Say,
    *,
    copy: Path | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
) -> list[Manifest]:
    """The manifests of the finished packs. No pack is written unless every job of the build went well."""
    pack, count = Counter(recipe.pack for recipe in recipes).most_common(1)[0]
    if count > 1:
        raise BadInput(f"{count} of the models would be written to {request.out / pack}. Build them apart.")
    if copy and len(recipes) > 1:
        raise BadInput("--source is the download of one model. Build the models one at a time.")
    if request.out.exists() and not request.out.is_dir():
        raise BadInput(f"{request.out} is not a folder. Choose another --out.")
    for recipe in recipes:
        require_runtime(recipe, request.compiler)
        require_limits(recipe)
        calibration_text(recipe)
    time_limit()
    say(f"Compiler: {request.compiler}")

    with ExitStack() as stack:
        kept, farm = stack.enter_context(Cache().in_use()), None
        if cluster:
            from pipeline.jobs.cluster import Cluster

            toolchain = Toolchain(request.compiler.key(), _own_code())
            farm = stack.enter_context(Cluster(cluster, toolchain, kept))
        runner = Runner(kept, jobs, farm, PRELOAD)
        if not all((request.out / recipe.pack).exists() for recipe in recipes):
            # There will be work, so the workers' imports can overlap the hashing of the sources.
            runner.start()
        plans = []
        for recipe in recipes:
            source = locate(recipe.origin, say, copy, recipe.settings.layout)
            plans.append(plan_pack(with_card(recipe, source), source, request, runner, say))
        results = runner.run([pack_jobs(plan) for plan in plans], {request.out: sum(map(_disk, plans))})
        return [assemble(plan, made, runner, say) for plan, made in zip(plans, results, strict=True)]


def _disk(plan: Plan) -> int:
    """The bytes that it adds to the folder of packs."""
    if not plan.spec:
        return 0
    cpu = sum(file["size"] for file in plan.cpu.files) if plan.cpu_entry else 0
    return cpu + len(plan.chips) * costs.chip_bytes(plan.spec)


@dataclass(frozen=True)
class Toolchain:
    """What a cluster's workers must have: the build's compiler, its npupack and its pinned libraries."""

    compiler: tuple[str, str]
    code: str
    preload: Sequence[str] = tuple(PRELOAD)

    def require(self) -> None:
        if (own := _own_compiler()).key() != self.compiler:
            raise BadInput(
                f"it has {own}, and the build uses {' '.join(self.compiler)}. Give it the same compiler "
                "(QNN_SDK_ROOT)."
            )
        if _own_code() != self.code:
            raise BadInput(
                "it has another npupack, or other pinned libraries, than the build. Install the same."
            )

    def adopt(self, argument: Any) -> Any:
        return _own_compiler() if isinstance(argument, Compiler) else argument


_own_compiler = cache(find_compiler)


def _own_code() -> str:
    return fingerprint(frozenset([__name__]))
