"""The first stages of a build, each on its own."""

import shutil
from pathlib import Path

from pipeline.build import tasks
from pipeline.build.download import conversion_disk
from pipeline.build.runner import Runner
from pipeline.errors import BadInput
from pipeline.files.atomic import new_folder
from pipeline.jobs.cache import Cache
from pipeline.jobs.machine import require_disk
from pipeline.mnn.model import read_model
from pipeline.recipe import parse_origin
from pipeline.settings import Quantization
from pipeline.source.convert.checkpoint import write_checkpoint
from pipeline.source.locate import Say, locate
from pipeline.source.selection import MNN


def dequantize(source_name: str, out: Path, say: Say) -> None:
    origin = parse_origin(source_name)
    with new_folder(out) as draft:
        source = locate(origin, say)
        if source.kind != MNN:
            raise BadInput(
                f"{origin} is not an MNN download. `npupack export` and `npupack build` take it as it is."
            )
        model = read_model(source.folder)
        require_disk({out: 4 * (model.arch.weights + (0 if model.tied else model.arch.head_weights))})
        write_checkpoint(model, draft)


def export(source_name: str, out: Path, say: Say) -> dict[str, float]:
    """Returns what holding the export to its source measured."""
    origin = parse_origin(source_name)
    with new_folder(out) as draft, Cache().in_use() as cache:
        source = locate(origin, say)
        require_disk({cache.root: conversion_disk(source)})
        say("Exporting to MNN with llmexport, at 8 bits")
        with Runner(cache).run("exporting with llmexport", tasks.convert, source, Quantization()) as (
            figures,
            made,
        ):
            for path in made.iterdir():
                shutil.move(path, draft / path.name)
    return figures
