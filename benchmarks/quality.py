"""The check's figures on trained models: its margins, and what each scheme costs a reply."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measure import measure
from pipeline.settings import EXACT, FP16, HANDOFF, INT16, STANDALONE


def _check(source: Path, work: Path, layout: str, scheme: str) -> dict[str, Any]:
    settings = ("--set", f"layout={layout}", "--set", f"scheme={scheme}")
    measure(
        "pipeline",
        "build",
        source,
        "--chip",
        "v75",
        "--out",
        work / "dist",
        *settings,
        NPUPACK_CACHE=work / "cache",
    )
    (manifest,) = work.glob("dist/*/MANIFEST.json")
    check = json.loads(manifest.read_text())["chips"]["v75"]["check"]
    for name in ("cache", "dist"):
        shutil.rmtree(work / name)
    return check


def _margins(check: dict[str, Any]) -> str:
    loss = check["against_download"]
    figures = {
        "reply KL": check["reply"]["kl"],
        "mean graph error": check["mean_graph_error"],
        "graph error": max(check["graph_error"].values()),
        "emulator": max(check["emulator"]["error_by_chunk"].values()),
        "reader": check["mnn_runtime"]["error"],
        "drift": max(loss["drift"].values()),
        **{name: loss[name] for name in ("kl", "top1") if name in loss},
        "headroom": check["float16"]["headroom"],
    }
    return ", ".join(f"{name} {value:g}" for name, value in figures.items())


def figures(checkpoint: Path, download: Path, work: Path) -> Iterator[tuple[str, str]]:
    """`download` is the checkpoint at 4 bits. A handoff pack hands the CPU what a standalone pack would."""
    yield "checkpoint, standalone fp16", _margins(_check(checkpoint, work, STANDALONE, FP16))
    default = _check(download, work, STANDALONE, FP16)
    yield "4-bit, standalone fp16", _margins(default)
    for scheme in (EXACT, INT16):
        check = _check(download, work, HANDOFF, scheme)
        yield f"4-bit, handoff {scheme}", _margins(check)
        yield f"the reply's KL, {scheme} over fp16", f"{check['reply']['kl'] / default['reply']['kl']:.3g}x"
