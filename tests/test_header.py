"""npupack.hpp, compiled against a stand-in for MNN's Llm. docs/runtime.md has its runs in the real one."""

import random
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pipeline.errors import BadInput
from pipeline.pack.selftest import SelfTest
from tests.cli import npupack

TESTS = Path(__file__).parent
pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a case of header_cases.cpp, built as strictly and with as loose a maths as apps are."""
    folder = tmp_path_factory.mktemp("header")
    (folder / "npupack.hpp").write_text(npupack("header").stdout)
    flags = ["-std=c++11", "-Wall", "-Wextra", "-Werror", "-fno-exceptions", "-fno-rtti", "-ffast-math"]
    places = [f"-I{folder}", "-isystem", TESTS / "standins/cpp"]
    subprocess.run(["c++", *flags, *places, TESTS / "header_cases.cpp", "-o", folder / "cases"], check=True)
    return lambda *args: subprocess.check_output([folder / "cases", *args], text=True)


@pytest.fixture(scope="module")
def truth(run):
    """The stand-in's logits, and its K and V as [tensors, tokens, heads * head size]."""
    values = np.array(run("truth").split(), float)
    return values[:16].tolist(), values[16:].reshape(4, 2, 8, 3).swapaxes(1, 2).reshape(4, 8, 6)


@pytest.fixture
def self_test(truth):
    logits, kv = truth
    rows, columns = (1, 2, 4, 5, 6, 7), (5, 0, 3, 1, 4, 2)
    samples = tuple(kv[:, rows, columns].ravel().tolist())
    return SelfTest(tuple(range(1, 12)), tuple(range(1, 16, 2)), tuple(logits[1::2]), rows, columns, samples)


def saved(content, folder):
    (folder / "selftest.txt").write_bytes(content)
    return folder / "selftest.txt"


@pytest.mark.parametrize("cpu_chunk", ["0", "3"])
def test_any_conversation_leaves_the_cpu_model_as_if_it_had_read_it_alone(run, cpu_chunk):
    run("conversations", cpu_chunk)


def test_the_cpu_computes_only_the_last_token_and_what_lies_past_the_history(run):
    assert run("work").splitlines() == ["20 1", "19 1", "9 20", "0 10", "0 1"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("zeros", "no usable K and V"),
        ("nan", "no usable K and V"),
        ("stale", "no usable K and V"),
        ("history", "could not read token 8"),
        ("no debug", "configure"),
        ("untested", "self_test"),
        ("int8 cache", "attention_mode"),
        ("gpu", "backend_type"),
        ("draft", "speculative_type"),
    ],
)
def test_after_a_fault_the_cpu_reads_the_prompt_and_the_app_is_told(run, fault, words):
    said = run("faulty", fault, "")
    assert said.startswith("0 ") and words in said


def test_the_self_test_passes_a_good_pack_and_turns_off_one_with_a_wrong_last_layer(run, self_test, tmp_path):
    path = saved(self_test.dumps(), tmp_path)
    assert run("faulty", "none", path) == "passed\n20 \n"
    assert run("faulty", "garbage", path).startswith("failed\n0 The NPU's V of layer 1 is off by")


def test_a_cpu_model_that_is_not_the_packs_own_is_named(run, self_test, tmp_path):
    path = saved(replace(self_test, logits=self_test.logits[::-1]).dumps(), tmp_path)
    assert "the pack's own CPU model" in run("faulty", "none", path)


@pytest.mark.parametrize(("scale", "passes"), [(1, "1"), (1.2, "1"), (1.8, "0"), (-1, "0")])
def test_the_header_and_npupack_measure_the_same_error(run, self_test, truth, tmp_path, scale, passes):
    test = replace(self_test, logits=[scale * value + 7 for value in self_test.logits])
    passed, error, tokens_left = run("dropin", saved(test.dumps(), tmp_path)).split()
    assert (passed, tokens_left) == (passes, "0")
    assert float(error) == pytest.approx(test.error(truth[0]), abs=1e-4)


def test_both_readers_take_windows_line_ends_and_refuse_a_damaged_file(run, self_test, tmp_path):
    content, rng = self_test.dumps(), random.Random(3)
    path = saved(content.replace(b"\n", b"\r\n"), tmp_path)
    assert SelfTest.read(path) == self_test and run("dropin", path).startswith("1 ")
    edits = [
        (b"selftest 1", b"selftest 2"),
        (b"tokens 11 1", b"tokens 11 -1"),
        (b"ids 8", b"ids 999999999999"),
    ]
    cut = [content[: rng.randrange(len(content) - 1)] for _ in range(30)]
    for damaged in [*cut, *(content.replace(*edit) for edit in edits), rng.randbytes(99)]:
        assert run("dropin", saved(damaged, tmp_path)) == "0 -1 0"
        with pytest.raises(BadInput, match="is damaged"):
            SelfTest.read(path)
