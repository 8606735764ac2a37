"""A pack is always built from an MNN download. Any other source first becomes one."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.atomic import new_folder
from pipeline.files.hashing import FileEntry
from pipeline.jobs.cache import Cache, Entry
from pipeline.jobs.graph import Cost, Job
from pipeline.jobs.machine import require_disk
from pipeline.jobs.runner import Runner
from pipeline.mnn.model import read_model
from pipeline.mnn.tokenizer import tokenize_passage
from pipeline.pack.manifest import CPU, CpuEntry
from pipeline.recipe import parse_origin
from pipeline.settings import Quantization
from pipeline.source.convert.checkpoint import write_checkpoint
from pipeline.source.locate import Say, Source, locate
from pipeline.source.selection import GGUF, MNN, TRANSFORMERS

# Disk that a conversion needs, per byte of its source: all but a checkpoint pass through float32.
CONVERSION_DISK = {TRANSFORMERS: 1.0}
THROUGH_FLOAT32 = 10.0


@dataclass(frozen=True)
class Download:
    """The MNN model's folder and files. `cpu` is its manifest entry if it was made here."""

    folder: Path
    files: list[FileEntry]
    cpu: CpuEntry | None = None


def convert_source(source: Source, quantization: Quantization, out: Path, work: Path) -> dict[str, float]:
    """Any source to an MNN model, through llmexport, held to the source's logits."""
    from pipeline.check.conversion import Original
    from pipeline.source.convert.exporter import run_llmexport
    from pipeline.source.convert.staging import stage_checkpoint

    checkpoint = work / "checkpoint"
    checkpoint.mkdir()
    shown_as = source.folder / source.names[0] if source.kind == GGUF else source.folder
    if source.kind == MNN:
        write_checkpoint(read_model(source.folder), checkpoint)
    elif source.kind == GGUF:
        from pipeline.source.convert.gguf import gguf_to_checkpoint

        gguf_to_checkpoint(shown_as, checkpoint)
    else:
        stage_checkpoint(source, checkpoint)
    original = Original(checkpoint, shown_as)
    run_llmexport(checkpoint, original.frequencies, quantization, out)
    converted = read_model(out)
    return original.hold(converted, tokenize_passage(converted, work))


def conversion_disk(source: Source) -> float:
    return sum(entry["size"] for entry in source.files) * CONVERSION_DISK.get(source.kind, THROUGH_FLOAT32)


def convert(source: Source, quantization: Quantization, runner: Runner, say: Say) -> Entry:
    """The source through llmexport, from the cache if it was converted before."""
    cost = Cost(disk=int(conversion_disk(source)))
    job = Job("export", "exporting with llmexport", convert_source, (source, quantization), cost)
    return runner.run(
        job, announce=lambda: say(f"Exporting to MNN with llmexport, at {quantization.bits} bits")
    )


def as_download(source: Source, quantization: Quantization, runner: Runner, say: Say) -> Download:
    if source.kind == MNN:
        return Download(source.folder, source.files)
    entry = convert(source, quantization, runner, say)
    files: list[FileEntry] = [{**file, "path": f"{CPU}/{file['path']}"} for file in entry.files]
    build = {"source_format": source.kind, "quantization": asdict(quantization), "check": entry.result}
    return Download(entry.folder, entry.files, {"files": files, "build": build})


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
        with Runner(cache).call("exporting with llmexport", convert_source, source, Quantization()) as (
            figures,
            made,
        ):
            for path in made.iterdir():
                shutil.move(path, draft / path.name)
    return figures
