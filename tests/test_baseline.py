"""The benchmark's baseline graph is a fair one: it computes the same layer."""

import numpy as np

from benchmarks.stock import StockDecoder, stock_graphs
from pipeline.check.emulator import load_sample, sample_name
from pipeline.graph.interpreter import interpret
from tests.models import QWEN3, host_check, spec_of


def test_stock_attention_gives_what_ours_gives(tmp_path):
    spec = spec_of(QWEN3, history=128, chunks=(32, 1))
    part = spec.parts[host_check(spec).run(tmp_path)["samples"][0]]
    sample = load_sample(tmp_path / sample_name(part))
    for pair in zip(
        part.scheme.encode(stock_graphs(part, StockDecoder)).graphs, part.encode().graphs, strict=True
    ):
        stock, ours = (interpret(graph, sample[graph.name][0]).outputs for graph in pair)
        assert sorted(stock) == ["_mnn_o0", "_mnn_o1", "hidden_out"]
        for name, values in stock.items():
            np.testing.assert_allclose(values, ours[name], atol=0.02)
