"""`npupack pull`."""

import json

import pytest

from pipeline.pack.receipt import RECEIPT
from tests.cli import npupack
from tests.packs import (
    PACK,
    REVISION,
    UPSTREAM,
    chip_files,
    download_files,
    edit_manifest,
    entries,
    make_download,
    make_foreign_pack,
    make_pack,
    noise,
    read_files,
    write_files,
)
from tests.releases import REPO, audit, found, publish, report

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
    assert json.loads(pull(model, "--json").stdout)["fetched"] == ["qnn/graph0.bin", "qnn/llm.mnn"]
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


def test_layout_and_scheme_choose_among_variants_and_default_as_in_a_build(hub, model, tmp_path):
    variants = {
        "D": {"layout": "dropin"},
        "DE": {"layout": "dropin", "scheme": "exact"},
        "HI": {"layout": "handoff", "scheme": "int16"},
    }
    for name, settings in variants.items():
        make_pack(tmp_path / "variants", name, settings=settings)
    publish(tmp_path / "variants")

    def chosen(*flags):
        return report("pull", REPO, "--chip", "v75", "--source", model, *flags)["pack"]

    assert [chosen(), chosen("--layout", "dropin"), chosen("--scheme", "exact")] == [PACK, "D", "DE"]
    assert chosen("--layout", "handoff") == "HI"
    assert "HI (handoff, int16)" in pull(model, "--layout", "dropin", "--scheme", "int16", status=2).stderr
    assert "Did you mean dropin?" in pull(model, "--layout", "drop-in", status=2).stderr
    assert [pack["name"] for pack in audit(REPO, "--layout", "dropin")["packs"]] == ["D", "DE"]
    assert (
        "Nothing to audit"
        in npupack("audit", REPO, "--layout", "handoff", "--scheme", "fp16", status=2).stderr
    )


@pytest.mark.parametrize(
    "config",
    [
        '{"thread_num": 2, "temperature": 0.1}',
        '\ufeff{\r\n  "llm_weight": "llm.mnn.weight",\r\n  "thread_num": 2\r\n}',
        '{"thread_num": 2, "jinja": {"context": {"enable_thinking": false}}}',
    ],
)
def test_an_edit_of_the_config_that_leaves_the_model_alone_is_only_reported(hub, model, tmp_path, config):
    write_files(model, {"config.json": config})
    assert "other values for thread_num" in pull(model).stdout
    assert (model / "config.json").read_bytes() == config.encode()
    for target in ((model,), (tmp_path / "dist", "--source", model)):
        assert "thread_num" in audit(*target, "--strict")["notes"][0]


@pytest.mark.parametrize(
    "config", ['{"llm_weight": "other.weight"}', '{"jinja": {"chat_template": ""}}', "{", "[]"]
)
def test_an_edit_of_the_config_that_changes_the_model_does_not_fit(hub, model, config):
    assert "config.json" in pull(write_files(model, {"config.json": config}), status=1).stderr


def test_a_download_with_other_threads_needs_no_new_pack_name_and_keeps_the_paired_hashes(hub, tmp_path):
    edited = download_files() | {"config.json": b'{"thread_num": 2}'}
    commit = hub.seed(UPSTREAM, edited)
    before = json.loads(hub.files(REPO)[f"{PACK}/MANIFEST.json"])["pairs_with"]
    pack = make_pack(tmp_path / "later", chips=("v79",), revision=commit)
    edit_manifest(pack, lambda manifest: manifest["pairs_with"].update(files=entries(edited)))
    publish(pack, make_pack(tmp_path / "earlier", chips=("v73",)))
    after = json.loads(hub.files(REPO)[f"{PACK}/MANIFEST.json"])
    assert list(after["chips"]) == ["v73", "v75", "v79", "v81"] and after["pairs_with"] == before


def test_a_pulled_folder_is_audited_with_its_download(hub, model, tmp_path):
    pull(model)
    assert audit(model)["packs"] == [{"name": PACK, "check": "full", "chips": ["v75"], "fits_source": True}]
    assert audit(model, "--expect", tmp_path / "dist")["status"] == "passed"
    write_files(
        model, {"qnn/graph1.bin": noise("x"), "qnn/graph9.bin": "x", "llm.mnn": noise("y"), "notes": "x"}
    )
    wanted = {"qnn/graph1.bin": "sha256", "qnn/graph9.bin": "unlisted", f"{model}/llm.mnn": "sha256"}
    assert found(audit(model, status=1)) == wanted


def test_a_folder_that_the_first_release_pulled_is_audited_and_updated(hub, model):
    files = placed("v81", graphs=3)
    write_files(
        model, {**files, RECEIPT: json.dumps({each["path"]: each["sha256"] for each in entries(files)})}
    )
    assert audit(model)["packs"][0]["check"] == "hashes"
    pull(model)
    assert contents(model) == download_files() | placed("v75", graphs=3)
    write_files(model, {RECEIPT: '{"../outside": "0"}'})
    assert "damaged" in npupack("audit", model, status=2).stderr
