"""The exact scheme: the CPU model's own weights, in the smallest form that the NPU can hold."""

import json
from dataclasses import replace

import numpy as np
import pytest

from pipeline import architecture as names
from pipeline.graph.ir import PerAxis
from pipeline.mnn.model import read_model
from pipeline.pack.manifest import read_manifest
from pipeline.schemes.exact import EXACT_SCHEME
from pipeline.schemes.fp16 import FP16_SCHEME
from tests.cli import npupack
from tests.models import DOWNLOADS, FIXTURES, QWEN3, build, host_check, spec_of
from tests.standins.sdk import make_sdk

EXACT = ("--set", "scheme=exact")
UP = names.in_layer(1, names.UP)


@pytest.mark.parametrize("download", DOWNLOADS, ids=lambda path: path.name)
def test_every_matrix_keeps_its_weights_in_the_fewest_bits(download):
    for name, matrix in read_model(download).tensors.linears.items():
        stored, wanted = EXACT_SCHEME.store(name, matrix), matrix.dense()
        np.testing.assert_allclose(stored.values(), wanted, rtol=0, atol=1e-6 * np.abs(wanted).max())
        bits = getattr(stored.encoding, "bits", 8) if stored.encoding else 16
        assert bits == {3: 4}.get(matrix.bits, matrix.bits)


def with_first_block(matrix, offset, scale):
    alpha = np.frombuffer(matrix.alpha.read(), np.float32).copy()
    alpha[:2] = offset, scale
    return replace(matrix, alpha=replace(matrix.alpha, content=alpha.tobytes()))


@pytest.mark.parametrize(
    ("name", "offset", "scale", "form"),
    [
        (UP, 0, 0, "int8"),
        (UP, 0.1, 0, "int8"),
        (UP, 0.1, 1e-9, "int8"),
        (UP, 0.1, -0.01, "int8"),
        (names.HEAD, 0.5, 3e-6, "float16"),
    ],
)
def test_a_block_whose_offset_float16_cannot_hold_is_still_exact(name, offset, scale, form):
    matrix = with_first_block(read_model(QWEN3).tensors.linears[name], offset, scale)
    stored = EXACT_SCHEME.store(name, matrix)
    assert stored.dtype == form
    on_the_npu = stored.encoding.in_float16().decode(stored.data) if stored.encoding else stored.values()
    np.testing.assert_allclose(on_the_npu, matrix.dense(), rtol=0, atol=1e-3 * np.abs(matrix.dense()).max())


def test_weights_that_were_quantized_again_are_not_taken_for_exact():
    matrix = read_model(QWEN3).tensors.linears[UP]
    requantized = FP16_SCHEME.store(UP, matrix)
    assert isinstance(requantized.encoding, PerAxis)
    assert "from the CPU model's" in EXACT_SCHEME.misstored(requantized, slice(None), matrix.dense())


def test_it_loses_a_tenth_of_what_fp16_loses(tmp_path):
    fp16, exact = (
        host_check(spec_of(QWEN3, scheme=scheme, history=128, chunks=[32, 1])).run(tmp_path)["reply"]["kl"]
        for scheme in ("fp16", "exact")
    )
    assert 0 < exact < fp16 / 10


@pytest.mark.parametrize(
    ("name", "layout", "sdk"),
    [
        ("qwen3-v361-mixed", "standalone", False),
        ("qwen2-v296-min-offset", "handoff", False),
        ("qwen3-v361-q3-lm-fp16", "standalone", True),
    ],
)
def test_its_compiled_binaries_compute_the_cpu_model(name, layout, sdk, tmp_path):
    compiler = ("--sdk", make_sdk(tmp_path / "sdk")) if sdk else ()
    pack = build(FIXTURES / name, tmp_path / "dist", *EXACT, "--set", f"layout={layout}", *compiler)
    assert pack.name.endswith("-exact")
    entry = read_manifest(pack)["chips"]["v75"]
    assert entry["build"]["settings"]["scheme"] == "exact"
    assert "not quantized again" in " ".join(entry["build"]["modifications"])
    assert max(entry["check"]["emulator"]["error_by_chunk"].values()) < 0.01
    if name.endswith("mixed"):
        report = json.loads(npupack("check", pack, "--source", FIXTURES / name, "--json").stdout)
        assert report["chips"]["v75"]["driven"]["largest_logit_error"] < 0.03


def test_a_recipe_for_an_older_runtime_is_refused_before_any_download(tmp_path):
    message = build("qwen3-0.6b", tmp_path / "dist", *EXACT, status=2)
    assert "the scheme exact needs 2.47" in message and "RUNTIME=2.47" in message
