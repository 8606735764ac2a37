"""Greedy replies of a decoder in float32, after it has read a prompt itself and after a pack has read it."""

from collections import Counter

import numpy as np

from pipeline.check import verdict
from pipeline.check.answers import handed_over
from pipeline.check.layout import Replies
from pipeline.check.measures import kl_divergence
from pipeline.check.reference import Branch, Reference
from pipeline.graph.interpreter import interpret
from pipeline.graph.ir import Array, Graph
from pipeline.mnn.driver import Driver, Plugin
from pipeline.mnn.simulate import Call, Feeds, call_plugin, cut_into_chunks, drive
from pipeline.settings import Limits
from pipeline.spec import PackSpec


def greedy_replies(spec: PackSpec, driver: Driver, limits: Limits, prompt: list[int], count: int) -> Replies:
    """Three replies advance together, so that each pass over the weights serves them all.

    They are the CPU model's own, the one after the pack, and the CPU model's own tokens after the pack.
    """
    model, reference = spec.model, Reference(spec.model)
    # The CPU reads a prompt's last token itself.
    hidden, own, replies = model.embed(prompt), list[Array](), Replies([], [], [], [])
    packs = [states[:-1] for states in _read_by_pack(spec, driver, limits, hidden, replies.clipped)]
    for layer in range(model.arch.layers):
        trace = reference.layer(layer, hidden, np.arange(len(prompt)))
        hidden = trace["hidden"]
        own += [trace["K"][:-1], trace["V"][:-1]]

    pasts, tokens = [own, packs, list(packs)], [prompt[-1]] * 3
    for position in range(len(prompt) - 1, len(prompt) - 1 + count):
        hidden = model.embed(tokens)
        for layer in range(model.arch.layers):
            branches = [Branch(1, *past[2 * layer : 2 * layer + 2]) for past in pasts]
            trace = reference.layer(layer, hidden, np.full(3, position), branches=branches)
            hidden = trace["hidden"]
            for row, past in enumerate(pasts):
                for index, name in enumerate("KV", 2 * layer):
                    past[index] = np.vstack([past[index], trace[name][row]])
        logits = reference.logits(hidden)
        alone, with_pack, led = logits.argmax(1).tolist()
        replies.alone.append(alone)
        replies.with_pack.append(with_pack)
        replies.kl.append(float(kl_divergence(logits[2:], logits[:1])[0]))
        replies.same.append(led == alone)
        tokens = [alone, with_pack, alone]
    return replies


def _read_by_pack(
    spec: PackSpec, driver: Driver, limits: Limits, embeddings: Array, clipped: Counter[str]
) -> list[Array]:
    """Each layer's K and V. The host runs the graphs, and no value may come near float16's end."""

    def run_plugin(plugin: Plugin, calls: list[Call]) -> list[Feeds]:
        part = spec.part_at(plugin.path)

        def execute(graph: Graph, call: Call) -> Feeds:
            run = interpret(graph, call.feeds)
            verdict.require_headroom(part.label, [run.peaks], limits)
            clipped.update(run.clipped)
            return run.outputs

        return call_plugin(plugin, part.encode().graphs, calls, execute)

    calls = cut_into_chunks([embeddings], spec.settings.chunks)
    return handed_over(calls, drive(driver.net, calls, run_plugin))
