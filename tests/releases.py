"""What the tests of the Hub commands share: a stand-in with an empty repository and its upstream.

Test modules both import it and load it as a plugin, hence: PYTEST_DONT_REWRITE
"""

import json
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from pipeline.files.documents import load_schema, schema_problems
from pipeline.hub import commits, transfer, web
from pipeline.hub.folder import FolderStore
from tests.cli import npupack
from tests.packs import REVISION, UPSTREAM, download_files, read_files, write_files
from tests.standins.hub import serve
from tests.standins.web import serve_folder

REPO = "team/packs"
GITATTRIBUTES = b"*.bin filter=lfs\n"


@pytest.fixture
def release_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(commits, "sleep", lambda seconds: None)
    monkeypatch.setattr(transfer, "timeout", 60.0)
    with serve(monkeypatch, tmp_path) as hub:
        hub.seed(REPO, {".gitattributes": GITATTRIBUTES})
        hub.seed(UPSTREAM, download_files(), commit_id=REVISION)
        yield hub


@pytest.fixture
def site(tmp_path):
    """A repository folder that does not exist yet."""
    return tmp_path / "site é"


@pytest.fixture
def mirror(site, monkeypatch):
    monkeypatch.setattr(web, "sleep", lambda seconds: None)
    monkeypatch.setattr(transfer, "timeout", 60.0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_folder(site) as host:
        yield host


@pytest.fixture
def keys(tmp_path):
    return make_keys(tmp_path / "keys", "ours")


def make_keys(folder, name, curve=ec.SECP256R1, password=None):
    """The paths of a new private key and its public key."""
    key, pem = ec.generate_private_key(curve()), serialization.Encoding.PEM
    lock = serialization.BestAvailableEncryption(password) if password else serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock)
    public = key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    write_files(folder, {f"{name}.pem": private, f"{name}.pub": public})
    return SimpleNamespace(private=folder / f"{name}.pem", public=folder / f"{name}.pub")


def publish(*args, status=0, env=None):
    return npupack("publish", *args, "--repo", REPO, status=status, env=env)


def as_published(dist):
    """The files that the repository should have once the folder `dist`, and nothing else, is published."""
    npupack("publish", dist, "--repo", folder := dist.with_name(f"{dist.name} as published"))
    files = read_files(folder) | {".gitattributes": GITATTRIBUTES}
    return files | {"README.md": files["README.md"].replace(FolderStore.address.encode(), REPO.encode())}


def head(hub, branch="main"):
    return hub.repos[REPO].refs[branch]


def commit_count(hub):
    return len(hub.repos[REPO].history())


def audit(*args, status=0):
    return report("audit", *args, status=status)


def report(command, *args, status=0):
    """What a command prints with --json, once it is known to follow its schema."""
    document = json.loads(npupack(command, "--json", *args, status=status).stdout)
    name = "release" if command in ("publish", "promote", "rollback", "unpublish") else command
    parts = {"error" if "error" in document else name: document}
    parts |= {key: document[key] for key in ("audit", "diff") if name == "release" and document.get(key)}
    for schema, part in parts.items():
        assert schema_problems(part, f"schemas/{schema}.schema.json") == []
        assert part.keys() == load_schema(f"schemas/{schema}.schema.json")["properties"].keys()
    return document


def found(report, level="fault"):
    """The findings of one level, as {path: kind}."""
    return {each["path"]: each["kind"] for each in report["findings"] if each["level"] == level}
