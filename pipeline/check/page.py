"""The report of `npupack check` as one self-contained HTML page."""

import html
import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from pipeline.check import measures
from pipeline.check.report import SIDES, describe_outcome, describe_prompt
from pipeline.wording import printable

PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 1200px; margin: 2em auto; padding: 0 1em }}
pre {{ background: #f5f5f5; padding: 1em; white-space: pre-wrap; font-size: 13px }}
.plots {{ display: grid; grid-template-columns: repeat(auto-fit, minmax(min(480px, 100%), 1fr)) }}
table {{ width: 100%; table-layout: fixed }} td {{ vertical-align: top }} th {{ text-align: left }}
figure {{ margin: 1em }} figcaption {{ color: #555 }} svg {{ width: 100%; height: auto }}
</style>
<h1>{title}</h1>
<pre>{summary}</pre>
{sections}
</html>
"""


def render_page(report: dict[str, Any], summary: str) -> bytes:
    """`summary` is the report as text. Chips with the same settings share their plots."""
    sections: dict[str, list[str]] = {}
    for chip, entry in report["chips"].items():
        sections.setdefault("".join(_figures(entry["host_detail"], entry["host"]["limits"])), []).append(chip)
    body = "".join(
        f'<h2>{", ".join(chips)}</h2><div class="plots">{plots}</div>' for plots, chips in sections.items()
    )
    title = f"{report['pack']}: check {'passed' if report['passed'] else 'failed'}"
    if report["passed"] and not report["complete"]:
        title = f"{report['pack']} {describe_outcome(report)}"
    text = "\n".join(filter(None, [summary, report["fault"]]))
    return PAGE.format(
        title=html.escape(title),
        summary=html.escape(text),
        sections=_replies(report) + body + _identity(report),
    ).encode()


def _replies(report: dict[str, Any]) -> str:
    """Chips with the same settings give the same replies, which are shown once."""
    tables = [
        f"<h3>{html.escape(describe_prompt(number, reply))}</h3>"
        f"<details><summary>The prompt</summary><pre>{html.escape(reply['prompt'])}</pre></details><table>"
        f"<tr>{''.join(f'<th>{title}' for title in SIDES.values())}"
        f"<tr>{''.join(f'<td><pre>{html.escape(reply[key])}</pre>' for key in SIDES)}</table>"
        for entry in report["chips"].values()
        for number, reply in enumerate(entry.get("replies", []), 1)
    ]
    return "".join(["<h2>Replies</h2>", *dict.fromkeys(tables)]) if tables else ""


def _identity(report: dict[str, Any]) -> str:
    """Exactly which pack the page is about."""
    pairing = report["pairs_with"]
    source = (
        f"{pairing['repo']} at revision {pairing['revision']}" if pairing["revision"] else "a local source"
    )
    files = [file for entry in report["chips"].values() for file in entry["files"]]
    lines = [
        f"Checked by npupack {report['npupack']}.",
        "",
        f"The pack is made from {source}, with these sha256 hashes:",
    ]
    lines += [f"{file['sha256']}  {file['path']}" for file in pairing["files"]]
    lines += ["", "The pack's own files:", f"{report['manifest_sha256']}  MANIFEST.json"]
    lines += [f"{file['sha256']}  {file['path']}" for file in files]
    text = "\n".join(map(printable, lines))
    return f"<h2>What was checked</h2><pre>{html.escape(text)}</pre>"


def _figures(detail: dict[str, Any], limits: dict[str, float]) -> list[str]:
    layers, positions, logits = detail["layers"], detail["positions"], detail["logits"]
    numbers = range(len(layers))

    def by_layer(figure: str) -> dict[str, list[float]]:
        return {name: [layer[figure].get(name, 0) for layer in layers] for name in layers[0][figure]}

    by_position = {"graph, worst layer": positions["graph_error"], "drift, last layer": positions["drift"]}
    headroom = {"headroom": [measures.FLOAT16_MAX / max(layer["peak"], 1) for layer in layers]}
    kl = []
    if logits:
        series, caption = (
            {"KL": logits["kl_by_position"]},
            "The pack's logits against the CPU model's, in nats.",
        )
        kl = [_plot("KL divergence by position", "position", logits["position"], series, None, caption)]
    gap = "The passage starts at position 0 and jumps, to end on the history's last slot."
    return [
        _plot("Graph error by layer", "layer", numbers, by_layer("graph_error"), limits["graph_error"],
              "The pack against its own weights in float32: relative error at the worst token."),
        _plot("Drift from the CPU model by layer", "layer", numbers, by_layer("drift"), limits["drift"],
              "Quantization and float16 together, accumulated: mean relative error."),
        _plot("Error by position", "position", positions["position"], by_position, None, gap),
        *kl,
        _plot("float16 headroom by layer", "layer", numbers, headroom, limits["headroom"],
              "How many times the layer's largest value fits into float16. Higher is safer."),
    ]  # fmt: skip


def _plot(
    title: str,
    axis: str,
    x: Sequence[int],
    series: Mapping[str, Sequence[float]],
    limit: float | None,
    caption: str,
) -> str:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    for name, values in series.items():
        axes.plot(x, values, ".-" if axis == "layer" else ".", label=name, linewidth=1, markersize=4)
    if limit:
        axes.axhline(limit, color="black", linestyle="--", linewidth=1, label="limit")
    axes.set_yscale("log", nonpositive="mask")
    axes.set(title=title, xlabel=axis)
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=6, frameon=False, fontsize=8)
    drawing = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "npupack"}):
        figure.savefig(drawing, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = drawing.getvalue()
    return f"<figure>{svg[svg.index('<svg') :]}<figcaption>{html.escape(caption)}</figcaption></figure>"
