import json
import shutil
from pathlib import Path

import pytest

from pipeline.files.documents import schema_problems
from pipeline.mnn.net import Net, read_blob
from pipeline.mnn.schema import OpType
from pipeline.pack.manifest import MANIFEST, read_manifest
from tests.cli import npupack
from tests.ggufs import write_gguf
from tests.models import CHECKPOINT, FIXTURES, QWEN3, build, copy_of, edit_json
from tests.packs import edit_manifest, read_files

FOREIGN = json.dumps({"sha256": {"v75/qnn/graph0.bin": "0" * 64}})


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    recipe = root / "tiny.toml"
    recipe.write_text(
        'schema_version = 1\npack = "Tiny"\nlicense = "apache-2.0"\ncredits = ["Random numbers"]\n'
        f"[source]\npath = {json.dumps(str(QWEN3))}\n"
    )
    return build(recipe, root / "dist", chip="v75,v81"), recipe


@pytest.fixture
def pack(built, tmp_path):
    """In a copy of its dist folder."""
    return copy_of(built[0].parent, tmp_path) / built[0].name


@pytest.fixture
def bare(built, tmp_path):
    """Alone, and without a manifest."""
    pack = copy_of(built[0], tmp_path)
    (pack / MANIFEST).unlink()
    return pack


def write(pack, source=QWEN3, *options):
    report = json.loads(npupack("manifest", pack, "--source", source, "--json", *options).stdout)
    assert not schema_problems(report, "schemas/manifest-report.schema.json")
    assert report["manifest"] == read_manifest(pack)
    return report


def refusal(pack, source=QWEN3, *options):
    before = read_files(pack.parent)
    message = npupack("manifest", pack, "--source", source, *options, status=2).stderr
    assert read_files(pack.parent) == before
    return message


def test_a_freshly_built_pack_changes_no_byte(built, pack):
    before = read_files(pack.parent)
    assert not write(pack)["changed"]
    assert "is up to date" in npupack("manifest", pack, "--source", built[1]).stdout
    assert read_files(pack.parent) == before


FIRST_RELEASE = json.loads(Path(__file__).with_name("manifest_v1.json").read_text())["chips"]["v75"]["check"]


@pytest.mark.parametrize("check", [FIRST_RELEASE, {"passed": True}])
def test_a_check_with_other_figures_is_kept(pack, check):
    edit_manifest(pack, lambda manifest: manifest["chips"]["v75"].update(check=check))
    assert "passed the check" in npupack("manifest", pack, "--source", QWEN3).stdout
    npupack("inspect", pack)
    assert read_manifest(pack)["chips"]["v75"]["check"] == check


def test_a_pack_from_elsewhere_gets_what_its_binaries_say_and_no_check(built, bare):
    ours, found = read_manifest(built[0]), write(bare)["manifest"]
    assert (found["pairs_with"], found["target_runtime"]) == (ours["pairs_with"], "2.47")
    for name, entry in ours["chips"].items():
        assert found["chips"][name] == entry | {
            "build": {"build_id": entry["build"]["build_id"]},
            "check": None,
        }
    npupack("audit", bare, "--source", QWEN3)
    assert [path.name for path in bare.parent.iterdir()] == [bare.name]


def test_a_recipe_gives_licence_and_credits_and_the_notices_follow(built, pack):
    (pack / MANIFEST).unlink()
    assert write(pack)["manifest"]["license"] is None
    assert "Random numbers" not in (pack.parent / "ATTRIBUTION.txt").read_text()
    assert write(pack, built[1])["manifest"]["license"] == "apache-2.0"
    assert "Random numbers" in (pack.parent / "ATTRIBUTION.txt").read_text()


def test_only_a_changed_chip_loses_its_check(pack):
    before = read_manifest(pack)["chips"]
    edit_json(pack / "v81/config_qnn.json", thread_num=2)
    after = write(pack)["manifest"]["chips"]
    assert after["v75"] == before["v75"]
    assert before["v81"]["check"]["passed"]
    assert after["v81"]["check"] is None
    npupack("audit", pack)


def test_a_removed_chip_leaves_and_a_false_claim_is_not_kept(pack):
    shutil.rmtree(pack / "v81")
    edit_manifest(pack, lambda manifest: manifest["chips"]["v75"].update(min_runtime="2.40.0"))
    chips = write(pack)["manifest"]["chips"]
    assert [(name, entry["min_runtime"]) for name, entry in chips.items()] == [("v75", "2.47.0")]


def test_a_pack_of_ours_is_never_bound_to_other_weights_of_the_same_shape(pack, tmp_path):
    other = copy_of(QWEN3, tmp_path)
    weights = bytearray((other / "llm.mnn.weight").read_bytes())
    weights[5000] ^= 1
    (other / "llm.mnn.weight").write_bytes(weights)
    assert "another download: llm.mnn.weight differ" in refusal(pack, other, "--replace-foreign")


@pytest.mark.parametrize(("content", "said"), [(FOREIGN, "written by another tool"), ("{", "is unusable")])
def test_a_foreign_manifest_is_replaced_only_when_asked(bare, content, said):
    (bare / MANIFEST).write_text(content)
    assert said in refusal(bare)
    assert write(bare, QWEN3, "--replace-foreign")["changed"]


def double_the_rotary_angles(pack):
    path = pack / "v75/qnn/llm.mnn"
    graph = bytearray(path.read_bytes())
    net = Net(graph)
    cosines = read_blob(net.before(net.of_kind(OpType.GATHER)[0].inputs[0]).params)
    cosines[:] = 2 * cosines**2 - 1
    path.write_bytes(graph)


def configure(**changes):
    return lambda pack: edit_json(pack / "v81/qnn/llm_config.json", **changes)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda pack: (pack / "v75/qnn/llm_config.json").unlink(), "v75/qnn/llm_config.json is missing"),
        (lambda pack: (pack / "v75/qnn/graph1.bin").unlink(), "calls qnn/graph1.bin, which is missing"),
        (lambda pack: (pack / "v75/qnn/graph1.bin").write_text("no"), "not a usable QNN context binary"),
        (lambda pack: (pack / "v75").rename(pack / "v79"), "compiled for v75 (SM8650), not for"),
        (lambda pack: (pack / "v75").rename(pack / "v69"), "v69 is not one of the chips"),
        (configure(hidden_size=1024), "hidden size is 1024, and the source's is 128"),
        (configure(layer_nums=28), "layer count is 28, and the source's is 2"),
        (configure(tie_embeddings=[1, 2, 3, 4, 5]), "tie_embeddings is [1, 2, 3, 4]"),
        (double_the_rotary_angles, "rotary tables are not those of the source"),
    ],
)
def test_a_pack_that_is_not_whole_or_does_not_fit_gets_no_manifest(bare, spoil, said):
    spoil(bare)
    assert said in refusal(bare)


@pytest.mark.parametrize(
    ("source", "said"),
    [(FIXTURES / "llama-v361-rope-llama3", "rotary tables"), (CHECKPOINT, "it is not an MNN download")],
)
def test_another_model_is_refused(bare, source, said):
    assert said in refusal(bare, source)


def test_the_folder_must_be_one_pack_with_a_usable_name(bare):
    assert "Name one pack's folder" in refusal(bare / "v75")
    assert "Rename the folder" in refusal(bare.rename(bare.with_name("my pack")))


def test_a_pack_with_its_own_cpu_model_pairs_with_a_checkpoint_or_a_gguf_file(tmp_path):
    pack = build(CHECKPOINT, tmp_path / "dist", "--no-check")
    before = read_manifest(pack)
    assert not write(pack, CHECKPOINT)["changed"]
    (pack / MANIFEST).unlink()
    deeper = copy_of(CHECKPOINT, tmp_path)
    edit_json(deeper / "config.json", num_hidden_layers=9)
    assert "and the source's is 9" in refusal(pack, deeper)
    found = write(pack, CHECKPOINT)["manifest"]
    assert (found["cpu"], found["pairs_with"]) == ({"files": before["cpu"]["files"]}, before["pairs_with"])
    (pack / MANIFEST).unlink()
    write_gguf(CHECKPOINT, tmp_path / "tiny.gguf")
    paired = write(pack, tmp_path / "tiny.gguf")["manifest"]["pairs_with"]["files"]
    assert [file["path"] for file in paired] == ["tiny.gguf"]
