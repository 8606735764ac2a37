"""`npupack audit REPO`, with the real client against the stand-in."""

import pytest

from tests.cli import npupack
from tests.packs import (
    PACK,
    REVISION,
    UPSTREAM,
    download_files,
    make_download,
    make_foreign_pack,
    make_pack,
    noise,
)
from tests.releases import REPO, audit, found, head

pytest_plugins = ["tests.releases"]
GRAPH = f"{PACK}/v75/qnn/graph0.bin"


@pytest.fixture
def hub(release_hub, tmp_path):
    make_pack(tmp_path / "dist", chips=("v75", "v81"))
    make_foreign_pack(tmp_path / "dist")
    release_hub.seed(REPO, tmp_path / "dist")
    return release_hub


def test_a_paged_repository_passes_with_no_binary_downloaded(hub, tmp_path):
    hub.page_size = 7
    report = audit(
        REPO, "--strict", "--expect", tmp_path / "dist", "--source", make_download(tmp_path / "model")
    )
    assert (report["status"], report["commit"], len(report["packs"])) == ("passed", head(hub), 2)
    assert all(path.endswith(".json") for path in hub.asked("resolve"))


def test_every_fault_is_reported(hub):
    pointer = "version https://git-lfs.github.com/spec/v1\n"
    changes = {
        GRAPH: (noise("other"), "sha256"),
        f"{PACK}/v75/qnn/llm_config.json": ("[]", "sha256"),
        f"{PACK}/v75/qnn/graph1.bin": (None, "missing"),
        f"{PACK}/v81/qnn/graph0.bin": (b"short", "size"),
        f"{PACK}/v81/qnn/graph1.bin": (pointer, "lfs-pointer"),
        f"{PACK}/v81/extra.txt": ("x", "unlisted"),
        "Foreign-catalogpair/v75/qnn/llm.mnn": (noise("other"), "sha256"),
    }
    good = head(hub)
    hub.seed(REPO, {path: content for path, (content, _) in changes.items()})
    assert found(audit(REPO, status=1)) == {path: kind for path, (_, kind) in changes.items()}
    assert audit(f"{REPO}@{good[:8]}")["commit"] == good


def test_a_commit_during_the_audit_is_not_mixed_in(hub):
    audited = head(hub)
    hub.fail("tree", lambda: hub.seed(REPO, {f"{PACK}/MANIFEST.json": "{", GRAPH: None}), times=1)
    assert audit(REPO)["commit"] == audited != head(hub)


def test_an_empty_repository_is_an_error_or_with_expect_a_fault(release_hub, tmp_path):
    assert "Nothing to audit" in npupack("audit", REPO, status=2).stderr
    assert found(audit(REPO, "--expect", make_pack(tmp_path / "dist"), status=1)) == {PACK: "vanished"}
    assert "team/typo" in npupack("audit", "team/typo", status=2).stderr


def test_upstream_main_warns_only_when_paired_files_move(hub):
    hub.seed(UPSTREAM, {"README.md": "Edited"})
    assert audit(REPO, "--strict")["findings"] == []
    hub.seed(UPSTREAM, download_files(1))
    assert found(audit(REPO), "warning") == {f"{UPSTREAM}@main/llm.mnn.weight": "upstream-moved"}
    assert audit(REPO, "--strict", status=1)["status"] == "failed"


def test_an_upstream_revision_that_differs_or_is_gone_is_a_fault(hub):
    hub.files(UPSTREAM)["config.json"] = b"[]"
    assert found(audit(REPO, status=1)) == {f"{UPSTREAM}@{REVISION}/config.json": "sha256"}
    del hub.repos[UPSTREAM]
    hub.seed(UPSTREAM, download_files())
    assert found(audit(REPO, status=1)) == {f"{UPSTREAM}@{REVISION}": "upstream"}


@pytest.mark.parametrize("repo", [REPO, UPSTREAM])
def test_no_sha256_is_could_not_check_until_deep_streams_it(hub, repo):
    hub.repos[repo].lists_sha256 = False
    assert found(audit(REPO, status=3)) == {}
    assert audit(REPO, "--deep")["status"] == "passed"


def test_only_deep_sees_bytes_that_differ_from_the_listing(hub):
    hub.fail("resolve", "corrupt", containing=GRAPH)
    assert audit(REPO)["status"] == "passed"
    assert found(audit(REPO, "--deep", status=1)) == {GRAPH: "sha256"}


@pytest.mark.parametrize("fault", [401, 403, 429, 503, "cut", "garbage"])
@pytest.mark.parametrize(
    ("route", "path"),
    [("revision", REPO), ("tree", REPO), ("resolve", "MANIFEST"), ("resolve", "config"), ("*", UPSTREAM)],
)
def test_a_failing_hub_is_neither_a_pass_nor_a_fault(hub, route, path, fault):
    hub.fail(route, fault, containing=path)
    report = audit(REPO, status=3)
    assert found(report, "unchecked") and not found(report)


def test_a_passing_outage_is_retried_and_no_earlier_answer_stands_in_for_a_lasting_one(hub):
    for route in ("revision", "tree", "resolve"):
        hub.fail(route, 429, times=1)
        hub.fail(route, "cut", times=1)
    assert audit(REPO)["status"] == "passed"
    hub.fail("resolve", 500)
    assert audit(REPO, status=3)["status"] == "incomplete"


def test_a_hub_that_never_answers_meets_the_deadline(hub):
    hub.fail("tree", "hang")
    assert "no answer within 0.3 s" in npupack("audit", REPO, "--timeout", 0.3, status=3).stdout


def test_a_fault_outweighs_what_could_not_be_checked(hub):
    hub.seed(REPO, {GRAPH: None})
    hub.fail("*", 403, containing=UPSTREAM)
    report = audit(REPO, status=1)
    assert found(report) == {GRAPH: "missing"} and found(report, "unchecked")


def test_upstream_main_with_other_threads_has_not_moved(hub):
    hub.seed(UPSTREAM, {"config.json": '{"thread_num": 2}'})
    assert audit(REPO, "--strict")["findings"] == []
    hub.seed(UPSTREAM, {"config.json": '{"hidden_size": 2}'})
    assert found(audit(REPO), "warning") == {f"{UPSTREAM}@main/config.json": "upstream-moved"}
