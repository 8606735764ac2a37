"""`--sign` and `--key`."""

import json
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from tests.cli import npupack
from tests.packs import PACK, edit_manifest, make_download, make_pack, read_files, write_files
from tests.releases import REPO, audit, found, head, make_keys, publish, report

pytest_plugins = ["tests.releases"]
MANIFEST = f"{PACK}/MANIFEST.json"
VERIFY_JAVA = """
import java.nio.file.*; import java.security.*; import java.security.spec.*; import java.util.*;
class Verify {
    public static void main(String[] names) throws Exception {
        String pem = Files.readString(Path.of(names[0]));
        byte[] der = Base64.getMimeDecoder().decode(pem.replaceAll("-----.*", ""));
        Signature check = Signature.getInstance("SHA256withECDSA");
        check.initVerify(KeyFactory.getInstance("EC").generatePublic(new X509EncodedKeySpec(der)));
        for (int i = 1; i < names.length; i += 2) {
            check.update(Files.readAllBytes(Path.of(names[i])));
            System.out.println(check.verify(Files.readAllBytes(Path.of(names[i + 1]))));
        }
    }
}
"""


@pytest.fixture
def signed(site, keys, tmp_path):
    make_pack(tmp_path / "dist", "Other", download=1)
    make_pack(tmp_path / "dist", chips=("v75", "v81"))
    npupack("publish", tmp_path / "dist", "--repo", site, "--sign", keys.private)
    return site


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize(
    "how", ["genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256", "ecparam -name prime256v1 -genkey"]
)
def test_openssl_makes_the_keys_and_accepts_the_signatures(site, tmp_path, how):
    def openssl(*words):
        return subprocess.run(["openssl", *words], cwd=tmp_path, capture_output=True).returncode

    assert (
        openssl(*how.split(), "-out", "key.pem")
        == openssl("pkey", "-in", "key.pem", "-pubout", "-out", "pub")
        == 0
    )
    npupack("publish", make_pack(tmp_path / "dist"), "--repo", site, "--sign", tmp_path / "key.pem")
    npupack("audit", site, "--key", tmp_path / "pub")
    pairs = [(MANIFEST, MANIFEST), ("index.json", "index.json"), (MANIFEST, "index.json")]
    results = [
        openssl("dgst", "-sha256", "-verify", "pub", "-signature", site / f"{sig}.sig", site / name)
        for name, sig in pairs
    ]
    assert results == [0, 0, 1]


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_java_accepts_the_signatures(signed, keys, tmp_path):
    source = write_files(tmp_path, {"Verify.java": VERIFY_JAVA}) / "Verify.java"
    names = [MANIFEST, f"{MANIFEST}.sig", "index.json", "index.json.sig", MANIFEST, "index.json.sig"]
    assert subprocess.check_output(["java", source, keys.public, *names], cwd=signed).split() == [
        b"true",
        b"true",
        b"false",
    ]


def test_an_unchanged_release_changes_nothing_with_the_key_or_without(signed, keys, tmp_path):
    before = read_files(signed)
    for flags in (["--sign", keys.private], []):
        assert not report("publish", tmp_path / "dist", "--repo", signed, *flags)["changed"]
    assert read_files(signed) == before and audit(signed)["status"] == "passed"


@pytest.mark.parametrize("name", [f"{MANIFEST}.sig", "index.json.sig"])
@pytest.mark.parametrize("damage", [None, b"", b"junk", "swapped"])
def test_a_missing_or_wrong_signature_is_a_fault_everywhere(signed, mirror, keys, tmp_path, name, damage):
    other = (signed / "Other/MANIFEST.json.sig").read_bytes()
    (signed / name).unlink()
    write_files(signed, {} if damage is None else {name: other if damage == "swapped" else damage})
    before = read_files(model := make_download(tmp_path / "model"))
    for place in (signed, mirror.url):
        assert found(audit(place, "--key", keys.public, status=1)) == {name: "signature"}
        npupack("pull", place, "--chip", "v75", "--source", model, "--key", keys.public, status=1)
    assert read_files(model) == before


def test_a_whole_forgery_and_an_older_signed_pack_do_not_pass(signed, keys, tmp_path):
    pull = [
        "pull",
        signed,
        "--chip",
        "v75",
        "--source",
        make_download(tmp_path / "model"),
        "--key",
        keys.public,
    ]
    older = read_files(signed / PACK)
    npupack("publish", make_pack(tmp_path / "new", seed=1), "--repo", signed, "--sign", keys.private)
    write_files(signed / PACK, older)
    assert "stale" in npupack(*pull, status=1).stderr
    for flags in (["--unsign"], ["--sign", make_keys(tmp_path, "theirs").private]):
        npupack("publish", make_pack(tmp_path / "forged", seed=2), "--repo", signed, *flags)
        npupack("audit", signed)
        npupack(*pull, status=1)


def test_a_pulled_folder_keeps_its_signature(signed, keys, tmp_path):
    npupack("pull", signed, "--chip", "v75", "--source", model := make_download(tmp_path / "model"))
    assert "Signed by" in npupack("audit", model, "--key", keys.public).stdout
    npupack("audit", model, "--key", make_keys(tmp_path, "theirs").public, status=1)
    receipt = model / ".npupack-pulled.json"
    receipt.write_text(json.dumps(json.loads(receipt.read_text()) | {"chip": "v00", "files": {}}))
    npupack("audit", model, "--key", keys.public, status=1)


def test_nothing_signed_silently_loses_its_signature(signed, keys, tmp_path):
    before = read_files(signed)
    plain = tmp_path / "plain"
    npupack("publish", make_pack(tmp_path / "v79", chips=("v79",)), "--repo", plain)
    for words in (
        ["publish", make_pack(tmp_path / "new", seed=1), "--repo", signed],
        ["publish", make_pack(tmp_path / "more", "More"), "--repo", signed],
        ["publish", signed / PACK, "--repo", plain],
        ["unpublish", signed, "--pack", "Other"],
        ["rollback", signed, "--to", plain],
        ["promote", signed, "--from", plain],
    ):
        assert "--unsign" in npupack(*words, status=2).stderr
    assert read_files(signed) == before
    npupack("publish", signed, "--repo", tmp_path / "copy")
    npupack("audit", tmp_path / "copy", "--key", keys.public)
    assert "signature: key" in npupack("publish", tmp_path / "new", "--repo", signed, "--unsign").stdout
    assert not list(signed.rglob("*.sig"))


def test_the_key_changes_only_on_request(signed, tmp_path):
    new = make_keys(tmp_path, "new")
    words = ["publish", tmp_path / "dist" / PACK, "--repo", signed, "--sign", new.private]
    assert "--resign" in npupack(*words, status=2).stderr
    npupack(*words, "--resign")
    npupack("audit", signed, "--key", new.public)


@pytest.mark.parametrize("strips", [False, True])
def test_the_next_release_does_not_sign_what_an_intruder_wrote(signed, keys, tmp_path, strips):
    edit_manifest(signed / "Other", lambda manifest: manifest.update(license="mit"))
    if strips:
        (signed / "Other/MANIFEST.json.sig").unlink()
    words = ["--repo", signed, "--sign", keys.private]
    assert (
        "Other/MANIFEST.json"
        in npupack("publish", make_pack(tmp_path / "new", seed=1), *words, status=2).stderr
    )
    npupack("publish", tmp_path / "dist", *words)
    npupack("audit", signed, "--key", keys.public)


def test_on_the_hub_signatures_follow_every_command(release_hub, keys, tmp_path):
    sign = ["--sign", keys.private]
    publish(make_pack(tmp_path / "a", "Early"))
    unsigned = head(release_hub)
    assert (
        "without a signature in Early"
        in publish(make_pack(tmp_path / "b", chips=("v75", "v81")), *sign).stdout
    )
    first = head(release_hub)
    publish(make_pack(tmp_path / "c", seed=1), "--branch", "next", *sign)
    for words in (
        ["promote", REPO, "--from", "next"],
        ["unpublish", REPO, "--pack", PACK, "--chip", "v81", *sign],
        ["rollback", REPO, "--to", first],
        ["rollback", REPO, "--to", unsigned, *sign],
    ):
        assert report(*words)["changed"]
        assert audit(REPO, "--key", keys.public)["status"] == "passed"
    assert f"{MANIFEST}.sig" not in release_hub.files(REPO)


def test_bad_keys_are_explained_and_never_shown(site, keys, tmp_path):
    pack, secret = make_pack(tmp_path / "dist"), keys.private.read_text()
    body = "".join(secret.splitlines()[1:-1])
    locked = make_keys(tmp_path, "locked", password=b"sesame").private
    cut = write_files(tmp_path, {"cut.pem": secret[:-60]}) / "cut.pem"
    cases = {
        keys.public: "not a private",
        cut: "not a private",
        secret: "not the key itself",
        body: "not the key itself",
        make_keys(tmp_path, "p384", ec.SECP384R1).private: "P-256",
        locked: "NPUPACK_KEY_PASSWORD",
        "": "--sign",
    }
    for key, words in cases.items():
        output = npupack("publish", pack, "--repo", site, "--sign", key, "--json", status=2).output
        assert words in output and body[50:64] not in output
    assert (
        "private key" in npupack("publish", pack, "--repo", site, "--attach", keys.private, status=2).stderr
    )
    assert (
        "would be published"
        in npupack("publish", pack, "--repo", keys.private.parent, "--sign", keys.private, status=2).stderr
    )
    assert "-pubout" in npupack("audit", pack, "--key", keys.private, status=2).stderr
    assert not site.exists()
    windows = write_files(tmp_path, {"windows.pem": "\ufeff" + secret.replace("\n", "\r\n")}) / "windows.pem"
    output = npupack("publish", pack, "--repo", site, "--sign", windows, "--json").output
    assert (
        body[50:64] not in output + repr(read_files(site))
        and json.loads((site / "index.json").read_text())["key"]
    )
    npupack(
        "publish",
        pack,
        "--repo",
        tmp_path / "other",
        "--sign",
        locked,
        env={"NPUPACK_KEY_PASSWORD": "sesame"},
    )
