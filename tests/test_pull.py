"""`npupack pull`."""

import json

import pytest

from pipeline.pack.receipt import RECEIPT
from tests.cli import npupack
from tests.packs import (
    PACK,
    REVISION,
    chip_files,
    download_files,
    entries,
    make_download,
    make_foreign_pack,
    make_pack,
    noise,
    read_files,
    write_files,
)
from tests.releases import REPO, publish

pytest_plugins = ["tests.releases"]
GRAPH = f"{PACK}/v75/qnn/graph0.bin"


@pytest.fixture
def hub(release_hub, tmp_path):
    make_pack(tmp_path / "dist", chips=("v75", "v81"), graphs=3)
    make_pack(tmp_path / "dist", "Another", download=1, seed=5)
    release_hub.seed(REPO, tmp_path / "dist")
    return release_hub


@pytest.fixture
def model(tmp_path):
    return make_download(tmp_path / "mon modèle")


def pull(source, *args, chip="v75", status=0):
    return npupack("pull", REPO, "--chip", chip, "--source", source, *args, status=status)


def contents(folder):
    return {path: data for path, data in read_files(folder).items() if path != RECEIPT}


def placed(*args, **settings):
    return {path.partition("/")[2]: data for path, data in chip_files(*args, **settings).items()}


def test_the_one_chip_of_the_pack_that_fits_lands_beside_the_weights(hub, model):
    assert json.loads(pull(model, "--json", chip="sm8650").stdout)["pack"] == PACK
    assert contents(model) == download_files() | placed("v75", graphs=3)
    assert all(f"{PACK}/v75/" in path or path.endswith(".json") for path in hub.asked("resolve"))
    assert json.loads(pull(model, "--json").stdout)["fetched"] == []


def test_a_later_pull_fetches_what_changed_and_leaves_nothing_stale(hub, model, tmp_path):
    pull(model)
    publish(make_pack(tmp_path / "newer", seed=1))
    assert json.loads(pull(model, "--json").stdout)["fetched"] == ["qnn/graph0.bin"]
    assert contents(model) == download_files() | placed("v75", seed=1)
    pull(model, chip="v81")
    assert contents(model) == download_files() | placed("v81", graphs=3)


def test_any_other_download_is_told_which_file_differs(hub, model):
    write_files(model, {"llm.mnn": noise("other")})
    message = pull(model, status=1).stderr
    assert f"{model}/llm.mnn (sha256)" in message and "llm.mnn.weight" not in message
    assert f"nearest is {PACK}" in message and REVISION in message


def test_a_missing_chip_or_a_choice_of_packs_is_explained(hub, model, tmp_path):
    assert "has v75, v81" in pull(model, chip="v79", status=2).stderr
    hub.seed(REPO, make_pack(tmp_path / "twin", "Twin", seed=2).parent)
    assert "--pack" in pull(model, status=2).stderr
    assert "Did you mean Twin?" in pull(model, "--pack", "twn", status=2).stderr
    pull(model, "--pack", "Twin")
    assert contents(model) == download_files() | placed("v75", seed=2)


@pytest.mark.parametrize(("fault", "status"), [("corrupt", 1), ("half", 3), ("cut", 3), (503, 3), (403, 3)])
def test_a_failed_transfer_leaves_the_earlier_pack_whole(hub, model, fault, status):
    pull(model, chip="v81")
    before = read_files(model)
    hub.fail("resolve", fault, containing="graph1.bin")
    pull(model, status=status)
    assert read_files(model) == before and len(list(model.glob(".npupack-*"))) == 1


def test_a_damaged_pack_is_refused_before_any_binary_is_fetched(hub, model):
    hub.seed(REPO, {GRAPH: noise("other")})
    assert GRAPH in pull(model, status=1).stderr
    assert not any(path.endswith(".bin") for path in hub.asked("resolve"))


def test_files_that_someone_else_put_there_are_replaced_only_on_request(hub, model):
    before = read_files(write_files(model, {"qnn/graph0.bin": b"mine"}))
    assert "qnn/graph0.bin" in pull(model, status=2).stderr
    assert read_files(model) == before
    pull(model, "--replace-foreign")
    assert contents(model) == download_files() | placed("v75", graphs=3)


def test_a_pack_with_its_own_cpu_model_gets_a_folder_and_never_overwrites_the_download(
    release_hub, model, tmp_path
):
    pack = make_pack(tmp_path / "dist", cpu=True)
    release_hub.seed(REPO, pack.parent)
    assert "config.json" in pull(model, "--out", model, "--replace-foreign", status=2).stderr
    release_hub.fail("resolve", "corrupt", containing="weight", times=1)
    pull(model, status=1)
    assert sorted(path.name for path in model.iterdir()) == sorted(download_files())
    pull(model)
    assert contents(model / PACK) == read_files(pack / "cpu") | placed("v75")
    assert download_files().items() <= read_files(model).items()


@pytest.mark.parametrize("lists_sha256", [True, False])
def test_a_foreign_pack_that_records_the_weights_is_pulled_under_the_weaker_check(
    release_hub, model, tmp_path, lists_sha256
):
    release_hub.repos[REPO].lists_sha256 = lists_sha256
    make_foreign_pack(tmp_path / "dist", shape=lambda hashes: [hashes, entries(download_files())])
    release_hub.seed(REPO, tmp_path / "dist")
    assert "weaker check" in pull(model).stdout
    assert contents(model) == download_files() | placed("v75", "foreign")
