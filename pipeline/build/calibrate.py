"""The job that measures a model's ranges for the `int16` scheme, once for all chips.

It drives the pack's own driver on the host with every graph still in float16, a part at a time.
"""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline import architecture as names
from pipeline import costs
from pipeline.errors import BadInput, CheckFailed
from pipeline.files.documents import read_prompts
from pipeline.files.paths import CALIBRATION_TEXT
from pipeline.graph import interface
from pipeline.graph.decoder import Balance, Role
from pipeline.graph.ir import Array, Graph
from pipeline.graph.rotary import slow_pairs
from pipeline.jobs.graph import Job
from pipeline.layouts.calibrated import Measured, calibrated_part, write_calibration
from pipeline.layouts.decoder import DecoderPart
from pipeline.mnn.driver import Driver, Plugin
from pipeline.mnn.simulate import Call, Feeds, call_plugin, engine_call
from pipeline.mnn.tokenizer import ChatTokenizer, with_tokenizer
from pipeline.pack.runtime_config import DRIVER
from pipeline.schemes.int16.balance import find_sinks, measure_balance, short
from pipeline.schemes.int16.lowering import used_levels
from pipeline.schemes.int16.outliers import set_apart
from pipeline.schemes.int16.ranges import Measurements, results
from pipeline.spec import PackSpec

CALIBRATION_RESULT = "calibration.json"
FEWEST_CHARACTERS = 1000
# The built-in text is cut to the first, and a user's to the second.
USUAL_TOKENS, MOST_TOKENS = 1024, 8192
WAY_OUT = "Correct it, or take `calibration` out of the recipe to use the built-in text."


def read_text(path: Path | None) -> list[str]:
    """The prompts of a user's calibration text, or of the built-in one."""
    path = path or CALIBRATION_TEXT
    if not path.is_file():
        raise BadInput(f"The calibration text {path} is not a file. {WAY_OUT}")
    prompts = read_prompts(path, MOST_TOKENS // 128)
    if sum(map(len, prompts)) < FEWEST_CHARACTERS:
        raise BadInput(
            f"The calibration text {path} has fewer than {FEWEST_CHARACTERS} characters, too few to show "
            f"the model's ranges. {WAY_OUT}"
        )
    return prompts


def calibration_job(spec: PackSpec, text: list[str], chips: int) -> Job:
    room = USUAL_TOKENS if text == read_text(None) else MOST_TOKENS
    cost = costs.calibration(spec, min(room, sum(map(len, text)) // 2), chips)
    return Job("calibration", "calibrating", calibrate, (spec, text, room), cost)


def calibrate(spec: PackSpec, text: list[str], room: int, out: Path, work: Path) -> None:
    """A job. It leaves the file that the pack ships."""
    tokens = with_tokenizer(spec.configs, spec.model.embedding.rows, work, _tokenize, text, room)
    calls, measured = _calls(spec, tokens), dict[str, Measured]()

    def run_plugin(plugin: Plugin, calls: list[Call]) -> list[Feeds]:
        measured[plugin.path], outputs = _measure(spec, plugin, calls)
        return outputs

    driver = Driver.parse(spec.small_files()[DRIVER])
    assert driver is not None
    spec.layout.drive(spec, driver, calls, run_plugin)
    count, parts = sum(call.count for call in calls), [measured[part.path] for part in spec.parts]
    (out / CALIBRATION_RESULT).write_bytes(
        write_calibration(count, hashlib.sha256("\n---\n".join(text).encode()).hexdigest(), parts)
    )


def _tokenize(tokenizer: ChatTokenizer, text: list[str], room: int) -> list[int]:
    """Each prompt in the chat template, cut to its share of the room."""
    tokens: list[int] = []
    for left, prompt in zip(range(len(text), 0, -1), text, strict=True):
        share = (room - len(tokens)) // left
        tokens += tokenizer.fit_prompt(prompt[: 16 * share], share)[0]
    return tokens


def _calls(spec: PackSpec, tokens: list[int]) -> list[Call]:
    """Whole chunks, spread from the first position to the last, since rotary turns K as positions grow.

    The last chunk starts a text of its own, as a prompt without a template does: trained models put their
    largest values on the first token, whichever it is.
    """
    rows, history = spec.settings.chunks[0], spec.settings.history
    count = max(3, -(-len(tokens) // rows))
    *chat, plain = np.split(spec.model.embed(np.resize(tokens, count * rows).tolist()), count)
    calls, at_once = [], history // rows
    for first in range(0, len(chat), at_once):
        chunks = chat[first : first + at_once]
        # Attention on the CPU takes no gaps, and needs none.
        last = history - rows if spec.parts[0].graphs[0].slots else (len(chunks) - 1) * rows
        positions = np.linspace(0, last, len(chunks)).astype(int).tolist()
        calls += [engine_call(chunk, rows, at) for chunk, at in zip(chunks, positions, strict=True)]
    return [*calls, engine_call(plain, rows, 0)]


def _measure(spec: PackSpec, plugin: Plugin, calls: list[Call]) -> tuple[Measured, list[Feeds]]:
    """What the part's graphs need to run in integers, and their outputs."""
    part, measured = spec.part_at(plugin.path), Measured()
    if isinstance(part, DecoderPart):
        if part.piece.role == Role.HEAD:
            # For one token it waits for its weights, so integers gain nothing. Nothing reads its logits.
            return measured, [{interface.LOGITS: np.zeros(1)} for _ in calls]
        keys, values = _keys_and_values(part, calls)
        sinks = find_sinks(_queries(part, calls[0]), keys) if part.piece.role == Role.LAYER else 0
        slow = slow_pairs(spec.model.frequencies, spec.settings.history)
        measured = measure_balance(keys, values, slow, sinks)
        if part.piece.role == Role.LAYER:
            name = names.in_layer(part.piece.layer, names.O)
            sink = Balance.for_queries(np.array(measured["sink"], np.float32), part.piece.arch.heads)
            weights = part.scheme.store(name, part.piece.linears[name])
            measured["sink_output"] = short(weights.values() @ sink.ravel())
        part = calibrated_part(part, measured)
    graphs = part.encode().graphs
    measurements, outputs = _run(graphs, plugin, calls)
    if outliers := measurements.outliers(graphs[0]):
        graphs = [set_apart(graph, outliers) for graph in graphs]
        measured["outliers"], (measurements, _) = outliers, _run(graphs, plugin, calls)
    return measured | {"levels": used_levels(graphs[0], measurements.levels(graphs[0]))}, outputs


def _run(graphs: list[Graph], plugin: Plugin, calls: list[Call]) -> tuple[Measurements, list[Feeds]]:
    from pipeline.graph.interpreter import interpret

    measurements = Measurements()

    def execute(graph: Graph, call: Call) -> Feeds:
        places = {tensor.name: place for place, tensor in enumerate(results(graph))}
        return interpret(
            graph, call.feeds, lambda name, values: measurements.add(places[name], values)
        ).outputs

    return measurements, call_plugin(plugin, graphs, calls, execute)


def _queries(part: DecoderPart, call: Call) -> Array:
    """A layer's Q alone, as [heads, tokens, head size]."""
    from pipeline.graph.interpreter import interpret

    (whole,) = replace(part, graphs=part.graphs[:1]).describe()
    ops = replace(whole, outputs=whole.taps["Q"]).pruned().ops
    inputs = [tensor for tensor in whole.inputs if any(tensor in op.inputs for op in ops)]
    (graph,) = part.scheme.encode([Graph(whole.name, inputs, whole.taps["Q"], ops)]).graphs
    return np.concatenate(list(interpret(graph, call.feeds).outputs.values()), 1)[0]


def _keys_and_values(part: DecoderPart, calls: list[Call]) -> Array:
    """A layer's K and V alone, as [2, KV heads, tokens, head size]."""
    from pipeline.graph.interpreter import interpret

    piece = replace(part.piece, role=Role.KEYS_AND_VALUES)
    (graph,) = replace(part, piece=piece, graphs=part.graphs[:1]).encode().graphs
    found = np.concatenate([interpret(graph, call.feeds).outputs[interface.NEW_KV] for call in calls], 2)
    if not np.isfinite(found).all():
        raise CheckFailed(
            f"The calibration failed at {part.label}: its K or V overflows float16, which the scheme int16 "
            "uses too. Try the layout dropin, which leaves such values to the CPU."
        )
    return found
