"""A pack is always built from an MNN download. Any other source first becomes one."""

from dataclasses import asdict, dataclass
from pathlib import Path

from pipeline.build import tasks
from pipeline.build.runner import Runner, job_key
from pipeline.files.hashing import FileEntry
from pipeline.jobs.cache import Entry
from pipeline.jobs.machine import require_disk
from pipeline.pack.manifest import CPU, CpuEntry
from pipeline.settings import Quantization
from pipeline.source.locate import Say, Source
from pipeline.source.selection import MNN, TRANSFORMERS

# Disk that a conversion needs, per byte of its source: all but a checkpoint pass through float32.
CONVERSION_DISK = {TRANSFORMERS: 1.0}
THROUGH_FLOAT32 = 10.0


@dataclass(frozen=True)
class Download:
    """The MNN model's folder and files. `cpu` is its manifest entry if it was made here."""

    folder: Path
    files: list[FileEntry]
    cpu: CpuEntry | None = None


def conversion_disk(source: Source) -> float:
    return sum(entry["size"] for entry in source.files) * CONVERSION_DISK.get(source.kind, THROUGH_FLOAT32)


def convert(source: Source, quantization: Quantization, runner: Runner, say: Say) -> Entry:
    """The source through llmexport, from the cache if it was converted before."""
    key = job_key("export", source.files, quantization)
    if entry := runner.cache.get(key):
        return entry
    require_disk({runner.cache.root: conversion_disk(source)})
    say(f"Exporting to MNN with llmexport, at {quantization.bits} bits")
    return runner.run_and_keep(key, "exporting with llmexport", tasks.convert, source, quantization)


def as_download(source: Source, quantization: Quantization, runner: Runner, say: Say) -> Download:
    if source.kind == MNN:
        return Download(source.folder, source.files)
    entry = convert(source, quantization, runner, say)
    files: list[FileEntry] = [{**file, "path": f"{CPU}/{file['path']}"} for file in entry.files]
    build = {"source_format": source.kind, "quantization": asdict(quantization), "check": entry.result}
    return Download(entry.folder, entry.files, {"files": files, "build": build})
