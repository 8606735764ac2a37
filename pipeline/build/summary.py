"""A finished chip folder and its check, in words."""

from pathlib import Path
from typing import Any

from pipeline.pack.manifest import ChipEntry, CpuEntry
from pipeline.wording import format_size


def describe_cpu(folder: Path, entry: CpuEntry) -> str:
    size, build = format_size(sum(file["size"] for file in entry["files"])), entry["build"]
    loss = describe_loss(build["check"])
    return f"{folder}: {size}, the MNN model that the phone's CPU runs\n  against the source: {loss}"


def describe_loss(figures: dict[str, Any]) -> str:
    return f"KL divergence {figures['kl']:g}, top-1 agreement {figures['top1']:.0%}"


def describe_chip(folder: Path, entry: ChipEntry, *, figures: bool) -> str:
    """Ask for the check's `figures` only if this release made them: the format leaves them open."""
    size = format_size(sum(file["size"] for file in entry["files"]))
    lines = [
        f"{folder}: {size}, for {entry['soc']} with QAIRT {entry['min_runtime']}+ and MNN {entry['min_mnn']}+"
    ]
    if not (check := entry["check"]):
        lines.append("not checked, so it cannot be published")
    elif figures:
        lines += [*describe_host_check(check), _emulator(check["emulator"])]
    else:
        lines.append("passed the check when it was built")
    return "\n  ".join(lines)


def describe_host_check(check: dict[str, Any]) -> list[str]:
    loss, float16, mnn = check["against_download"], check["float16"], check["mnn_runtime"]
    return [
        f"against the download: {describe_loss(loss)}",
        f"against the same integers in float32: worst error {max(check['graph_error'].values()):.2%}",
        f"float16 headroom: {float16['headroom']:g}x, least in layer {float16['layer']}",
        f"reader against MNN's CPU runtime: {_mnn(mnn)}",
    ]


def _mnn(result: dict[str, Any]) -> str:
    return f"error {result['error']:g}" if result["ran"] else f"NOT RUN, because {result['reason']}"


def _emulator(result: dict[str, Any]) -> str:
    error, counts = max(result["error_by_chunk"].values()), result["tokens_by_chunk"]
    return f"compiled layer {result['layer']} on the emulator: error {error:.2%}" + "".join(
        f", on {count} tokens in a chunk of {rows}" for rows, count in counts.items() if count < int(rows)
    )
