"""The check of a dropin pack fails on each kind of fault, and says where it is."""

import faulthandler
from dataclasses import replace

import numpy as np
import pytest

from pipeline.check import dropin
from pipeline.check.dropin import DropinCheck, check_cpu_branch
from pipeline.check.folder import read_small_files
from pipeline.errors import CheckFailed
from pipeline.jobs.workers import Workers
from pipeline.layouts.dropin import driver, steps, translate
from pipeline.mnn import schema
from pipeline.mnn.driver import Driver
from pipeline.mnn.program import Program, blob, new_node
from pipeline.mnn.schema import OpType
from pipeline.mnn.weights import Matrix
from pipeline.schemes.fp16 import EightBitScheme
from tests.models import QWEN3, copy_of
from tests.test_dropin import check, driver_of, dropin_spec


@pytest.fixture(scope="module")
def spec():
    return dropin_spec(QWEN3)


def edited(spec, where, change):
    """The driver, with `change` applied to each op of the main graph or of the subgraphs named so."""
    program = Program.read(driver_of(spec))

    def edit(name, body):
        return replace(body, nodes=list(map(change, body.nodes))) if where in name else body

    subgraphs = {name: edit(name, body) for name, body in program.subgraphs.items()}
    return replace(program, main=edit("main", program.main), subgraphs=subgraphs).write()


def keys_for_values(node):
    if node.kind != OpType.PLUGIN:
        return node
    *others, keys, values = node.outputs
    return replace(node, outputs=(*others, values, keys))


def always_the_first_chunk(node):
    is_start = node.kind == OpType.BINARY and "step" in node.inputs
    return (
        new_node(OpType.BINARY, node.inputs[1:] * 2, node.outputs, {0: schema.SUBTRACT}) if is_start else node
    )


def padding_in_front(node):
    is_padding = node.kind == OpType.CONST and node.params.array(0).tolist() == [2, 2]
    return (
        new_node(OpType.CONST, [], node.outputs, blob(np.array([[1, 0], [0, 0]], np.int32)))
        if is_padding
        else node
    )


def sine_for_cosine(node):
    is_cosine = node.kind == OpType.UNARY and node.params.scalar(0) == schema.COSINE
    sine = new_node(OpType.BINARY, [], ["-"], {0: schema.SINE}).params
    return replace(node, params=sine) if is_cosine else node


def never_the_npu(node):
    is_test = node.kind == OpType.BINARY and node.params.scalar(0) == schema.GREATER_EQUAL
    return new_node(OpType.BINARY, node.inputs, node.outputs, {0: schema.LESS_EQUAL}) if is_test else node


@pytest.mark.parametrize(
    ("where", "fault", "message"),
    [
        ("npu_part1/step", keys_for_values, "at stretch 1, tensor"),
        ("npu_pick", always_the_first_chunk, "at stretch 0, tensor"),
        ("npu_split", padding_in_front, "at stretch 0, tensor"),
        ("main", sine_for_cosine, "a reply has other logits than the CPU model's"),
        ("main", never_the_npu, "does not send a prompt of"),
    ],
)
def test_a_miswired_driver_fails(spec, where, fault, message, tmp_path):
    with pytest.raises(CheckFailed, match=message):
        check(spec, tmp_path, edited(spec, where, fault))


def test_a_cpu_branch_with_other_weights_fails(spec, tmp_path):
    (up,) = (node for node in spec.model.cut.program.nodes if node.name == "/layers.0/mlp/up_proj/Linear")
    content = edited(
        spec,
        "npu_part1/cpu",
        lambda n: replace(n, params=up.params) if "gate_proj/Linear" in n.name and n.kind == up.kind else n,
    )
    with pytest.raises(CheckFailed, match="a reply has other logits"):
        check_cpu_branch(
            spec.cpu, spec.model.vocabulary, spec.settings.chunks, Driver.parse(content), tmp_path, tmp_path
        )


def test_a_driver_that_sends_replies_to_the_npu_fails(spec, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "fewest_rows", lambda sizes: 1)
    open_llm = dropin.open_llm

    def quietly(*arguments, **keys):
        """MNN crashes in this worker, whose stack pytest would print."""
        faulthandler.disable()
        return open_llm(*arguments, **keys)

    monkeypatch.setattr(dropin, "open_llm", quietly)
    with pytest.raises(CheckFailed, match="MNN cannot run a reply with it"):
        check_cpu_branch(
            spec.cpu,
            spec.model.vocabulary,
            spec.settings.chunks,
            Driver.parse(driver_of(spec)),
            tmp_path,
            tmp_path,
        )


def test_an_op_that_is_translated_wrongly_fails(tmp_path, monkeypatch):
    monkeypatch.setitem(translate.FUNCTIONS, schema.SILU, steps.GELU)
    with pytest.raises(CheckFailed, match=r"at stretch 1, tensor .* is off by"):
        check(dropin_spec(QWEN3), tmp_path)


def test_weights_that_are_misread_fail_though_the_pack_agrees_with_its_own(spec, tmp_path, monkeypatch):
    decode = Matrix.decode
    monkeypatch.setattr(Matrix, "decode", lambda *arguments: decode(*arguments) * np.float32(1.01))
    with pytest.raises(CheckFailed, match=r"q_proj/Linear: npupack's reading of it is off by 1\.0"):
        check(spec, tmp_path)


def test_integers_that_are_not_the_nearest_fail(spec, tmp_path, monkeypatch):
    store = EightBitScheme.store

    def coarsely(self, name, matrix):
        stored = store(self, name, matrix)
        return replace(stored, data=stored.data // 4 * 4)

    monkeypatch.setattr(EightBitScheme, "store", coarsely)
    with pytest.raises(CheckFailed, match="not half a step"):
        check(spec, tmp_path)


def test_a_model_that_overflows_float16_is_refused(spec, tmp_path):
    download = copy_of(QWEN3, tmp_path)
    norm = next(
        node
        for node in spec.model.cut.program.nodes
        if "post_attention" in node.name and node.kind == OpType.LAYER_NORM
    )
    offset, size, _ = norm.params.array(5, "<i8")
    np.memmap(download / "llm.mnn.weight", np.float32, "r+", offset, size // 4)[:] *= 300
    with pytest.raises(CheckFailed, match=r"(?s)at stretch 1, .*float16 allows"):
        check(dropin_spec(download), tmp_path)


def test_a_config_that_makes_mnn_pad_fails(spec):
    files = spec.small_files()
    files["config_qnn.json"] = files["config_qnn.json"].replace(b"{", b'{"chunk_limits": [96, 1],', 1)
    with pytest.raises(CheckFailed, match="chunk_limits is"):
        read_small_files(spec, files, "v75")


def test_the_packs_greedy_reply_comes_from_the_npu_branch(spec, tmp_path):
    def replies(content):
        arguments = (spec, Driver.parse(content), spec.scheme.limits, list(range(40, 80)), 8, tmp_path)
        return Workers("fork").run("it", DropinCheck().replies, *arguments)

    right, wrong = replies(driver_of(spec)), replies(edited(spec, "npu_part1/step", keys_for_values))
    assert wrong.alone == right.alone
    assert wrong.with_pack != right.with_pack
    assert max(right.kl) < 0.01 < np.mean(wrong.kl)
