"""What the tests of the Hub commands share: a stand-in with an empty repository and its upstream.

Test modules both import it and load it as a plugin, hence: PYTEST_DONT_REWRITE
"""

import json

import pytest

from pipeline.hub import client, release
from tests.cli import npupack
from tests.packs import REVISION, UPSTREAM, download_files
from tests.standins.hub import serve

REPO = "team/packs"


@pytest.fixture
def release_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(release, "sleep", lambda seconds: None)
    monkeypatch.setattr(client, "_timeout", 60.0)
    with serve(monkeypatch, tmp_path) as hub:
        hub.seed(REPO, {".gitattributes": "*.bin filter=lfs\n"})
        hub.seed(UPSTREAM, download_files(), commit_id=REVISION)
        yield hub


def publish(*args, status=0, env=None):
    return npupack("publish", *args, "--repo", REPO, status=status, env=env)


def head(hub, branch="main"):
    return hub.repos[REPO].refs[branch]


def commit_count(hub):
    return len(hub.repos[REPO].history())


def audit(*args, status=0):
    return json.loads(npupack("audit", *args, "--json", status=status).stdout)


def found(report, level="fault"):
    """The findings of one level, as {path: kind}."""
    return {each["path"]: each["kind"] for each in report["findings"] if each["level"] == level}
