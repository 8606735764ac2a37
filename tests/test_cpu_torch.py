"""scripts/cpu-torch, with the real pip and package indexes that are folders."""

import io
import os
import re
import subprocess
import sys
import zipfile

import pytest

from pipeline.files.paths import PACKAGE
from tests.packs import write_files

ROOT = PACKAGE.parent
VERSION = re.search(r'"torch==(.*)"', (ROOT / "pyproject.toml").read_text())[1]


def index(folder, version):
    wheel, name = io.BytesIO(), f"torch-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr(
            f"torch-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
        )
        files.writestr(
            f"torch-{version}.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        )
        files.writestr(f"torch-{version}.dist-info/RECORD", "")
    files = {
        f"torch/{name}": wheel.getvalue(),
        "torch/index.html": f'<!DOCTYPE html><a href="{name}">{name}</a>',
    }
    return write_files(folder, files).as_uri()


@pytest.mark.parametrize("reachable", [True, False])
def test_the_cpu_build_is_taken_where_its_index_answers_and_nothing_fails_elsewhere(tmp_path, reachable):
    # This pip sees no installed torch, and installs into a folder.
    pip = f'#!/bin/sh\n[ "$1" != show ] && exec "{sys.executable}" -m pip "$@"\n'
    (write_files(tmp_path, {"pip": pip}) / "pip").chmod(0o755)
    environment = {
        "PATH": os.environ["PATH"],
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_TARGET": str(tmp_path / "installed"),
        "PIP_INDEX_URL": index(tmp_path / "pypi", VERSION),
        "TORCH_INDEX": index(tmp_path / "cpu", f"{VERSION}+cpu")
        if reachable
        else (tmp_path / "none").as_uri(),
    }
    run = subprocess.run(
        [ROOT / "scripts/cpu-torch", tmp_path / "pip"], env=environment, capture_output=True, check=True
    )
    assert (tmp_path / f"installed/torch-{VERSION}+cpu.dist-info").is_dir() == reachable
    assert (b"CUDA" in run.stderr) != reachable


def test_the_examples_name_the_pinned_version():
    for name in ("docs/examples/release.yml", "docs/installing.md"):
        assert set(re.findall(r"torch==([\d.]+)", (ROOT / name).read_text())) == {VERSION}
