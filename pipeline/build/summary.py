"""A finished chip folder and its check, in words."""

from itertools import groupby
from pathlib import Path
from typing import Any

from pipeline.pack.manifest import ChipEntry
from pipeline.units import format_size


def describe_chip(folder: Path, entry: ChipEntry) -> str:
    size = format_size(sum(file["size"] for file in entry["files"]))
    lines = [
        f"{folder}: {size}, for {entry['soc']} with QAIRT {entry['min_runtime']}+ and MNN {entry['min_mnn']}+"
    ]
    if check := entry["check"]:
        emulator = check["emulator"]
        lines += describe_host_check(check)
        error = max(emulator["error_by_chunk"].values())
        lines.append(f"compiled layer {emulator['layer']} on the emulator: error {error:.2%}")
    else:
        lines.append("not checked, so it cannot be published")
    return "\n  ".join(lines)


def describe_host_check(check: dict[str, Any]) -> list[str]:
    loss, float16, mnn = check["against_download"], check["float16"], check["mnn_runtime"]
    return [
        f"against the download: KL divergence {loss['kl']:g}, top-1 agreement {loss['top1']:.0%}",
        f"against the same integers in float32: worst error {max(check['graph_error'].values()):.2%}",
        f"float16 headroom: {float16['headroom']:g}x, least in layer {float16['layer']}",
        f"reader against MNN's CPU runtime: {_mnn(mnn)}",
    ]


def _mnn(result: dict[str, Any]) -> str:
    return f"error {result['error']:g}" if result["ran"] else f"NOT RUN, because {result['reason']}"


def describe_check(report: dict[str, Any]) -> str:
    """The report of `npupack check`, with exactly what was run."""
    lines = []
    for chip, entry in report["chips"].items():
        host = entry["host"]
        lines.append(f"{chip}, on the host: {host['tokens']} tokens, up to position {host['last_position']}")
        lines += [f"  {line}" for line in describe_host_check(host)]
        if driven := entry.get("driven"):
            chunks = ", ".join(
                str(real) if real == rows else f"{real} padded to {rows}" for real, rows in driven["chunks"]
            )
            lines.append(f"{chip}, driven by its llm.mnn: chunks of {chunks}")
            for how, group in groupby(driven["parts"], key=lambda part: part["ran"]):
                parts = list(group)
                files = " to ".join(dict.fromkeys([parts[0]["path"], parts[-1]["path"]]))
                errors = [part["error"] for part in parts if part["error"] is not None]
                lines.append(f"  {files}: {how}" + (f", worst error {max(errors):.2%}" if errors else ""))
            lines.append(
                f"  against the download: KL divergence {driven['kl']:g}, top-1 agreement "
                f"{driven['top1']:.0%}, "
                f"largest logit error {driven['largest_logit_error']:g}"
            )
    return "\n".join([*lines, f"{report['pack']} {'passed' if report['passed'] else 'FAILED'}."])
