"""Cold builds beside the stock route, a build with nothing changed, and every other command."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest

from benchmarks import jobs, models
from benchmarks.measure import Measured, measure
from pipeline.settings import DROPIN, EXACT, FP16, HANDOFF, INT16, STANDALONE
from pipeline.wording import format_size
from tests.packs import edit_manifest
from tests.standins.hub import serve

Rows = Iterator[tuple[str, str]]
JOB_TIMES = "job-times.txt"
# The layout, the scheme and whether it is checked. The default comes last.
VARIANTS = (
    (DROPIN, FP16, False),
    (DROPIN, FP16, True),
    (DROPIN, EXACT, True),
    (DROPIN, INT16, True),
    (HANDOFF, INT16, True),
    (STANDALONE, FP16, False),
    (STANDALONE, FP16, True),
)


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


def _cpu_by_job(work: Path) -> str:
    """Of the latest cold build."""
    return ", ".join(f"{job} {total:.1f}" for job, total in jobs.seconds_by_task(work / JOB_TIMES).items())


def _variant(download: Path, work: Path, layout: str, scheme: str, *options: object) -> tuple[Measured, str]:
    """A cold build for one chip, and the size of its folder."""
    run = _cold_build(
        download, work, "--chip", "v75", "--set", f"layout={layout}", "--set", f"scheme={scheme}", *options
    )
    (manifest,) = work.glob("dist/*/MANIFEST.json")
    size = sum(file["size"] for file in json.loads(manifest.read_text())["chips"]["v75"]["files"])
    return run, f"{_show(run)}, size {size / 1e9:.3f} GB"


def against_stock(download: Path, work: Path) -> Rows:
    """Each layout beside the stock route that does the same work. Leaves a checked default pack in `work`."""
    dequantize = _npupack(work, "dequantize", download, "--out", work / "checkpoint")
    shutil.rmtree(work / "checkpoint/mnn")
    models.copy_tokenizer(work / "checkpoint")
    export = measure("benchmarks.stock", "export", work / "checkpoint", work / "exported")
    shutil.rmtree(work / "checkpoint")
    stock = {}
    for mode in ("npu", "cpu"):
        compiled = measure("benchmarks.stock", mode, work / "exported", work / mode)
        shutil.rmtree(work / mode)
        stock[mode] = dequantize.wall + export.wall + compiled.wall
        steps = f"dequantize {dequantize.wall:.1f}, llmexport {export.wall:.1f}, compile {compiled.wall:.1f}"
        peak = format_size(max(export.peak, compiled.peak))
        yield f"stock route, attention on the {mode.upper()}", f"{stock[mode]:.1f} s ({steps}), peak {peak}"

    yield from _variants(download, work, stock)


def largest(download: Path, work: Path) -> Rows:
    """For a model too large for the stock route here. Leaves a checked default pack in `work`."""
    return _variants(download, work, {})


def _variants(download: Path, work: Path, stock: dict[str, float]) -> Rows:
    """A build without the check is of interest only beside the stock route's times."""
    walls = {}
    for layout, scheme, checked in VARIANTS:
        if not (checked or stock):
            continue
        run, shown = _variant(download, work, layout, scheme, *[] if checked else ["--no-check"])
        label = f"{layout} {scheme}, {'checked' if checked else 'no check'}"
        if stock:
            shown += f": {stock['cpu' if layout == DROPIN else 'npu'] / run.wall:.2f}x as fast as stock"
        yield label, shown
        if checked:
            walls[label] = run.wall
            yield "  CPU seconds by job", _cpu_by_job(work)
    default = walls.popitem()[1]
    for label, wall in walls.items():
        yield label, f"{wall / default:.2f}x the time of the checked default"


def on_the_pack(download: Path, work: Path) -> Rows:
    """What `against_stock` or `largest` left."""
    yield (
        "build with nothing changed",
        _show(_npupack(work, "build", download, "--chip", "v75", "--out", work / "dist")),
    )
    (pack,) = (path.parent for path in work.glob("dist/*/MANIFEST.json"))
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
