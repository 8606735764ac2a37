"""The build cache, and `npupack cache`."""

import json
import os

from pipeline import architecture as names
from pipeline.jobs.cache import Cache
from pipeline.mnn.model import read_model
from tests.cli import npupack
from tests.models import QWEN3, build, copy_of
from tests.packs import read_files


def binaries(cache):
    return {
        path.parent.parent.name: path.stat().st_mtime_ns for path in cache.glob("entries/binary-*/files/*")
    }


def test_only_what_changed_is_compiled_again(tmp_path, empty_cache):
    build(QWEN3, tmp_path / "a", "--no-check")
    first = binaries(empty_cache)
    folder = copy_of(QWEN3, tmp_path / "edited")
    build(folder, tmp_path / "b", "--no-check")
    assert binaries(empty_cache) == first

    with (folder / "llm.mnn.weight").open("r+b") as weights:
        weights.seek(read_model(folder).tensors.linears[names.in_layer(1, names.UP)].data.offset)
        weights.write(bytes(8))
    build(folder, tmp_path / "c", "--no-check")
    assert len(binaries(empty_cache)) == 4
    build(folder, tmp_path / "c", "--no-check", "--set", "history=64")
    assert len(binaries(empty_cache)) == 7


def test_a_damaged_entry_is_never_used(tmp_path, empty_cache):
    build(QWEN3, tmp_path / "a")
    first, second, third = empty_cache.glob("entries/binary-*")
    content = (first / "files/graph.bin").read_bytes()
    (first / "files/graph.bin").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    (second / "entry.json").write_text("[")
    (third / "files/graph.bin").unlink()
    for record in empty_cache.glob("entries/check-*/entry.json"):
        record.write_text(record.read_text().replace('"ran": true', '"ran": false'))
    build(QWEN3, tmp_path / "b")
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")


def test_the_command_shows_and_prunes_the_least_recently_used(empty_cache):
    cache = Cache()
    for age, key in enumerate(["binary-new", "binary-old", "check-oldest"]):
        cache.put(key, "x" * 1000)
        used = (cache.entries / key).stat().st_mtime - age * 10 * 86400
        os.utime(cache.entries / key, (used, used))

    def left(*options):
        report = json.loads(npupack("cache", "--json", *options).stdout)
        return {kind: counts["entries"] for kind, counts in report["kinds"].items()}

    assert left() == {"binary": 2, "check": 1}
    assert left("--prune", "--unused-days", "15") == {"binary": 2}
    assert left("--prune", "--keep-gb", "0.0000015") == {"binary": 1}
    assert cache.get("binary-new").result == "x" * 1000
    with cache.in_use():
        assert "in use by a build" in npupack("cache", "--prune", status=3).stderr
    assert left("--prune") == {}
