"""The check's fixed work: the rows that a large layer keeps, the emulator's chunk, and MNN's windows."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.models import SHAPES
from pipeline.check import passage, reader
from pipeline.check.emulator import compare_with_host, load_sample, sample_name
from pipeline.check.passage import CHAT_TOKENS, chosen_rows, plan_steps, positions_of, unbroken
from pipeline.chips import CHIPS
from pipeline.errors import CheckFailed
from pipeline.graph.interface import CHUNK_MASK, HIDDEN_IN, HIDDEN_OUT, HISTORY_MASK
from pipeline.graph.interpreter import interpret
from pipeline.qnn.compiler import Target
from pipeline.settings import Settings
from tests import planted
from tests.models import QWEN3, host_check, random_checkpoint, spec_of

LARGE = SHAPES["1.7b"].layer_weights


@pytest.mark.parametrize("layout", ["standalone", "handoff"])
def test_every_graph_meets_a_history_and_the_passage_ends_on_the_last_slot(layout):
    rng = random.Random(0)
    for chunks, history in [((512, 1), 2048), ((512, 1), 513), ((512, 1), 1000), ((2, 1), 32)] + [
        ((*rng.sample(range(2, 513), rng.randint(1, 3)), 1), rng.randint(32, 8192)) for _ in range(500)
    ]:
        settings = Settings.of({"chunks": chunks, "history": history, "layout": layout})
        if sum(settings.chunks) <= history:
            steps, tiers = plan_steps(settings), settings.tiers or (history,)
            met = {
                (step.rows, next(t for t in tiers if t >= step.position)) for step in steps if step.position
            }
            assert met == {(rows, tier) for rows in settings.chunks for tier in tiers}, settings
            positions = positions_of(steps)
            assert (np.diff(positions) > 0).all() and positions[-1] == history - 1, settings
            assert all(0 < step.count <= step.rows for step in steps)
            assert unbroken(steps) >= min(CHAT_TOKENS, history // 8), settings


def test_a_small_layer_keeps_every_row():
    assert chosen_rows(SHAPES["0.6b"].layer_weights, 128).tolist() == list(range(128))


def test_a_large_layer_keeps_a_row_in_every_tile_and_at_every_place():
    assert len(chosen_rows(LARGE, 128)) == 32
    for rows in range(1, 513):
        chosen = chosen_rows(LARGE, rows)
        assert chosen[0] == 0
        assert set(chosen // 32) == set(np.arange(rows) // 32)
        assert set(chosen % 32) == set(np.arange(rows) % 32)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A layer that counts as large, and by chunk size its graph, the emulator's feeds and the host's
    outputs.
    """
    spec, out = spec_of(QWEN3), tmp_path_factory.mktemp("large")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passage, "LARGE_PART", 0)
        part = spec.parts[host_check(spec).run(out)["samples"][0]]
    sample = load_sample(out / sample_name(part))
    return part, {
        own.rows: (graph, sample[graph.name][0], interpret(graph, sample[graph.name][0]).outputs)
        for own, graph in zip(part.graphs, part.encode().graphs, strict=True)
    }


def test_the_chunk_has_a_real_history_and_its_blank_rows_stay_zero(large):
    (_, feeds, outputs), (_, single, _) = large[1].values()
    assert [(each[HISTORY_MASK] == 0).sum() for each in (feeds, single)] == [384, 512]
    assert single[CHUNK_MASK].item() == 0
    for values in (feeds[HIDDEN_IN], outputs[HIDDEN_OUT]):
        assert np.flatnonzero(values.any(axis=(1, 2))).tolist() == chosen_rows(LARGE, 128).tolist()


def test_the_chunk_repeats_what_the_first_token_of_the_passage_gave(large):
    (_, feeds, outputs), (graph, single, _) = large[1].values()
    alone = single | {name: feeds[name][:1] for name in (HIDDEN_IN, "rope_cos", "rope_sin")}
    alone[HISTORY_MASK] = np.full_like(single[HISTORY_MASK], -32700)
    assert (feeds["rope_cos"][0] == 1).all()
    np.testing.assert_allclose(
        outputs[HIDDEN_OUT][:1], interpret(graph, alone).outputs[HIDDEN_OUT], atol=1e-2
    )


def test_compiled_code_that_is_wrong_in_one_tile_or_at_one_place_is_caught(large):
    (graph, feeds, expected), rows = large[1][128], np.arange(128)

    def compare(found):
        return compare_with_host(
            large[0], Target(CHIPS["v75"], True), 0.05, graph, feeds, found, chosen_rows(LARGE, 128)
        )

    assert compare(expected) == 0
    for wrong in [rows // 32 == tile for tile in range(4)] + [rows % 32 == place for place in range(32)]:
        with pytest.raises(CheckFailed, match="tensor hidden"):
            compare(expected | {HIDDEN_OUT: np.where(wrong[:, None, None], 0, expected[HIDDEN_OUT])})


@pytest.mark.parametrize(
    ("rows", "fused", "passes", "fails"),
    [(128, False, 0.04, 0.07), (1, False, 0.04, 0.07), (128, True, 0.04, 0.07), (1, True, 0.12, 0.18)],
)
def test_only_a_single_token_of_a_pack_with_the_fused_silu_may_be_coarser(rows, fused, passes, fails, large):
    part, (graph, feeds, expected) = large[0], large[1][rows]

    def compare(share):
        found = expected | {
            HIDDEN_OUT: expected[HIDDEN_OUT] + share * (expected[HIDDEN_OUT] - feeds[HIDDEN_IN])
        }
        limit = part.scheme.limits.emulator_error
        return compare_with_host(
            part, Target(CHIPS["v75"], True, fused), limit, graph, feeds, found, slice(1)
        )

    assert compare(passes) == pytest.approx(passes, abs=0.01)
    with pytest.raises(CheckFailed, match=f"chunk size {rows}"):
        compare(fails)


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
