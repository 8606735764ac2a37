"""A pack is always built from an MNN download. Any other source first becomes one."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.architecture import FAMILIES
from pipeline.errors import BadInput
from pipeline.files.atomic import new_folder
from pipeline.files.documents import read_json
from pipeline.files.hashing import FileEntry
from pipeline.files.paths import PASSAGE
from pipeline.jobs.cache import Cache, Entry
from pipeline.jobs.graph import Cost, Job
from pipeline.jobs.machine import require_disk
from pipeline.jobs.runner import Runner
from pipeline.mnn.configs import CONFIG, NeedsDropin
from pipeline.mnn.model import Model, read_model
from pipeline.mnn.tokenizer import tokenize_passage
from pipeline.pack.manifest import CPU, CpuEntry
from pipeline.recipe import parse_origin
from pipeline.settings import STANDALONE, Quantization
from pipeline.source.convert.checkpoint import write_checkpoint
from pipeline.source.locate import Say, Source, locate
from pipeline.source.selection import ADAPTER_CONFIG, GGUF, MNN, SIDECAR, TRANSFORMERS
from pipeline.source.support import why_not_plain

# Disk that a conversion needs, per byte of its source, for all but a checkpoint.
THROUGH_FLOAT32 = 10.0


@dataclass(frozen=True)
class Download:
    """The MNN model's folder and files. `cpu` is its manifest entry if it was made here."""

    folder: Path
    files: list[FileEntry]
    cpu: CpuEntry | None = None


def convert_source(source: Source, quantization: Quantization, out: Path, work: Path) -> dict[str, Any]:
    """Any source to an MNN model, through llmexport. Returns what the comparisons with the source found."""
    from pipeline.check.conversion import Original
    from pipeline.check.text import settle_text
    from pipeline.source.convert.exporter import run_llmexport
    from pipeline.source.convert.staging import stage_checkpoint
    from pipeline.source.convert.text import read_text
    from pipeline.source.convert.tokenizer import write_tokenizer

    checkpoint = work / "checkpoint"
    checkpoint.mkdir()
    shown_as = source.folder / source.names[0] if source.kind == GGUF else source.folder
    if source.kind == MNN:
        write_checkpoint(_decoder_of(source.folder), checkpoint)
    elif source.kind == GGUF:
        from pipeline.source.convert.gguf import gguf_to_checkpoint

        gguf_to_checkpoint(shown_as, checkpoint)
    else:
        stage_checkpoint(source, checkpoint)
    original = Original(checkpoint, shown_as)
    if (checkpoint / SIDECAR).is_dir():
        # The tokenizer and the template are an MNN download's, and stay as they are.
        origins = run_llmexport(checkpoint, shown_as, quantization, out)
        return original.compare(out, origins, tokenize_passage(read_model(out), work), work)
    text = read_text(checkpoint, shown_as)
    origins = run_llmexport(checkpoint, shown_as, quantization, out)
    write_tokenizer(text, out)
    report = settle_text(text, out, shown_as, work)
    tokens = text.tokenizer.encode(PASSAGE.read_text(encoding="utf-8"))
    return original.compare(out, origins, tokens, work) | {"text": report}


def conversion_disk(source: Source) -> float:
    size = sum(entry["size"] for entry in source.files)
    if source.kind != TRANSFORMERS:
        return size * THROUGH_FLOAT32
    # Beside the result: a copy with the adapter merged in, and MNN's own copy in float32.
    return size * (
        1 + (ADAPTER_CONFIG in source.names) + 2 * bool(why_not_plain(read_json(source.folder / CONFIG)))
    )


def _decoder_of(download: Path) -> Model:
    try:
        return read_model(download)
    except NeedsDropin:
        raise BadInput(
            f"{download} is not supported: only a download of a {', '.join(FAMILIES)} text model with "
            "full attention "
            "can become a checkpoint. `npupack build --set layout=dropin` takes it as it is."
        ) from None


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
    build = {"source_format": source.kind, "quantization": quantization.as_table(), "check": entry.result}
    return Download(entry.folder, entry.files, {"files": files, "build": build})


def dequantize(source_name: str, out: Path, say: Say) -> None:
    origin = parse_origin(source_name)
    with new_folder(out) as draft:
        source = locate(origin, say)
        if source.kind != MNN:
            raise BadInput(
                f"{origin} is not an MNN download. `npupack export` and `npupack build` take it as it is."
            )
        model = _decoder_of(source.folder)
        require_disk({out: 4 * (model.arch.weights + (0 if model.tied else model.arch.head_weights))})
        write_checkpoint(model, draft)


def export(source_name: str, out: Path, say: Say, layout: str = STANDALONE) -> dict[str, Any]:
    """Returns what the comparisons with the source found. The model must be one that `layout` builds."""
    origin = parse_origin(source_name)
    with new_folder(out) as draft, Cache().in_use() as cache:
        source = locate(origin, say, layout=layout)
        require_disk({cache.root: conversion_disk(source)})
        say("Exporting to MNN with llmexport, at 8 bits")
        with Runner(cache).call("exporting with llmexport", convert_source, source, Quantization()) as (
            figures,
            made,
        ):
            for path in made.iterdir():
                shutil.move(path, draft / path.name)
    return figures
