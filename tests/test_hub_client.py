"""Revisions, listings, transfers, errors and deadlines of the Hub client."""

import logging
import random

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.utils import validate_repo_id

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.hub import client, transfer
from tests.packs import REVISION, UPSTREAM, download_files, make_download

pytest_plugins = ["tests.releases"]


@pytest.mark.parametrize(
    "text", ["", "a", "a/b/c", "a/b@", "a/b@x y", "a/..", "a/b@../c", "https://x/a/b", "a/b\n"]
)
def test_a_malformed_reference_is_refused(text):
    with pytest.raises(BadInput, match="owner/repo"):
        client.split_ref(text)


def test_an_accepted_reference_is_one_that_the_hub_client_accepts():
    chance, accepted = random.Random(4), 0
    for _ in range(3000):
        text = "".join(chance.choices(["a", "B1", "a/b", "/", "@", ".", "-", "_", ".git", "é", " "], k=4))
        try:
            repo, revision = client.split_ref(text)
        except BadInput:
            continue
        accepted += 1
        validate_repo_id(repo)
        assert text == (f"{repo}@{revision}" if revision else repo)
    assert accepted > 50


@pytest.mark.parametrize("resolves_prefixes", [False, True])
def test_a_branch_an_id_and_a_prefix_resolve_to_one_commit(release_hub, resolves_prefixes):
    release_hub.resolves_prefixes, release_hub.page_size = resolves_prefixes, 1
    newer = release_hub.seed(UPSTREAM, {"README.md": "Hi"}, commit_id="15ab" + "f" * 36)
    release_hub.repos[UPSTREAM].refs["release/1"] = REVISION
    assert client.resolve_revision(UPSTREAM, None) == newer
    for name in (REVISION, REVISION[:8], REVISION[:8].upper(), "release/1"):
        assert client.resolve_revision(UPSTREAM, name) == REVISION
    with pytest.raises(BadInput, match="ambiguous"):
        client.resolve_revision(UPSTREAM, "15ab")
    with pytest.raises(client.NotOnHub, match="no branch, tag or commit"):
        client.resolve_revision(UPSTREAM, "deadbeef")


@pytest.mark.parametrize("git_hash", ["sha1", "sha256"])
def test_a_file_is_matched_by_whichever_hash_the_hub_has(release_hub, tmp_path, git_hash):
    release_hub.repos[UPSTREAM].git_hash = git_hash
    folder, tree = make_download(tmp_path / "download"), client.list_tree(UPSTREAM, REVISION)
    assert all(client.matches(folder / name, tree[name]) for name in download_files())
    assert client.matches(b"[]", tree["config.json"]) is False
    assert client.matches(folder / "llm.mnn", tree["llm.mnn.weight"]) is False
    release_hub.repos[UPSTREAM].lists_sha256 = False
    assert client.matches(folder / "llm.mnn", client.list_tree(UPSTREAM, REVISION)["llm.mnn"]) is None


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_cut_transfer_resumes(release_hub, honours_ranges):
    release_hub.honours_ranges = honours_ranges
    release_hub.fail("resolve", "half", times=2)
    assert b"".join(client.stream_file(UPSTREAM, REVISION, "llm.mnn", 2000)) == download_files()["llm.mnn"]


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (401, CouldNotFinish, "401"),
        (403, CouldNotFinish, "403"),
        (404, BadInput, "404"),
        ("cut", CouldNotFinish, "no answer"),
    ],
)
def test_a_failed_download_names_the_repository_and_the_real_cause(release_hub, fault, error, words):
    release_hub.fail("resolve", fault)
    with pytest.raises(error, match=f"{UPSTREAM}.*{words}"), client.hub_errors(UPSTREAM):
        hf_hub_download(UPSTREAM, "llm.mnn", revision=REVISION)


def test_a_download_that_stands_still_ends(release_hub):
    transfer.set_timeout(0.05)
    release_hub.fail("resolve", "hang")
    with pytest.raises(CouldNotFinish, match="timed out"), client.hub_errors(UPSTREAM):
        hf_hub_download(UPSTREAM, "llm.mnn", revision=REVISION)


def test_the_clients_log_shows_no_token_and_no_signature(release_hub, caplog):
    logger = logging.getLogger("huggingface_hub.utils._http")
    logger.addHandler(caplog.handler)
    logger.warning("PUT %s/x?signature=secret with %s", release_hub.url, release_hub.token)
    logger.removeHandler(caplog.handler)
    assert caplog.messages[0] == f"PUT {release_hub.url}/x with ***"
