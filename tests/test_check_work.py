"""The check's fixed work: the rows that a large layer keeps, the emulator's chunk, and MNN's windows."""

import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.models import SHAPES
from pipeline.build.tasks import PartSpec
from pipeline.check import passage, reader
from pipeline.check.compiled import hold_to_host
from pipeline.check.host import HostCheck
from pipeline.check.interpreter import interpret
from pipeline.check.passage import chosen_rows
from pipeline.chips import CHIPS
from pipeline.errors import CheckFailed
from pipeline.graph.interface import CHUNK_MASK, HIDDEN_IN, HIDDEN_OUT, HISTORY_MASK
from pipeline.graph.parts import Part
from pipeline.mnn.model import read_model
from pipeline.settings import Settings
from tests import planted
from tests.models import QWEN3, random_checkpoint

TOKENS = np.random.default_rng(0).integers(0, 500, 600).tolist()


def test_a_small_layer_keeps_every_row():
    assert chosen_rows(SHAPES["0.6b"], 128).tolist() == list(range(128))


def test_a_large_layer_keeps_a_row_in_every_tile_and_at_every_place():
    assert len(chosen_rows(SHAPES["1.7b"], 128)) == 32
    for rows in range(1, 513):
        chosen = chosen_rows(SHAPES["1.7b"], rows)
        assert chosen[0] == 0
        assert set(chosen // 32) == set(np.arange(rows) // 32)
        assert set(chosen % 32) == set(np.arange(rows) % 32)


@pytest.fixture
def large(monkeypatch):
    """The emulator's chunk of 128 for a first layer that counts as large, and the host's run of it."""
    monkeypatch.setattr(passage, "LARGE_LAYER", 0)
    model = read_model(QWEN3)
    check = HostCheck(model, Settings(), TOKENS)
    check._check_layer(Part(0))
    feeds, graph = check.sample[128], PartSpec.of(model, Part(0), Settings()).graphs()[0]
    return check, feeds, interpret(graph, feeds).outputs


def test_the_chunk_has_a_real_history_and_its_blank_rows_stay_zero(large):
    check, feeds, outputs = large
    assert (feeds[HISTORY_MASK] == 0).sum() == 384
    assert (check.sample[1][HISTORY_MASK] == 0).sum() == 512
    assert check.sample[1][CHUNK_MASK].item() == 0
    for values in (feeds[HIDDEN_IN], outputs[HIDDEN_OUT]):
        assert np.flatnonzero(values.any(axis=(1, 2))).tolist() == chosen_rows(check.model.arch, 128).tolist()


def test_the_chunk_repeats_what_the_first_token_of_the_passage_gave(large):
    check, _, outputs = large
    np.testing.assert_allclose(outputs[HIDDEN_OUT][0, 0], check.pack_hidden[0], atol=1e-3)


def test_compiled_code_that_is_wrong_in_one_tile_or_at_one_place_is_caught(large):
    check, feeds, expected = large
    tokens, rows = chosen_rows(check.model.arch, 128), np.arange(128)
    assert hold_to_host(Part(0), CHIPS["v75"], feeds, expected, expected, tokens) == 0
    for wrong in [rows // 32 == tile for tile in range(4)] + [rows % 32 == place for place in range(32)]:
        found = expected | {HIDDEN_OUT: np.where(wrong[:, None, None], 0, expected[HIDDEN_OUT])}
        with pytest.raises(CheckFailed, match="tensor hidden"):
            hold_to_host(Part(0), CHIPS["v75"], feeds, found, expected, tokens)


@pytest.mark.parametrize(("rows", "passes", "fails"), [(128, 0.04, 0.07), (1, 0.12, 0.18)])
def test_only_a_single_token_may_have_a_coarser_hidden_state(rows, passes, fails, large):
    check = large[0]
    graphs = PartSpec.of(check.model, Part(0), Settings()).graphs()
    feeds = check.sample[rows]
    expected = interpret(graphs[rows == 1], feeds).outputs

    def hold(share):
        hidden = expected[HIDDEN_OUT] + share * (expected[HIDDEN_OUT] - feeds[HIDDEN_IN])
        return hold_to_host(Part(0), CHIPS["v75"], feeds, expected | {HIDDEN_OUT: hidden}, expected, slice(1))

    assert hold(passes) == pytest.approx(passes, abs=0.01)
    with pytest.raises(CheckFailed, match=f"chunk size {rows}"):
        hold(fails)


@pytest.mark.parametrize(("faults", "tokens"), [([], 128), ([planted.every_layer_is_large], 32)])
def test_the_build_says_how_many_tokens_the_emulator_had(faults, tokens, tmp_path):
    finished = planted.build(QWEN3, tmp_path, "--set", "history=384", faults=faults)
    assert finished.returncode == 0, finished.stderr
    assert ("on 32 tokens in a chunk of 128" in finished.stdout) == (tokens == 32)
    (manifest,) = tmp_path.glob("dist/*/MANIFEST.json")
    emulator = json.loads(manifest.read_text())["chips"]["v75"]["check"]["emulator"]
    assert emulator["tokens_by_chunk"] == {"128": tokens, "1": 1}
    assert max(emulator["error_by_chunk"].values()) < 0.01


def test_blank_rows_pass_where_biases_fill_them_and_the_last_tile_is_not_whole(tmp_path):
    checkpoint = random_checkpoint(tmp_path / "model", "qwen2")
    settings = ("--set", "history=384", "--set", "chunks=100,64,1")
    finished = planted.build(checkpoint, tmp_path, *settings, faults=[planted.every_layer_is_large])
    assert finished.returncode == 0, finished.stderr
    assert "on 36 tokens in a chunk of 100, on 32 tokens in a chunk of 64" in finished.stdout


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_mnn_meets_every_layer_once_in_windows_of_bounded_size(shape):
    for layers in range(1, 65):
        windows = reader.plan_windows(replace(shape, layers=layers))
        assert [layer for window in windows for layer in window] == list(range(layers))
        assert all(0 < len(window) * shape.layer_weights <= reader.WINDOW_WEIGHTS for window in windows)
        assert len(windows) == 1 or len(windows[-1]) == 1
