"""The self-test that a chip ships: where its values come from, and what the check says of it."""

from dataclasses import replace

import numpy as np
import pytest

from pipeline.check.selftest import ANSWER, MADE, require_self_test, save_answer, write_self_test
from pipeline.errors import CheckFailed
from pipeline.pack.manifest import read_manifest
from pipeline.pack.selftest import SELF_TEST, SelfTest
from tests.cli import npupack
from tests.models import QWEN3, build, transformers_logits

TOKENS = list(range(40))


@pytest.mark.parametrize("layout", ["handoff", "dropin"])
def test_every_chip_ships_the_cpu_models_values_with_or_without_the_check(layout, tmp_path):
    options = ("--set", f"layout={layout}")
    checked = build(QWEN3, tmp_path / "checked", *options)
    unchecked = build(QWEN3, tmp_path / "unchecked", "--no-check", *options, chip="v75,v81")
    files = [checked / "v75", unchecked / "v75", unchecked / "v81"]
    assert len({(folder / SELF_TEST).read_bytes() for folder in files}) == 1

    test, entry = SelfTest.read(checked / "v75" / SELF_TEST), read_manifest(checked)["chips"]["v75"]
    assert f"v75/{SELF_TEST}" in [file["path"] for file in entry["files"]]
    assert entry["check"]["self_test"]["ran"]
    assert 0 < entry["check"]["self_test"]["error"] < 0.1
    assert bool(test.kv) == (layout == "handoff")
    npupack("dequantize", QWEN3, "--out", tmp_path / "checkpoint")
    *earlier, last = transformers_logits(tmp_path / "checkpoint", test.tokens)
    assert test.error(last) < 0.05
    assert np.median([test.error(logits) for logits in earlier]) > test.tolerance


@pytest.fixture
def confirm(tmp_path):
    """Makes a self-test of random values, and confirms it after an edit of it or of the pack's answer."""
    random = np.random.default_rng(1)
    logits, states = random.normal(size=999) + 30, list(random.normal(size=(6, len(TOKENS), 64)))
    write_self_test(tmp_path, TOKENS, logits, states)

    def run(answer=lambda logits, states: (logits, states), **edits):
        (tmp_path / MADE).write_bytes(replace(SelfTest.read(tmp_path / MADE), **edits).dumps())
        save_answer(tmp_path, TOKENS, *answer(logits, states))
        return require_self_test(tmp_path / MADE, tmp_path / ANSWER)

    return run


def test_a_shared_offset_is_no_error_and_rounding_a_small_one(confirm):
    figures = confirm(lambda logits, states: (logits - 30, states))
    assert figures["error"] < 0.03 and figures["kv_error"] < 0.01


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"answer": lambda logits, states: (logits[::-1], states)}, "logits are off"),
        ({"answer": lambda logits, states: (logits * np.nan, states)}, "logits are off"),
        ({"answer": lambda logits, states: (logits, [*states[:5], 0 * states[5]])}, "K and V are off"),
        ({"answer": lambda logits, states: (logits, [np.roll(x, 1, 0) for x in states])}, "K and V are off"),
        ({"answer": lambda logits, states: (logits[:500], states)}, "another vocabulary"),
        ({"answer": lambda logits, states: (logits, states[:4])}, "other layers"),
        ({"tolerance": 1.1}, "garbage would pass"),
        ({"kv_tolerance": 1.1}, "garbage would pass"),
    ],
)
def test_a_self_test_that_the_pack_fails_or_that_garbage_passes_is_a_fault(confirm, change, words):
    with pytest.raises(CheckFailed, match=words):
        confirm(**change)


def test_another_releases_prompt_is_not_a_fault_and_not_a_pass(confirm):
    assert confirm(tokens=TOKENS[::-1])["ran"] is False
