"""The numerical check can fail: each planted fault is caught, and located."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from pipeline import architecture as names
from pipeline.check import passage, reader
from pipeline.errors import CheckFailed
from pipeline.graph import interface, interpreter, rotary
from pipeline.graph.builder import Builder
from pipeline.graph.decoder import Decoder
from pipeline.graph.ir import PerAxis
from pipeline.mnn import simulate
from pipeline.mnn.model import read_model
from pipeline.schemes.fp16 import EightBitScheme
from tests import planted
from tests.cli import npupack
from tests.models import (
    DOWNLOADS,
    FIXTURES,
    QWEN3,
    SMALL,
    build,
    copy_of,
    host_check,
    random_checkpoint,
    spec_of,
)
from tests.packs import read_files


def verdict(spec=None):
    """The message, which names the same place and cause if the layers are checked as large ones."""
    messages = []
    for large in (passage.LARGE_PART, 0):
        with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as out:
            patch.setattr(passage, "LARGE_PART", large)
            with pytest.raises(CheckFailed) as failure:
                host_check(spec or spec_of(QWEN3)).run(Path(out))
        messages.append(str(failure.value))
    assert len({(message.partition(":")[0], message.partition("\n")[2]) for message in messages}) == 1
    return messages[0]


def test_with_no_fault_the_passage_reaches_the_end_of_the_history(tmp_path):
    figures = host_check(spec_of(QWEN3)).run(tmp_path)
    positions = figures["positions"]["position"]
    assert (len(positions), positions[0], positions[-1]) == (513, 0, 2047)
    assert max(figures["positions"]["graph_error"]) < 0.005


def test_rotary_angles_in_float16(monkeypatch):
    def tables(frequencies, settings):
        angles = np.outer(np.arange(2176).astype(np.float16), frequencies.astype(np.float16)).astype(
            np.float32
        )
        return {
            interface.COS: np.hstack([np.cos(angles)] * 2),
            interface.SIN: np.hstack([-np.sin(angles), np.sin(angles)]),
        }

    monkeypatch.setattr(rotary, "rotary_tables", tables)
    message = verdict()
    assert "layer 0, tensor Q" in message
    assert "angles are computed in float16" in message


def test_a_wrong_rope_theta(monkeypatch):
    real = rotary.rotary_tables
    monkeypatch.setattr(
        rotary, "rotary_tables", lambda _, settings: real(1e4 ** -(np.arange(32) / 32), settings)
    )
    message = verdict()
    assert "layer 0, tensor Q" in message
    assert "a wrong rope theta" in message


def test_a_norm_whose_output_overflows():
    spec = spec_of(QWEN3)
    spec.model.tensors.norms[names.in_layer(1, names.MLP_NORM)][5] = 60000
    message = verdict(spec)
    assert "layer 1, tensor RmsNorm" in message
    assert "a norm whose output overflows" in message


def test_a_norm_of_separate_ops_whose_squares_overflow(monkeypatch, outlier):
    def norm(self, x, name, scale=1):
        inverse = self.b.op("InverseRootMean", [self.b.multiply(x, x)], (*x.shape[:-1], 1))
        return self.b.multiply(
            self.b.multiply(x, inverse), self.b.constant(name, self.piece.norms[name] * scale)
        )

    monkeypatch.setitem(
        interpreter.ARITHMETIC, "InverseRootMean", lambda op, x: (x.mean(-1, True) + 1e-6).rsqrt()
    )
    monkeypatch.setattr(Decoder, "norm", norm)
    message = verdict(spec_of(outlier / "cpu"))
    assert "layer 1, tensor ElementWiseMultiply" in message
    assert "overflows float16" in message


def test_block_scales_read_as_per_channel(monkeypatch):
    real, name = EightBitScheme.store, names.in_layer(1, names.UP)

    def store(self, own, matrix):
        stored, scales = real(self, own, matrix), np.frombuffer(matrix.alpha.read(), np.float32)[1::2]
        return replace(stored, encoding=PerAxis(scales[: matrix.rows].copy())) if own == name else stored

    monkeypatch.setattr(EightBitScheme, "store", store)
    message = verdict()
    assert f"tensor {name}" in message
    assert "block scales read as per-channel" in message


@pytest.mark.parametrize(("pair", "tensor"), [((names.GATE, names.UP), "hidden"), ((names.K, names.V), "K")])
def test_two_tensors_swapped(pair, tensor, monkeypatch):
    real, (a, b) = Decoder.slices, (names.in_layer(1, name) for name in pair)
    monkeypatch.setattr(
        Decoder, "slices", lambda self, x, name, *rest: real(self, x, {a: b, b: a}.get(name, name), *rest)
    )
    message = verdict()
    assert f"layer 1, tensor {tensor}:" in message
    assert "two tensors swapped" in message


@pytest.mark.parametrize("chunk", [128, 1])
def test_a_feed_forward_that_is_wrong_at_one_chunk_size(chunk, monkeypatch):
    real = Builder.silu
    monkeypatch.setattr(Builder, "silu", lambda self, x: x if x.shape[0] == chunk else real(self, x))
    assert "layer 0, tensor hidden" in verdict()


def test_a_wrong_head(monkeypatch):
    real = Builder.rms_norm

    def reversing(self, x, name, gamma, eps):
        return real(self, x, name, gamma[::-1] if name == "model_norm" else gamma, eps)

    monkeypatch.setattr(Builder, "rms_norm", reversing)
    assert "lm_head, tensor logits" in verdict()


def test_a_wrong_kv_head_mapping(monkeypatch):
    real = Decoder.with_history
    monkeypatch.setattr(Decoder, "with_history", lambda self, new: real(self, new)[::-1])
    message = verdict()
    assert "layer 0, tensor attention" in message
    assert "which KV head" in message


@pytest.mark.parametrize("diagonal", [0, 2])
def test_a_mask_off_by_one(diagonal, monkeypatch):
    def mask(rows):
        return np.triu(np.full((rows, rows), -3e38, np.float32), diagonal)[None, None]

    monkeypatch.setattr(simulate, "causal_mask", mask)
    message = verdict()
    assert "layer 0, tensor attention" in message
    assert "mask" in message


def test_the_cpu_is_handed_v_for_k(monkeypatch):
    real = Decoder.layer

    def layer(self, x):
        result = real(self, x)
        self.new_kv.reverse()
        return result

    monkeypatch.setattr(Decoder, "layer", layer)
    assert "layer 0, tensor kv_out" in verdict()


def test_rows_with_outliers_lose_too_much():
    spec = spec_of(QWEN3)
    model, name = spec.model, names.in_layer(1, names.V)
    matrix = model.tensors.linears[name]
    weights = matrix.dense()
    weights[:, 7], model.tensors.norms[names.in_layer(1, names.INPUT_NORM)][7] = 200, 0
    data = replace(matrix.data, size=weights.size * 2, content=weights.astype(np.float16).tobytes())
    model.tensors.linears[name] = replace(matrix, encoding="float16", bits=16, data=data)
    spec.parts[1].piece.linears[name] = model.tensors.linears[name]
    message = verdict(spec)
    assert "layer 1, tensor V" in message
    assert "outliers in the rows" in message


@pytest.mark.parametrize("name", [path.name for path in DOWNLOADS if "master" not in path.name])
def test_a_large_model_meets_mnn_in_windows_that_cover_every_layer(name, monkeypatch, tmp_path):
    model = read_model(FIXTURES / name)
    monkeypatch.setattr(reader, "WINDOW_WEIGHTS", model.arch.layer_weights)
    assert reader.compare_with_mnn(model, tmp_path)["windows"] == 2
    model.tensors.norms[names.in_layer(1, names.MLP_NORM)][:] *= 1.05
    with pytest.raises(CheckFailed, match="at layer 1, tensor hidden"):
        reader.compare_with_mnn(model, tmp_path)


def build_with(faults, model, tmp_path, settings=SMALL):
    finished = planted.build(model, tmp_path, *settings, faults=faults)
    assert finished.returncode == 1, finished.stderr
    assert not list(tmp_path.glob("dist/*"))
    return finished.stderr


def test_a_reader_that_swaps_q_norm_and_k_norm(tmp_path):
    message = build_with([planted.reader_swaps_norms], QWEN3, tmp_path)
    assert "at layer 1" in message
    assert "Likely cause: the reader" in message


def test_a_driver_that_is_wrong_only_as_it_ships(tmp_path):
    message = build_with([planted.the_draft_gets_another_driver], QWEN3, tmp_path)
    assert "layer 1, tensor Q" in message
    assert "rotary tables" in message


def test_a_shipped_binary_that_is_not_the_emulated_one(tmp_path):
    assert "it is not the binary that ran on the emulator" in build_with(
        [planted.another_compile_ships], QWEN3, tmp_path
    )


def test_a_shape_that_only_compiled_code_gets_wrong(tmp_path):
    npupack("export", random_checkpoint(tmp_path / "model"), "--out", tmp_path / "download")
    message = build_with([planted.norm_before_transposing], tmp_path / "download", tmp_path)
    assert "tensor K: compiled for v75, at chunk size 32" in message
    assert "the compiler gets an op wrong" in message


@pytest.mark.parametrize("shape", [{}, {"num_attention_heads": 16, "num_key_value_heads": 8}])
def test_such_a_shape_in_a_large_layer_whose_chunk_has_blank_rows(shape, tmp_path):
    npupack("export", random_checkpoint(tmp_path / "model", **shape), "--out", tmp_path / "download")
    faults = [planted.norm_before_transposing, planted.every_layer_is_large]
    message = build_with(faults, tmp_path / "download", tmp_path, ("--set", "history=384"))
    assert "compiled for v75, at chunk size 128" in message


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_leave_the_previous_pack_alone(value, tmp_path):
    folder = copy_of(QWEN3, tmp_path)
    before = read_files(build(folder, tmp_path / "good").parent)
    name = names.in_layer(1, names.DOWN)
    with (folder / "llm.mnn.weight").open("r+b") as weights:
        weights.seek(read_model(folder).tensors.linears[name].alpha.offset + 4)
        weights.write(np.float32(value).tobytes())
    assert f"{name} holds a NaN or an infinite value in row 0" in build(folder, tmp_path / "dist", status=1)
    assert not (tmp_path / "dist").exists()
    assert "never mixes downloads" in build(folder, tmp_path / "good", status=2)
    assert read_files(tmp_path / "good") == before


def with_residual(peak):
    """One channel of the residual stream jumps to about `peak` in layer 0, as Qwen3's does."""

    def change(model):
        model.model.embed_tokens.weight[:, 0] = 40
        layer = model.model.layers[0]
        layer.self_attn.o_proj.weight[0] = 0
        layer.mlp.gate_proj.weight[0] = layer.mlp.up_proj.weight[0] = torch.eye(64)[0]
        layer.post_attention_layernorm.weight[0] = 1
        layer.mlp.down_proj.weight[3] = torch.eye(128)[0] * peak / 64
        model.model.layers[1].mlp.up_proj.weight[9] = 0

    return change


@pytest.fixture(scope="module")
def outlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outlier")
    return build(random_checkpoint(folder / "model", change=with_residual(15000)), folder / "dist")


def test_an_all_zero_row_and_an_outlier_of_15000_build_and_pass(outlier):
    check = json.loads((outlier / "MANIFEST.json").read_text())["chips"]["v75"]["check"]
    assert check["passed"]
    assert 14000 <= check["float16"]["peak"] <= 17000
    assert not read_model(outlier / "cpu").tensors.linears[names.in_layer(1, names.UP)].dense()[9].any()


def test_a_residual_past_float16(tmp_path):
    def twice(model):
        with_residual(45000)(model)
        model.model.layers[1].self_attn.o_proj.bias[3] = 45000

    checkpoint = random_checkpoint(tmp_path / "model", change=twice, attention_bias=True)
    message = build(checkpoint, tmp_path / "dist", status=1)
    assert "layer 1, tensor ElementWiseAdd" in message
    assert "a residual stream that outgrows float16" in message
    assert not (tmp_path / "dist").exists()
