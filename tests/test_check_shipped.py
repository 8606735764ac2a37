"""The check reads a pack's own driver and configs, and knows the packs of earlier releases."""

import json

import numpy as np
import pytest

from pipeline.check.folder import read_small_files
from pipeline.check.host import HostCheck
from pipeline.errors import CheckFailed
from pipeline.graph import rotary
from pipeline.mnn.driver import Driver
from pipeline.mnn.net import Net, read_blob
from pipeline.pack.manifest import read_manifest
from tests import planted
from tests.cli import npupack
from tests.models import FIXTURES, QWEN3, SMALL, build, host_check, random_checkpoint, spec_of
from tests.packs import edit_manifest

QWEN2 = FIXTURES / "qwen2-v305-q4"
SHORT = {"history": 128, "chunks": [32, 1]}


def op(net, name):
    return next(each for each in net.ops if each.name == name)


def swap_cos_and_sin(net):
    inputs = op(net, "npu_part0").inputs
    inputs[1:3] = inputs[2], inputs[1]


def skip_a_layer(net):
    op(net, "npu_part1").inputs[0] = op(net, "npu_part0").inputs[0]


def feed_the_head_too_early(net):
    op(net, "wanted_rows").inputs[0] = op(net, "npu_part0").outputs[0]


def always_give_the_head_every_row(net):
    op(net, "npu_part2").inputs[0] = op(net, "npu_part1").outputs[0]


def lose_the_mask(net):
    read_blob(op(net, "mask_floor").params)[...] = 0


def leave_the_keys_centred(net):
    read_blob(op(net, "key_centres").params)[:] = 0


def shift_the_input_shapes(net):
    attribute = next(
        each for each in op(net, "npu_part1").params.tables(1) if each.text(3) == "allInputShape"
    )
    attribute.table(7).array(1)[0] += 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (swap_cos_and_sin, "layer 0, tensor Q"),
        (skip_a_layer, "layer 1, tensor Q"),
        (feed_the_head_too_early, "logits of another token"),
        (always_give_the_head_every_row, "logits of another token"),
        (lose_the_mask, "layer 0, tensor attention"),
        (leave_the_keys_centred, "layer 0, tensor K: the CPU would be handed other values"),
        (shift_the_input_shapes, "has no graph in qnn/graph1.bin"),
    ],
)
def test_a_fault_in_the_driver_is_caught(change, message, tmp_path):
    right = host_check(spec_of(QWEN2, **SHORT))
    content = bytearray(right.driver.content)
    change(Net(content))
    with pytest.raises(CheckFailed, match=message):
        HostCheck(right.spec, Driver.parse(bytes(content)), right.limits, right.passage).run(tmp_path)


def edited(spec, name, **changes):
    files = spec.small_files()
    return files | {name: json.dumps(json.loads(files[name]) | changes).encode()}


@pytest.mark.parametrize("name", ["config_qnn.json", "qnn/llm_config.json"])
@pytest.mark.parametrize(
    "change",
    [
        {"is_mrope": True}, {"chunk_limits": [64, 1]}, {"chunk_limits": [32]}, {"chunk_limits": [[32], 1]},
        {"attention_type": "mix"}, {"all_logits": True}, {"base_dir": "/x"}, {"llm_model": "llm.mnn"},
        {"a_key_of_a_later_mnn": 1},
    ],
    ids=str,
)  # fmt: skip
def test_a_config_key_that_can_change_the_result_is_caught(name, change):
    spec = spec_of(QWEN3, **SHORT)
    with pytest.raises(CheckFailed, match=f"{next(iter(change))} is "):
        read_small_files(spec, edited(spec, name, **change), "v75")


def test_an_apps_own_settings_are_no_fault():
    spec = spec_of(QWEN3, **SHORT)
    files = edited(
        spec, "config_qnn.json", thread_num=2, temperature=0.1, hidden_states=True, chunk_limits=[1, 32]
    )
    assert len(read_small_files(spec, files, "v75").plugins) == 3


def test_a_pack_of_the_first_release_is_recompiled_with_its_own_options_and_passes(tmp_path):
    finished = planted.build(QWEN2, tmp_path, *SMALL, "--no-check", faults=[planted.as_first_released])
    assert finished.returncode == 0, finished.stderr
    (pack,) = (path.parent for path in tmp_path.glob("dist/*/MANIFEST.json"))
    edit_manifest(
        pack, lambda each: each["chips"]["v75"]["build"]["compiler_options"].pop("advanced_activation_fusion")
    )
    # As commit b5d0280 built it.
    first = next(
        file for file in read_manifest(pack)["chips"]["v75"]["files"] if file["path"].endswith("graph0.bin")
    )
    assert first["sha256"] == "15f76a63740ca0ad0e0fe20c280b92cc6e52aa48017e1c40333a8a5cbe3f04a3"
    assert json.loads(npupack("check", pack, "--source", QWEN2, "--json").stdout)["complete"]

    (pack / "MANIFEST.json").unlink()
    npupack("manifest", pack, "--source", QWEN2)
    npupack("check", pack, "--source", QWEN2, "--parts", "0", "--tokens", "2")


def large_biases(model):
    """As in trained Qwen2.5: in the slowest rotary pair, they give all scores a large common offset."""
    attention = model.model.layers[0].self_attn
    attention.q_proj.bias.view(-1, 16)[:, -1] = 64
    attention.k_proj.bias.view(-1, 16)[:, -1] = 168


def test_large_query_and_key_biases_build_and_the_cpu_gets_the_true_keys(tmp_path, monkeypatch):
    checkpoint = random_checkpoint(tmp_path / "model", "qwen2", change=large_biases, rope_theta=1e6)
    pack = build(checkpoint, tmp_path / "dist")
    check = read_manifest(pack)["chips"]["v75"]["check"]
    assert check["graph_error"]["attention"] < 0.02 and check["reply"]["kl"] < 1e-4

    whole = host_check(spec_of(pack / "cpu"))
    whole.run(tmp_path)
    true = whole.reference.layer(0, whole.spec.model.embed(whole.passage.tokens), whole.positions)["K"]
    assert np.abs(true).max() > 160
    np.testing.assert_allclose(whole.states[0], true, rtol=0, atol=0.01)

    monkeypatch.setattr(rotary, "key_centre", lambda bias, *_: np.zeros_like(bias).reshape(2, -1))
    with pytest.raises(CheckFailed, match="attention scores of up to"):
        host_check(spec_of(pack / "cpu")).run(tmp_path)


def test_silu_is_accurate_for_negative_gates_in_a_single_token(tmp_path):
    def negative_gates(model):
        for layer in model.model.layers:
            layer.mlp.gate_proj.bias.uniform_(-8, -3)
            layer.mlp.down_proj.weight.mul_(30)

    checkpoint = random_checkpoint(tmp_path / "model", "llama", change=negative_gates, mlp_bias=True)
    entry = read_manifest(build(checkpoint, tmp_path / "dist"))["chips"]["v75"]
    assert entry["build"]["compiler_options"]["advanced_activation_fusion"] is False
    assert entry["check"]["emulator"]["error_by_chunk"]["1"] < 0.03
