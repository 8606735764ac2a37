"""A finished chip's folder and its check, in words."""

import textwrap
from itertools import groupby, zip_longest
from pathlib import Path
from typing import Any

from pipeline.pack.manifest import ChipEntry, CpuEntry
from pipeline.wording import format_size, printable

SIDES = {"cpu_alone": "The CPU alone", "with_pack": "After the pack has read the prompt"}
COLUMN = 48

# What a KL divergence below each limit means for a reader of the replies.
LOSSES = (
    (0.02, "hardly changed this model"),
    (0.15, "changed this model a little"),
    (float("inf"), "made this model clearly worse than its source"),
)


def describe_cpu(folder: Path, entry: CpuEntry) -> str:
    size, build = format_size(sum(file["size"] for file in entry["files"])), entry["build"]
    first = f"{folder}: {size}, the CPU model, converted from the source"
    return "\n  ".join([first, *describe_conversion(build["check"])])


def describe_conversion(check: dict[str, Any]) -> list[str]:
    """What a conversion cost, in sentences. Packs of earlier releases hold only `kl` and `top1`."""
    verdict = next(words for limit, words in LOSSES if check["kl"] < limit)
    lines = [
        f"Rounding the weights {verdict}: it picks the source's next token in {check['top1']:.0%} of cases "
        f"(KL divergence {check['kl']:g}, where 0 means no change)."
    ]
    text = check.get("text", {})
    if names := text.get("other_ids"):
        lines.append(
            f"MNN cuts some text into other tokens than the source does, though the text itself survives. "
            f"These probes differ: {'; '.join(names)}."
        )
    elif text:
        chats = "chats, " * (text["template"] != "none")
        lines.append(f"MNN reads {chats}stop tokens and all {text['probes']} probe texts as the source does.")
    if lacking := text.get("template_lacks"):
        lines.append(
            f"The chat template uses {', '.join(lacking)}, which MNN lacks. Plain chats come out right; "
            "try others, such as chats with tools, before you rely on them."
        )
    return lines + check.get("limits", [])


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
    if figures and (npu := entry["build"].get("npu")):
        lines.insert(2, _share(npu))
    return "\n  ".join(lines)


def _share(npu: dict[str, Any]) -> str:
    return (
        f"on the NPU: {npu['weight_share'] * 100:g}% of the weights of its {npu['layers']} layers, in "
        f"{npu['calls_per_chunk']} calls a chunk, for prompts of {npu['fewest_tokens']} tokens or more"
    )


def describe_reply(reply: dict[str, Any], limit: float) -> str:
    return (
        f"replies: after the NPU has read a prompt of {reply['prompt_tokens']} tokens, the CPU picks the "
        f"same next token as on its own {reply['top1']:.0%} of the time (KL divergence {reply['kl']:g}; "
        f"the limit is {limit:g})"
    )


def describe_host_check(check: dict[str, Any]) -> list[str]:
    loss, float16, mnn = check["against_download"], check["float16"], check["mnn_runtime"]
    drift = f"drift {max(loss['drift'].values()):.1%}"
    return [
        describe_reply(check["reply"], check["limits"]["reply_kl"]),
        f"against the CPU model: {describe_loss(loss) if 'kl' in loss else drift}",
        f"against the pack's own weights in float32: worst error {max(check['graph_error'].values()):.2%}",
        f"float16 headroom: {float16['headroom']:g}x, least in layer {float16['layer']}",
        *_integers(check),
        f"npupack's reading of the CPU model against MNN's own runtime: {_mnn(mnn)}",
        *([_self_test(check["self_test"])] if "self_test" in check else []),
        *["the pack's CPU branch gives exactly the CPU model's logits"] * mnn.get("cpu_branch_exact", False),
    ]


def _self_test(result: dict[str, Any]) -> str:
    if not result["ran"]:
        return f"self-test for the phone: NOT RUN, because {result['reason']}"
    return f"self-test for the phone: error {result['error']:.1%} (the limit is {result['tolerance']:.0%})"


def _integers(check: dict[str, Any]) -> list[str]:
    if not (figures := check.get("integers")):
        return []
    clipped = f"{figures['clipped_activations']:,} 16-bit values"
    if figures["keys_and_values"]:
        clipped += (
            f", and {figures['clipped_keys_and_values']:,} of {figures['keys_and_values']:,} in K and V"
        )
    return [
        f"integers: {1 - figures['weights_in_float16'] / figures['weights']:.0%} of the layers' weights; "
        f"clipped on text that was not calibrated on: {clipped}"
    ]


def _mnn(result: dict[str, Any]) -> str:
    return f"error {result['error']:g}" if result["ran"] else f"NOT RUN, because {result['reason']}"


def _emulator(result: dict[str, Any]) -> str:
    error, counts = max(result["error_by_chunk"].values()), result["tokens_by_chunk"]
    return (
        f"compiled {' and '.join(result['parts'])} on the emulator: error {error:.2%}"
        + "".join(
            f", on {count} tokens in a chunk of {rows}" for rows, count in counts.items() if count < int(rows)
        )
        + ("" if result["same_bytes"] else "; the SDK compiled it to other bytes than the pack has")
    )


def describe_outcome(report: dict[str, Any]) -> str:
    """Of `npupack check`. Only a pack whose every binary ran has passed."""
    if not report["passed"]:
        return "FAILED"
    parts = [part for entry in report["chips"].values() for part in entry["driven"]["parts"]]
    ran = sum(part["error"] is not None for part in parts)
    return (
        "passed"
        if report["complete"]
        else f"is only partly checked: {ran} of {len(parts)} binaries ran, with no fault"
    )


def describe_check(report: dict[str, Any]) -> str:
    """The report of `npupack check`, with exactly what was run."""
    lines = []
    for chip, entry in report["chips"].items():
        host = entry["host"]
        lines.append(f"{chip}, on the host: {host['tokens']} tokens, up to position {host['last_position']}")
        lines += [f"  {line}" for line in describe_host_check(host)]
        for number, reply in enumerate(entry.get("replies", []), 1):
            lines.append(f"{chip}, {describe_prompt(number, reply)}")
            lines.append(f"  {describe_reply(reply, host['limits']['reply_kl'])}")
            lines += [f"  {line}" for line in _side_by_side(reply)]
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
            lines.append(f"  against the CPU model: {_driven(driven)}")
    return "\n".join([*lines, f"{report['pack']} {describe_outcome(report)}."])


def describe_prompt(number: int, reply: dict[str, Any]) -> str:
    words = " ".join(reply["prompt"].split())
    start, cut = printable(words[:50]) + "..." * (len(words) > 50), ", cut to fit the history" * reply["cut"]
    wide, narrow = reply["clipped_activations"], reply["clipped_keys_and_values"]
    return (
        f'prompt {number} ("{start}"{cut}): the replies {"are the same" if reply["identical"] else "differ"}'
        + (f"; {wide:,} 16-bit values and {narrow:,} in K and V were clipped" if wide or narrow else "")
    )


def _side_by_side(reply: dict[str, Any]) -> list[str]:
    columns = [
        [
            title,
            "-" * len(title),
            *(
                line
                for text in reply[key].split("\n")
                for line in textwrap.wrap(printable(text), COLUMN) or [""]
            ),
        ]
        for key, title in SIDES.items()
    ]
    return [f"{left:<{COLUMN}} | {right}".rstrip() for left, right in zip_longest(*columns, fillvalue="")]


def _driven(driven: dict[str, Any]) -> str:
    if not driven["logit_rows"]:
        return f"K and V drift by {driven['kv_drift']:.1%}"
    return f"{describe_loss(driven)}, largest logit error {driven['largest_logit_error']:g}"
