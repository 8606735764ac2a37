"""Time a local audit against sha256sum and openssl, and the command's start against Python's.

    python -m benchmarks.audit [--gigabytes 4] [--runs 3] [--dir SCRATCH]

The files are read from the page cache, so they must fit in free memory.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from pipeline.files.hashing import FileEntry, describe_files, list_files
from pipeline.pack.manifest import MANIFEST, ChipEntry, Manifest, dump_manifest

NPUPACK = str(Path(sys.executable).with_name("npupack"))
GRAPHS = 9
CORES = 2


def write_pack(pack: Path, size: int) -> list[FileEntry]:
    """Two chips of about `size` bytes together, cut like a real pack's: equal parts and a larger lm_head."""
    block = random.Random(0).randbytes(1 << 20)
    chips: dict[str, ChipEntry] = {}
    for chip, soc in (("v75", "SM8650"), ("v81", "SM8850")):
        part = size // 2 // (GRAPHS + 1)
        sizes = {f"qnn/graph{n}.bin": part * (2 if n == GRAPHS - 1 else 1) for n in range(GRAPHS)}
        sizes |= {"config_qnn.json": 300, "qnn/llm_config.json": 3000, "qnn/llm.mnn": min(part, 2 << 20)}
        (pack / chip / "qnn").mkdir(parents=True)
        for name, length in sizes.items():
            with (pack / chip / name).open("wb") as file:
                file.writelines(block[: length - start] for start in range(0, length, len(block)))
        files = describe_files(pack, [f"{chip}/{name}" for name in sizes])
        chips[chip] = ChipEntry(
            soc=soc, min_runtime="2.40.0", min_mnn="3.5.0", files=files, build={}, check=None
        )
    manifest: Manifest = {
        "schema_version": 1,
        "pack": pack.name,
        "pairs_with": {
            "repo": None,
            "revision": None,
            "files": [{"path": "w", "sha256": "0" * 64, "size": 1}],
        },
        "target_runtime": "2.40",
        "license": None,
        "credits": [],
        "chips": chips,
    }
    (pack / MANIFEST).write_bytes(dump_manifest(manifest))
    return [entry for chip in chips.values() for entry in chip["files"]]


def measure(commands: dict[str, list[str]], folder: Path, runs: int) -> dict[str, tuple[float, float]]:
    """Median seconds and peak megabytes. The commands take turns, so that a noisy spell hits them all."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            start = time.perf_counter()
            process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            samples[name].append((time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6))
            if status:
                raise click.ClickException(f"{name} ended with status {os.waitstatus_to_exitcode(status)}.")
    return {
        name: (statistics.median(seconds for seconds, _ in each), max(peak for _, peak in each))
        for name, each in samples.items()
    }


@click.command(help=__doc__)
@click.option("--gigabytes", default=4.0, show_default=True)
@click.option("--runs", default=3, show_default=True)
@click.option(
    "--dir", "parent", type=click.Path(exists=True, file_okay=False), help="Where to put the files."
)
def main(gigabytes: float, runs: int, parent: str | None) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        root = Path(scratch)
        entries = write_pack(root / "large/pack", int(gigabytes * 1e9))
        write_pack(root / "tiny/pack", 20_000)
        (root / "sums").write_text("".join(f"{e['sha256']}  large/pack/{e['path']}\n" for e in entries))
        os.sync()
        paths = [f"large/{name}" for name in list_files(root / "large") if not name.endswith(MANIFEST)]
        hashing = {
            "npupack audit": [NPUPACK, "audit", "large"],
            "sha256sum -c": ["sha256sum", "-c", "sums"],
            "openssl dgst -sha256": ["openssl", "dgst", "-sha256", *paths],
        }
        starting = {
            "python -c pass": [sys.executable, "-c", "pass"],
            "npupack --help": [NPUPACK, "--help"],
            "npupack audit (tiny pack)": [NPUPACK, "audit", "tiny"],
        }
        hashed, started = measure(hashing, root, runs), measure(starting, root, 5 * runs)
    ours, peak = hashed["npupack audit"]
    size, cores = sum(entry["size"] for entry in entries) / 1e9, len(os.sched_getaffinity(0))
    click.echo(f"{size:.2f} GB in {len(entries)} files, {cores} cores, median of {runs} runs")
    for name, (seconds, _) in hashed.items():
        note = (
            f"{peak:.0f} MB peak"
            if name == "npupack audit"
            else f"the audit is {seconds / ours:.2f}x as fast"
        )
        click.echo(f"{name:28}{seconds:7.2f} s  {note}")
    for name, (seconds, _) in started.items():
        click.echo(
            f"{name:28}{seconds:7.3f} s  {seconds - started['python -c pass'][0]:.3f} s more than Python"
        )


if __name__ == "__main__":
    main()
