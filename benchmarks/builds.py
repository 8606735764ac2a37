"""Cold builds beside the stock route, a build with nothing changed, and every other command."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from benchmarks import graphs, jobs, models
from benchmarks.measure import Measured, measure
from pipeline.build.compile import compile_part
from pipeline.files.cores import usable_cores
from pipeline.wording import format_size
from tests.packs import edit_manifest
from tests.standins.hub import serve

Rows = Iterator[tuple[str, str]]
JOB_TIMES = "job-times.txt"


def _npupack(work: Path, *arguments: object, module: str = "pipeline", **environment: object) -> Measured:
    return measure(module, *arguments, NPUPACK_CACHE=work / "cache", **environment)


def _show(run: Measured) -> str:
    return f"{run.wall:.1f} s, {run.cpu:.1f} CPU s, peak {format_size(run.peak)}"


def _cold_build(download: Path, work: Path, *options: object) -> Measured:
    for name in ("cache", "dist"):
        shutil.rmtree(work / name, ignore_errors=True)
    (work / JOB_TIMES).unlink(missing_ok=True)
    times = {jobs.VARIABLE: work / JOB_TIMES}
    return _npupack(work, "build", download, "--out", work / "dist", *options, module=jobs.__name__, **times)


def _check_against_compile(work: Path, compiler: float) -> Rows:
    """Of the latest cold build. `compiler` is the time inside Qualcomm's library alone."""
    seconds = jobs.seconds_by_task(work / JOB_TIMES)
    for task, total in seconds.items():
        yield f"CPU time, {task}", f"{total:.1f} s"
    compiling, checking = seconds.pop(compile_part.__name__), sum(seconds.values())
    ratios = f"{checking / compiling:.2f}x the compile's, {checking / compiler:.2f}x the compiler's own"
    yield "the check's CPU time", f"{checking:.1f} s: {ratios}"


def against_stock(download: Path, work: Path) -> Rows:
    """One chip. Leaves a checked pack in `work`."""
    dequantize = _npupack(work, "dequantize", download, "--out", work / "checkpoint")
    shutil.rmtree(work / "checkpoint/mnn")
    models.copy_tokenizer(work / "checkpoint")
    export = measure("benchmarks.stock", "export", work / "checkpoint", work / "exported")
    shutil.rmtree(work / "checkpoint")
    npu, cpu = (measure("benchmarks.stock", mode, work / "exported", work / mode) for mode in ("npu", "cpu"))
    baseline = dequantize.wall + export.wall + npu.wall
    steps = f"dequantize {dequantize.wall:.1f}, llmexport {export.wall:.1f}, compile {npu.wall:.1f}"
    yield "stock route", f"{baseline:.1f} s ({steps}), peak {format_size(max(export.peak, npu.peak))}"
    yield "stock route, attention on the CPU", f"{dequantize.wall + export.wall + cpu.wall:.1f} s"

    compiler = graphs.compiler_seconds(models.spec_of(download), work)
    yield "the compiler's own CPU time", f"{compiler:.1f} s"
    bare = _cold_build(download, work, "--chip", "v75", "--no-check")
    floor = bare.wall / (compiler / usable_cores())
    yield (
        "cold build, no check",
        f"{_show(bare)}: {baseline / bare.wall:.2f}x faster, {floor:.2f}x the compiler's time per core",
    )
    checked = _cold_build(download, work, "--chip", "v75")
    yield "cold build, checked", f"{_show(checked)}: {baseline / checked.wall:.2f}x faster"
    yield from _check_against_compile(work, compiler)


def two_chips(download: Path, work: Path) -> Rows:
    """For a model too large for the stock route here. Leaves a checked pack in `work`."""
    yield (
        "cold build, checked, v75 and v81",
        _show(_cold_build(download, work, "--chip", "v75,v81", "--jobs", "2")),
    )


def on_the_pack(name: str, download: Path, work: Path) -> Rows:
    """What `against_stock` or `two_chips` left."""
    yield (
        "build with nothing changed",
        _show(_npupack(work, "build", download, "--chip", "v75", "--out", work / "dist")),
    )
    (pack,) = (path.parent for path in work.glob("dist/*/MANIFEST.json"))
    for chip, entry in json.loads((pack / "MANIFEST.json").read_text())["chips"].items():
        size, published = sum(file["size"] for file in entry["files"]), models.PUBLISHED_BYTES.get(name)
        yield (
            f"size, {chip}",
            f"{size / 1e9:.3f} GB"
            + (f", {size / published - 1:+.1%} against the published" if published else ""),
        )
    yield "inspect", _show(_npupack(work, "inspect", pack))
    yield "manifest", _show(_npupack(work, "manifest", pack, "--source", download))
    yield "audit", _show(_npupack(work, "audit", pack))


def conversions(download: Path, work: Path) -> Rows:
    yield "dequantize", _show(_npupack(work, "dequantize", download, "--out", work / "checkpoint"))
    yield "export", _show(_npupack(work, "export", work / "checkpoint", "--out", work / "export"))


def publish(work: Path) -> Rows:
    """To the tests' stand-in for the Hub, on loopback, so this is npupack's share and not the network's."""
    (pack,) = (path.parent for path in work.glob("dist/*/MANIFEST.json"))
    # Only a pack with a revision is published, and a random model has none.
    edit_manifest(pack, lambda manifest: manifest["pairs_with"].update(repo="bench/model", revision="0" * 40))
    with pytest.MonkeyPatch.context() as patch, serve(patch, work) as hub:
        hub.seed("bench/packs", {})
        for label in ("publish", "publish again"):
            yield label, _show(_npupack(work, "publish", pack, "--repo", "bench/packs", **hub.env))
