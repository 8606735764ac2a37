"""The dropin layout: every exporter's graph and other families, through the commands that take a pack."""

import json
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest

from pipeline.check.dropin import check_cpu_branch, check_stretches
from pipeline.errors import BadInput
from pipeline.jobs.workers import Workers
from pipeline.layouts.dropin import translate
from pipeline.mnn import schema
from pipeline.mnn.driver import INT, Driver
from pipeline.mnn.program import Program, needed
from pipeline.mnn.schema import OpType
from pipeline.pack.manifest import MANIFEST, read_manifest
from pipeline.source.convert import llmexport
from tests.cli import npupack
from tests.families import family_checkpoint
from tests.models import DOWNLOADS, FIXTURES, QWEN3, build, copy_of, edit_json, random_checkpoint, spec_of
from tests.standins.sdk import make_sdk

QWEN35, GEMMA3 = FIXTURES / "qwen35-v005-hybrid", FIXTURES / "refuse-gemma3-sliding-v361"
DROPIN = ("--set", "layout=dropin")


def dropin_spec(folder, **settings):
    return spec_of(folder, **{"layout": "dropin", "chunks": [96], **settings})


def driver_of(spec):
    return spec.small_files()["qnn/llm.mnn"]


def check(spec, folder, content=None):
    """Both of the host's jobs, on the driver that a build would write or on another."""
    llmexport.load("utils.torch_utils")
    driver = Driver.parse(content or driver_of(spec))
    figures = Workers("fork").run("it", check_stretches, spec, driver, spec.scheme.limits, folder, folder)
    check_cpu_branch(spec.cpu, spec.model.vocabulary, spec.settings.chunks, driver, folder, folder)
    return figures


def exported(checkpoint):
    npupack("export", checkpoint, "--layout", "dropin", "--out", checkpoint.parent / "mnn")
    return checkpoint.parent / "mnn"


def assert_all_on_the_npu(download, folder):
    spec = dropin_spec(download)
    assert spec.model.share == 1
    assert len(spec.parts) == spec.model.layers + 1
    figures = check(spec, folder)
    assert max(max(layer["graph_error"].values()) for layer in figures["layers"]) < 0.005
    assert figures["reply"]["kl"] < 0.002


@pytest.mark.parametrize("download", [*DOWNLOADS, QWEN35, GEMMA3], ids=lambda path: path.name)
def test_every_projection_of_every_exporter_goes_to_the_npu(download, tmp_path):
    assert_all_on_the_npu(download, tmp_path)


@pytest.mark.parametrize("family", ["phi2", "phi3", "lfm2"])
def test_so_do_those_of_families_with_other_ops(family, tmp_path):
    assert_all_on_the_npu(exported(family_checkpoint(tmp_path / "checkpoint", family)), tmp_path)


def test_an_unknown_function_stays_on_the_cpu_and_costs_a_call(tmp_path, monkeypatch):
    monkeypatch.delitem(translate.FUNCTIONS, schema.SILU)
    spec = dropin_spec(QWEN3)
    assert (spec.model.share, len(spec.parts)) == (1, 5)
    assert check(spec, tmp_path)["reply"]["kl"] < 0.002


def test_gelu_is_one_op_since_its_cube_would_overflow():
    kinds = [op.kind for op in dropin_spec(GEMMA3).parts[1].describe()[0].ops]
    assert "Gelu" in kinds
    assert "Tanh" not in kinds


def test_a_model_that_would_gain_little_is_refused(tmp_path):
    """The compiler gets these projections wrong, since their inputs do not come in fours."""
    download = exported(random_checkpoint(tmp_path / "checkpoint", hidden_size=66, num_hidden_layers=1))
    assert "would gain little, since the NPU could take only 33%" in build(
        download, tmp_path, *DROPIN, status=2
    )


def test_a_mixture_of_experts_is_refused(tmp_path):
    assert "mixture of experts" in build(FIXTURES / "refuse-qwen3-moe-v361", tmp_path, *DROPIN, status=2)


@pytest.mark.parametrize(
    "download", [QWEN35, FIXTURES / "qwen3-master-fusedlinear"], ids=lambda path: path.name
)
def test_the_driver_keeps_every_op_of_the_download_and_attention_outside_its_branches(download):
    content = (download / "llm.mnn").read_bytes()
    own, ours = Program.read(content), Program.read(driver_of(dropin_spec(download)))
    start = ours.origin.buffer.index(content)

    def described(nodes, start=0):
        return {
            (node.kind, node.name, node.params and node.params.position - start)
            for node in nodes
            if node.params
        }

    kept = needed(own.main.nodes, own.main.outputs)
    assert described(kept) <= described(ours.nodes, start)
    stateful = [node for node in kept if node.kind in (OpType.ATTENTION, OpType.LINEAR_ATTENTION)]
    assert described(stateful) <= described(ours.main.nodes, start)


def test_a_part_travels_without_the_downloads_files(tmp_path):
    download = copy_of(QWEN3, tmp_path)
    part = dropin_spec(download).parts[1]
    wanted, packed = part.encode().weights, pickle.dumps(part.loaded())
    (download / "llm.mnn.weight").unlink()
    found = pickle.loads(packed).encode().weights
    assert all(np.array_equal(found[name].data, wanted[name].data) for name in wanted)


def test_the_config_leaves_cutting_a_prompt_to_the_driver(tmp_path):
    """MNN's engine would pad replies, and get an 8-bit history wrong."""
    download = copy_of(QWEN3, tmp_path)
    edit_json(download / "config.json", chunk_limits=[8, 1], thread_num=6)
    config = json.loads(dropin_spec(download).small_files()["config_qnn.json"])
    assert not {"chunk", "chunk_limits"} & config.keys()
    assert config["thread_num"] == 6


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    out = tmp_path_factory.mktemp("dropin")
    options = (*DROPIN, "--set", "scheme=exact", "--set", "chunks=32,16")
    printed = npupack("build", QWEN35, "--chip", "v75", "--out", out, *options).stdout
    return out / "qwen35-v005-hybrid-catalogpair-dropin-exact", printed


def test_a_build_says_what_the_npu_takes(built):
    pack, printed = built
    assert "100% of the weights of its 4 layers, in 5 calls a chunk" in printed
    graphs = [plugin.graphs for plugin in Driver.read(pack / "v75/qnn/llm.mnn").plugins]
    assert [sorted(names) for names in graphs] == [[f"part{n}_s16", f"part{n}_s32"] for n in range(5)]
    assert "The binaries agree with llm.mnn and the manifest." in npupack("inspect", pack).stdout


def test_check_drives_a_binary_and_answers_prompts(built, tmp_path):
    text = tmp_path / "prompts.txt"
    text.write_text("Where does the river meet the sea, and why there?")
    options = ("--source", QWEN35, "--parts", "1", "--text", text, "--json")
    chip = json.loads(npupack("check", built[0], *options).stdout)["chips"]["v75"]
    assert chip["driven"]["chunks"] == [[32, 32], [8, 32]]
    assert 0 < chip["driven"]["parts"][1]["error"] < 0.01
    assert chip["driven"]["kl"] < 1e-3
    (reply,) = chip["replies"]
    assert reply["identical"]
    assert 0 < reply["kl"] < 1e-3


def test_manifest_takes_a_packs_own_download_and_no_other(built, tmp_path):
    pack = copy_of(built[0], tmp_path)
    (pack / MANIFEST).unlink()
    assert "other projections or constants" in npupack("manifest", pack, "--source", QWEN3, status=2).stderr
    npupack("manifest", pack, "--source", QWEN35)
    found, wanted = (read_manifest(each)["chips"]["v75"] for each in (pack, built[0]))
    assert (found["files"], found["min_mnn"]) == (wanted["files"], wanted["min_mnn"])


def test_the_sdk_compiles_it_too(tmp_path):
    pack = build(GEMMA3, tmp_path / "dist", *DROPIN, "--sdk", make_sdk(tmp_path / "sdk"))
    entry = read_manifest(pack)["chips"]["v75"]
    assert re.search("sdk|generator", entry["build"]["compiler"])
    assert entry["check"]["emulator"]["error_by_chunk"]["32"] < 0.01
    assert entry["check"]["emulator"]["layer"] == entry["check"]["float16"]["layer"]


def test_a_gain_that_follows_its_norm_becomes_part_of_it():
    """Apart, the two compile to other bytes each time, and the emulated binary is not the shipped one."""
    kinds = [op.kind for op in dropin_spec(FIXTURES / "qwen2-v296-min-offset").parts[0].describe()[0].ops]
    assert "RmsNorm" in kinds
    assert "ElementWiseMultiply" not in kinds


def test_no_subgraph_takes_a_tensor_that_a_phone_would_have_to_convert():
    """With float16 on ARM, MNN may keep the last such tensor. x86 runs such a driver without a fault."""
    program = Program.read(driver_of(dropin_spec(QWEN35)))
    makers = {name: node.kind for node in program.main.nodes for name in node.outputs}
    taken = {makers[name] for node in program.main.nodes if node.kind == OpType.IF for name in node.inputs}
    assert taken == {OpType.IF, OpType.BINARY, OpType.ATTENTION, OpType.LINEAR_ATTENTION}
    for name, body in program.subgraphs.items():
        for node in body.nodes:
            if name.startswith("npu_pick") and "step" in node.inputs:
                assert (node.kind, node.params.scalar(1)) == (OpType.BINARY, INT)
        stacks = {
            node.name
            for node in body.nodes
            if node.kind == OpType.INPUT and (node.params.array(0) == -1).sum() == 3
        }
        if name.startswith("npu_join"):
            assert {node.kind for node in body.nodes if stacks.intersection(node.inputs)} == {OpType.CAST}
        if name.endswith("/step"):
            stacked = set(body.outputs) - set(body.inputs)
            assert {node.kind for node in body.nodes if stacked.intersection(node.outputs)} == {OpType.CAST}


def test_an_op_that_the_mnn_package_lacks_is_refused_by_name(tmp_path):
    graph = copy_of(QWEN3, tmp_path) / "llm.mnn"
    program = Program.read(graph.read_bytes())
    nodes = [
        replace(node, kind=399)
        if node.kind == OpType.UNARY and node.params.scalar(0) == schema.SILU
        else node
        for node in program.main.nodes
    ]
    graph.write_bytes(replace(program, main=replace(program.main, nodes=nodes)).write())
    with pytest.raises(BadInput, match=r"cannot run its op .* \(type 399\)"):
        dropin_spec(graph.parent)
