"""The int16 scheme: calibration, outliers, text far from the calibration's, and the compiled integers."""

import base64
import json
from dataclasses import replace

import numpy as np
import pytest
from jsonschema import validate

from pipeline.build.calibrate import CALIBRATION_RESULT, calibrate, read_text
from pipeline.check.decoder import DecoderCheck
from pipeline.check.dropin import DropinCheck
from pipeline.check.folder import read_small_files
from pipeline.check.replies import answer
from pipeline.errors import BadInput, CheckFailed
from pipeline.files.documents import load_schema
from pipeline.files.paths import CALIBRATION_TEXT, PASSAGE
from pipeline.graph.integer_decoder import IntegerDecoder
from pipeline.jobs.keys import job_key
from pipeline.layouts.calibrated import calibrated_spec
from pipeline.layouts.decoder import DecoderPart
from pipeline.mnn.driver import Plugin
from pipeline.pack.manifest import read_manifest
from pipeline.recipe import load_recipe
from pipeline.schemes.fp16 import FP16_SCHEME
from pipeline.schemes.int16 import lowering
from pipeline.schemes.int16.balance import find_sinks, measure_balance
from pipeline.settings import Settings
from tests.cli import npupack
from tests.models import FIXTURES, QWEN3, build, host_check, random_checkpoint, spec_of
from tests.standins.sdk import make_sdk

INT16 = ("--set", "scheme=int16")
HANDOFF = {"layout": "handoff", "history": 256, "chunks": [32]}
FAR_TEXTS = {
    "other scripts": "Поезд опоздал. القطار تأخر. ट्रेन देर से आई। 電車が遅れた。기차가 늦었다. 🚆",
    "one token": " the" * 100 + "!" * 100,
    "base64": base64.b64encode(np.random.default_rng(0).bytes(150)).decode(),
}


def as_if_trained(model):
    """In layer 1, one inner channel is huge for the template's tokens alone.

    K has a large bias, and V one loud head.
    """
    model.model.embed_tokens.weight[:, 0] = 0
    model.model.embed_tokens.weight[500:503, 0] = 4
    mlp = model.model.layers[1].mlp
    for projection in (mlp.gate_proj, mlp.up_proj):
        projection.weight[5], projection.weight[5, 0] = 0, 12
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        layer.self_attn.k_proj.bias[15] = 170
        layer.self_attn.v_proj.weight[:4] *= 20
        layer.self_attn.o_proj.weight[:, [0, 1, 2, 3, 32, 33, 34, 35]] *= 0.2


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    shape = {"num_hidden_layers": 3, "intermediate_size": 1152, "rope_theta": 1e6}
    checkpoint = random_checkpoint(folder / "checkpoint", "qwen2", change=as_if_trained, **shape)
    npupack("export", checkpoint, "--out", folder / "mnn")
    return folder / "mnn"


def calibration_of(spec, folder):
    calibrate(spec, read_text(None), 512, folder, folder)
    return (folder / CALIBRATION_RESULT).read_bytes()


@pytest.fixture(scope="module")
def spec(trained):
    plain = spec_of(trained, scheme="int16", **HANDOFF)
    return calibrated_spec(plain, calibration_of(plain, trained.parent), "it")


def test_outliers_get_a_path_of_their_own_and_the_residual_stream_stays_in_float16(spec):
    assert [[5 in channels for _, channels in part.scheme.outliers] for part in spec.parts] == [
        [],
        [True],
        [],
    ]
    for part in spec.parts[:2]:
        graph = part.encode().graphs[0]
        floats = {
            op.inputs[1].shape
            for op in graph.ops
            if op.kind == "FullyConnected" and not op.outputs[0].encoding
        }
        assert floats == ({(64, 32)} if part.index else set())
        stream = [op.inputs[0] for op in graph.ops if op.kind == "RmsNorm"]
        assert [tensor.dtype for tensor in stream] == ["float16"] * 2
        assert {t.name: t.dtype for t in graph.outputs} == {
            "_mnn_o0": "uint8", "_mnn_o1": "uint8", "hidden_out": "float32", "kv_out": "float32",
        }  # fmt: skip


def test_it_passes_the_limits_of_fp16_with_nothing_clipped(spec, tmp_path):
    figures = host_check(spec).run(tmp_path)
    assert spec.scheme.limits == FP16_SCHEME.limits
    assert 0 < figures["reply"]["kl"] < 0.001
    assert [layer["integers"]["clipped_activations"] for layer in figures["layers"]] == [0, 0, 0]


def test_the_opening_token_that_a_head_rests_on_keeps_its_v_exactly():
    random = np.random.default_rng(0)
    queries, (keys, values) = random.normal(size=(4, 64, 16)), random.normal(size=(2, 2, 64, 16))
    queries[:2, :, 0] = queries[2:, :, 1] = 2
    # Token 40 draws even more, but another prompt would not have it.
    keys[0, 0, 0], keys[1, 2, 1], keys[1, 40, 1] = 5, 5, 9
    values[:, :3] /= 10
    sinks = find_sinks(queries, keys)
    assert sinks.tolist() == [0, 2]
    taken = measure_balance(keys, values, np.zeros(8, bool), sinks)["sink"]
    np.testing.assert_allclose(taken, [values[0, 0], values[1, 2]], rtol=1e-3)


def reply_to(text, spec, folder):
    driver = read_small_files(spec, spec.small_files(), "v75")
    return answer(DecoderCheck(), spec, driver, spec.scheme.limits, text, folder, folder)


@pytest.mark.parametrize("text", FAR_TEXTS.values(), ids=FAR_TEXTS)
def test_text_far_from_the_calibration_fits_the_ranges(text, spec, tmp_path):
    reply = reply_to(text, spec, tmp_path)
    assert reply["clipped_activations"] == 0
    assert reply["clipped_keys_and_values"] < reply["prompt_tokens"] * 2 * 128 / 1000
    assert reply["kl"] < 0.005


def narrowed(spec, by):
    parts = [
        replace(p, scheme=replace(p.scheme, levels=tuple(n and n - by for n in p.scheme.levels)))
        for p in spec.parts
    ]
    return replace(spec, parts=tuple(parts))


def test_ranges_that_are_too_narrow_are_counted_and_then_refused(spec, tmp_path):
    assert reply_to(FAR_TEXTS["base64"], narrowed(spec, 9), tmp_path)["clipped_activations"] > 100
    with pytest.raises(CheckFailed, match="layer 0"):
        host_check(narrowed(spec, 12)).run(tmp_path)


def without_the_balance_of_q(patch):
    real = IntegerDecoder.factors
    patch(IntegerDecoder, "factors", lambda self, name: real(self, name) ** ("q_proj" not in name))


def history_of_two_bytes(patch):
    real = Plugin.calling
    patch(Plugin, "calling", lambda path, graphs, state_bytes: real(path, graphs))


def shallow_mask(patch):
    real = lowering._Lowering.run

    def run(self):
        self.mask = replace(self.mask, scale=2 / 65535)
        return real(self)

    patch(lowering._Lowering, "run", run)


def balanced_keys_handed_over(patch):
    patch(DecoderPart, "state_factors", lambda self: np.ones((2, 2, 1, 32), np.float32))


@pytest.mark.parametrize(
    ("plant", "place"),
    [
        (without_the_balance_of_q, "tensor Q"),
        (history_of_two_bytes, "passes other inputs"),
        (shallow_mask, "tensor attention"),
        (balanced_keys_handed_over, "layer 0, tensor"),
    ],
)
def test_a_fault_of_the_integer_form_is_caught(plant, place, spec, monkeypatch, tmp_path):
    plant(monkeypatch.setattr)
    with pytest.raises(CheckFailed, match=place):
        host_check(spec).run(tmp_path)


def test_the_calibration_is_the_same_every_time_and_not_on_the_checks_text(spec, trained, tmp_path):
    assert calibration_of(spec_of(trained, scheme="int16", **HANDOFF), tmp_path) == spec.calibration
    words, passage = CALIBRATION_TEXT.read_text().split(), " ".join(PASSAGE.read_text().split())
    assert not any(" ".join(words[n : n + 5]) in passage for n in range(len(words) - 5))


@pytest.mark.parametrize(
    "damage",
    [
        lambda parts: parts.pop(),
        lambda parts: parts[0].update(levels=["8"]),
        lambda parts: parts[0].update(levels=[10**6]),
        lambda parts: parts[0].update(keys=[[1, 2, 3]]),
        lambda parts: parts[0].update(outliers=[[0, [1]]]),
        lambda parts: parts[0].update(outliers=[[99, [1]]]),
        lambda parts: parts.__setitem__(0, 7),
    ],
)
def test_a_damaged_calibration_is_refused_by_name(damage, spec):
    document = json.loads(spec.calibration)
    damage(document["parts"])
    with pytest.raises(BadInput, match=r"its\.json is not a calibration of these graphs"):
        calibrated_spec(spec, json.dumps(document).encode(), "its.json")


def test_two_chips_share_one_calibration_and_a_later_check_needs_none(trained, tmp_path, empty_cache):
    options = ("--set", "layout=handoff", "--set", "history=1024", "--set", "chunks=32")
    pack = build(trained, tmp_path / "dist", *INT16, *options, chip="v73,v81")
    assert pack.name.endswith("-handoff-int16")
    assert len(list(empty_cache.rglob(CALIBRATION_RESULT))) == 1
    entry = read_manifest(pack)["chips"]["v81"]
    assert "16-bit integers" in " ".join(entry["build"]["modifications"])
    assert entry["check"]["integers"]["weights_in_float16"] == 64 * 32
    assert max(entry["check"]["emulator"]["error_by_chunk"].values()) < 0.03

    for found in empty_cache.rglob(CALIBRATION_RESULT):
        found.unlink()
    report = json.loads(npupack("check", pack, "--source", trained, "--chip", "v81", "--json").stdout)
    validate(report, load_schema("schemas/check.schema.json"))
    assert report["complete"]
    assert not list(empty_cache.rglob(CALIBRATION_RESULT))


@pytest.mark.parametrize(
    ("download", "layout", "sdk"),
    [
        (FIXTURES / "qwen2-v314-bias-sym", "standalone", True),
        (FIXTURES / "qwen35-v005-hybrid", "dropin", False),
    ],
    ids=["standalone-sdk", "dropin"],
)
def test_the_other_layouts_and_the_sdk_compute_in_integers_too(download, layout, sdk, tmp_path):
    compiler = ("--sdk", make_sdk(tmp_path / "sdk")) if sdk else ()
    pack = build(download, tmp_path / "dist", *INT16, "--set", f"layout={layout}", *compiler)
    check = read_manifest(pack)["chips"]["v75"]["check"]
    assert check["integers"]["weights"] > check["integers"]["weights_in_float16"] == 0
    assert max(check["emulator"]["error_by_chunk"].values()) < 0.02


def test_the_calibration_does_not_change_the_jobs_that_run_beside_it(tmp_path):
    plain, keys = spec_of(QWEN3, scheme="int16", layout="dropin", chunks=[32]), set()
    for spec in (plain, calibrated_spec(plain, calibration_of(plain, tmp_path), "it")):
        driver = read_small_files(spec, spec.small_files(), "v75")
        job = DropinCheck().jobs(spec, driver, spec.scheme.limits)["mnn"]
        keys.add(job_key(job.kind, job.function, *job.args))
    assert len(keys) == 1


def test_a_recipes_own_text_lies_beside_it_and_is_read_as_people_save_it(tmp_path):
    text = "Une phrase assez longue pour compter.\n" * 40
    (tmp_path / "own.txt").write_bytes(("\ufeff" + text + "---\nfin\n").replace("\n", "\r\n").encode())
    recipe = tmp_path / "r.toml"
    recipe.write_text(
        f'schema_version = 1\npack = "p"\n[source]\npath = "{QWEN3}"\n'
        '[settings]\nscheme = "int16"\nlayout = "handoff"\ncalibration = "own.txt"\n'
    )
    assert read_text(load_recipe(str(recipe)).calibration) == [text.strip(), "fin"]
    shipped = []
    for options in ((), ("--set", f"calibration={CALIBRATION_TEXT}")):
        pack = build(recipe, tmp_path / "dist", "--no-check", *options)
        shipped.append(json.loads((pack / "v75/qnn/calibration.json").read_text())["parts"])
    assert shipped[0] != shipped[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "is not a file"), (b"too short", "fewer than 1000"), ("x".encode("utf-16") * 999, "not UTF-8")],
    ids=["missing", "short", "utf-16"],
)
def test_an_unusable_text_is_refused_before_any_download(content, message, tmp_path):
    if content:
        (tmp_path / "Own.txt").write_bytes(content)
    options = ("--set", "runtime=2.47", "--set", f"calibration={tmp_path / 'Own.txt'}")
    said = build("qwen3-0.6b", tmp_path / "dist", *INT16, *options, status=2)
    assert message in said and "Own.txt" in said


def test_the_default_chunk_is_as_large_as_the_fast_memory_allows():
    usual, asked = (
        Settings.of({"layout": "handoff", "scheme": "int16", **own}) for own in ({}, {"chunks": [256]})
    )
    found = [(s.chunks, s.tiers) for s in (*map(usual.for_width, (1024, 2048, 2560)), asked.for_width(2560))]
    assert found == [
        ((256,), (256, 1024, 2048)),
        ((192,), (384, 1152, 2048)),
        ((128,), (384, 1152, 2048)),
        ((256,), (256, 1024, 2048)),
    ]
