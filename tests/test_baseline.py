"""The benchmark's baseline graph is a fair one: it computes the same layer."""

import numpy as np

from benchmarks.stock import StockDecoder
from pipeline.check.host import HostCheck
from pipeline.check.interpreter import interpret
from pipeline.graph.decoder import Decoder
from pipeline.graph.parts import Part
from pipeline.mnn.model import read_model
from pipeline.schemes.fp16 import quantize
from pipeline.settings import Settings
from tests.models import QWEN3


def test_stock_attention_gives_what_ours_gives():
    model = read_model(QWEN3)
    check = HostCheck(model, Settings(128, (32, 1)), list(range(128)))
    check.run()
    part = Part(check.sample_layer)
    weights = quantize(model.tensors.of(part))
    for rows, feeds in check.sample.items():
        stock, ours = (
            interpret(decoder(model.arch, part, weights, rows, 128).build(), feeds).outputs
            for decoder in (StockDecoder, Decoder)
        )
        assert sorted(stock) == ["_mnn_o0", "_mnn_o1", "hidden_out"]
        for name, values in stock.items():
            np.testing.assert_allclose(values, ours[name], atol=0.02)
