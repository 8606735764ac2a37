"""The report of `npupack check` for people."""

from itertools import groupby
from typing import Any

from pipeline.build.summary import describe_host_check, describe_loss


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
            largest = f"largest logit error {driven['largest_logit_error']:g}"
            lines.append(f"  against the download: {describe_loss(driven)}, {largest}")
    return "\n".join([*lines, f"{report['pack']} {'passed' if report['passed'] else 'FAILED'}."])
