"""The report of `npupack inspect`, in words. Binaries that are alike share their lines."""

from collections.abc import Iterator
from itertools import groupby

from pipeline.inspect.report import CYCLES, Report
from pipeline.wording import format_size, printable

MANIFESTS = {
    "npupack": "a manifest by npupack",
    "foreign": "another tool's manifest, which is not compared",
    "none": "no manifest",
    "unusable": "an unusable manifest",
}


def describe_report(report: Report) -> str:
    if report["kind"] == "binary":
        lines = list(_binary(report["binary"]))
    elif report["kind"] == "chip":
        lines = list(_chip(report["chip"], "llm.mnn"))
    else:
        lines = [line for pack in report["packs"] for line in _pack(pack)]
    return "\n".join(map(printable, lines))


def _pack(pack: Report) -> Iterator[str]:
    yield f"{pack['folder']}: a pack with {MANIFESTS[pack['manifest']]}"
    yield from _problems(pack)
    compared = (
        "llm.mnn and the manifest" if pack["manifest"] == "npupack" and not pack["problems"] else "llm.mnn"
    )
    for chip in pack["chips"]:
        yield from (f"  {line}" for line in _chip(chip, compared))


def _chip(chip: Report, compared: str) -> Iterator[str]:
    binaries = chip["binaries"]
    targets = "; ".join(dict.fromkeys(map(_target, binaries))) or "no binaries"
    yield f"{chip['folder']}: {_size(binaries)}, {targets}"
    for _, alike in groupby(binaries, _likeness):
        first, *others = group = list(alike)
        span = f" to {others[-1]['path']} ({len(group)} files)" if others else ""
        names = ", ".join(graph["name"] for graph in first["graphs"]) + (" and the like" if others else "")
        yield f"  {first['path']}{span}: {_size(group)}, graphs {names}"
        yield f"    {_settings([graph for binary in group for graph in binary['graphs']])}"
    yield from _cycles(chip[CYCLES]) if chip[CYCLES] else ()
    yield from _problems(chip) or [f"  The binaries agree with {compared}."]


def _cycles(prompts: list[Report]) -> Iterator[str]:
    yield "  estimated cycles of the NPU, which compare packs and are not a speed:"
    for prompt in prompts:
        tokens, read = prompt["tokens"], prompt["tokens_on_npu"]
        rest = f" for the first {read:,}, which fill the history" if read < tokens else ""
        yield f"    a prompt of {tokens:,} tokens: {prompt['cycles'] / 1e6:,.1f} million{rest}"


def _binary(binary: Report) -> Iterator[str]:
    yield f"{binary['path']}: {_size([binary])}, {_target(binary)}"
    for graph in binary["graphs"]:
        yield f"  graph {graph['name']}: {_settings([graph])}"
        width = max((len(tensor["name"]) for tensor in (*graph["inputs"], *graph["outputs"])), default=0)
        for side, tensors in (("in ", graph["inputs"]), ("out", graph["outputs"])):
            yield from (
                f"    {side} {t['name']:{width}}  {t['dtype']:7}  {list(t['shape'])}" for t in tensors
            )


def _problems(report: Report) -> list[str]:
    return [f"  FAULT: {problem}" for problem in report["problems"]]


def _size(binaries: list[Report]) -> str:
    return format_size(sum(binary["size"] for binary in binaries))


def _target(binary: Report) -> str:
    soc = binary["soc"] or f"soc_model {binary['soc_model']}"
    return (
        f"for {binary['chip']} ({soc}), built by {binary['build_id']}, needs QAIRT {binary['min_runtime']}+"
    )


def _likeness(binary: Report) -> object:
    return _target(binary), [
        (graph["optimization"], graph["vtcm_mb"], [t["shape"] for t in (*graph["inputs"], *graph["outputs"])])
        for graph in binary["graphs"]
    ]


def _settings(graphs: list[Report]) -> str:
    def each(key: str) -> str:
        return "/".join(dict.fromkeys(str(graph[key]) for graph in graphs))

    words = {None: "sharing not recorded", 0: "weights not shared"}
    sharing = dict.fromkeys(words.get(graph["shared_weight_bytes"], "weights shared") for graph in graphs)
    spill = format_size(max(graph["spill_fill_bytes"] for graph in graphs))
    return f"O{each('optimization')}, VTCM {each('vtcm_mb')} MB, spill buffer {spill}, {' or '.join(sharing)}"
