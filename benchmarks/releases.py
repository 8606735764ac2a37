"""Count the requests and the CPU time of each release command, on a repository of 4 packs and of 40.

    python -m benchmarks.releases [--packs 4 --packs 40]

Each pack has four chips of 32 small files, as many as a 28-layer model's. The Hub and the web host are the
tests' stand-ins on loopback, and their own CPU time is not counted.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import pytest

from pipeline.chips import CHIPS
from tests.packs import REVISION, UPSTREAM, download_files, make_download, make_pack
from tests.releases import REPO, make_keys
from tests.standins.hub import serve
from tests.standins.web import serve_folder

GRAPHS = 29


def steps(root: Path, count: int, url: str) -> Iterator[tuple[str, list[object]]]:
    """One release cycle. Only the first pack fits the download."""
    for number in range(count):
        revision = {"cpu": True, "repo": None, "revision": None} if number else {}
        make_pack(root / "dist", f"P{number}", tuple(CHIPS), graphs=GRAPHS, download=number, **revision)
    update = make_pack(root / "update", "P0", tuple(CHIPS), graphs=GRAPHS, seed=1)
    keys, site = make_keys(root, "key"), root / "site"
    sign, key = ["--sign", keys.private], ["--key", keys.public]
    pull = ["--chip", "v75", "--source", make_download(root / "model"), *key]
    yield "publish all, to a folder", ["publish", root / "dist", "--repo", site, *sign]
    yield "publish one, to a folder", ["publish", update, "--repo", site, *sign]
    yield "audit a folder", ["audit", site, *key]
    yield "audit a URL", ["audit", url, *key]
    yield "pull from a URL", ["pull", url, *pull, "--out", root / "first"]
    yield "diff a folder and a URL", ["diff", root / "dist", url]
    yield "publish all, to the Hub", ["publish", root / "dist", "--repo", REPO, *sign]
    yield "publish all again, unchanged", ["publish", root / "dist", "--repo", REPO, *sign]
    yield "publish one, to a branch", ["publish", update, "--repo", REPO, "--branch", "next", *sign]
    yield "diff two revisions", ["diff", REPO, f"{REPO}@next"]
    yield "unpublish a chip", ["unpublish", REPO, "--pack", "P0", "--chip", "v73", *sign]
    yield "promote", ["promote", REPO, "--from", "next", *sign]
    yield "rollback one pack", ["rollback", REPO, "--to", "first", "--pack", "P0", *sign]
    yield "log", ["log", REPO]
    yield "audit the Hub", ["audit", REPO, *key]
    yield "pull from the Hub", ["pull", REPO, *pull, "--out", root / "second"]


def cpu_seconds(*arguments: object) -> float:
    """Of one run of Python."""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise click.ClickException(f"{arguments} failed:\n{log.read().decode()[-2000:]}")
    return usage.ru_utime + usage.ru_stime


def measure(count: int) -> dict[str, tuple[float, int, int]]:
    """For each step, its CPU seconds, its requests, and those of them that download a binary."""
    results = {}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        root = Path(folder)
        patch.setenv("NPUPACK_CACHE", str(root / "cache"))
        with serve(patch, root) as hub, serve_folder(root / "site") as host:
            hub.seed(REPO, {".gitattributes": ""})
            hub.seed(UPSTREAM, download_files(), commit_id=REVISION)
            for name, arguments in steps(root, count, host.url):
                hub.requests.clear()
                host.requests.clear()
                seconds = cpu_seconds("-m", "pipeline", *arguments)
                fetched = [*hub.asked("resolve"), *(path for path, _ in host.requests)]
                binaries = sum(path.endswith((".bin", ".mnn")) for path in fetched)
                results[name] = (seconds, len(hub.requests) + len(host.requests), binaries)
                if hub.asked("commit"):
                    hub.repos[REPO].refs.setdefault("first", hub.repos[REPO].refs["main"])
    return results


@click.command(help=__doc__)
@click.option("--packs", "counts", multiple=True, type=click.IntRange(1), default=(4, 40), show_default=True)
def main(counts: tuple[int, ...]) -> None:
    columns = [measure(count) for count in counts]
    click.echo(
        " " * 30 + "".join(f"{f'{count} packs: CPU':>16}{'requests':>10}{'binaries':>10}" for count in counts)
    )
    for name in columns[0]:
        cells = (column[name] for column in columns)
        click.echo(
            f"{name:30}" + "".join(f"{cpu:14.2f} s{asked:10}{binaries:10}" for cpu, asked, binaries in cells)
        )
    starts = {
        "python": ["-c", "pass"],
        "npupack --help": ["-m", "pipeline", "--help"],
        "import npupack": ["-c", "import npupack"],
    }
    for name, arguments in starts.items():
        click.echo(f"{name:30}{min(cpu_seconds(*arguments) for _ in range(5)):14.3f} s")


if __name__ == "__main__":
    main()
