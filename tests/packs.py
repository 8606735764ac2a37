"""Small pack folders and downloads of made-up bytes, for tests that need no compiler."""

import hashlib
import json
import random

from pipeline.chips import CHIPS
from pipeline.files.hashing import list_files
from pipeline.pack.manifest import MANIFEST, dump_manifest

UPSTREAM = "maker/Tiny-MNN"
REVISION = "15ab6d1d" + "0" * 32
PACK = "Tiny-MNN-catalogpair"


def noise(*seed, size=2000):
    return random.Random(repr(seed)).randbytes(size)


def write_files(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def read_files(root):
    return {name: (root / name).read_bytes() for name in list_files(root)}


def download_files(seed=0):
    return {"config.json": b"{}", "llm.mnn": noise("graph"), "llm.mnn.weight": noise("weights", seed)}


def make_download(root, seed=0):
    return write_files(root, download_files(seed))


def chip_files(chip, seed=0, graphs=2):
    return {
        f"{chip}/config_qnn.json": b'{"llm_model": "qnn/llm.mnn"}',
        f"{chip}/qnn/llm.mnn": noise("driver", chip)
        + b"".join(b"qnn/graph%d.bin\0" % n for n in range(graphs)),
        f"{chip}/qnn/llm_config.json": b"{}",
        **{f"{chip}/qnn/graph{n}.bin": noise(chip, n, seed if n == 0 else 0) for n in range(graphs)},
    }


def entries(files):
    return [
        {"path": name, "sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
        for name, data in sorted(files.items())
    ]


def make_pack(
    dist, name=PACK, chips=("v75",), *, seed=0, graphs=2, download=0, runtime="2.40.0", checked=True,
    cpu=False, repo=UPSTREAM, revision=REVISION, settings=None, **fields,
):  # fmt: skip
    """Writes `dist/name`. `seed` changes graph0.bin, `download` the weights that it pairs with."""
    manifest = {
        "schema_version": 1,
        "pack": name,
        "pairs_with": {"repo": repo, "revision": revision, "files": entries(download_files(download))},
        "target_runtime": runtime.rpartition(".")[0],
        "license": "apache-2.0",
        "credits": ["Tiny, a model of random numbers"],
        "chips": {},
        **fields,
    }
    for chip in chips:
        files = chip_files(chip, seed, graphs)
        write_files(dist / name, files)
        manifest["chips"][chip] = {
            "soc": CHIPS[chip].soc,
            "min_runtime": runtime,
            "min_mnn": "3.5.0",
            "files": entries(files),
            "build": {"compiler": "embedded", "settings": settings or {"history": 2048, "chunks": [128, 1]}},
            "check": {"passed": True} if checked else None,
        }
    if cpu:
        files = {"cpu/config.json": b'{"backend_type": "cpu"}', "cpu/llm.mnn.weight": noise("cpu", cpu)}
        write_files(dist / name, files)
        build = {"source_format": "transformers", "quantization": {"bits": 8, "block": 0, "symmetric": True}}
        manifest["cpu"] = {"files": entries(files), "build": build}
    return write_files(dist / name, {MANIFEST: dump_manifest(manifest)})


def make_foreign_pack(dist, name="Foreign-catalogpair", shape=lambda hashes: {"sha256": hashes}):
    """A pack in the same layout, whose manifest is `shape({path: sha256})`."""
    files = chip_files("v75", "foreign") | chip_files("v81", "foreign")
    hashes = {entry["path"]: entry["sha256"] for entry in entries(files)}
    return write_files(dist / name, {**files, MANIFEST: json.dumps(shape(hashes))})


def edit_manifest(pack, change):
    """Applies `change` to the manifest's JSON, valid or not."""
    document = json.loads((pack / MANIFEST).read_bytes())
    change(document)
    (pack / MANIFEST).write_text(json.dumps(document))
