"""The light half stays light, and the heavy half says what it needs."""

import platform
import subprocess
import sys

import pytest

from tests.cli import npupack
from tests.packs import make_pack

HEAVY = ("torch", "numpy", "transformers", "flatbuffers", "psutil", "MNN", "distributed")


def without_the_extras(*arguments):
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({HEAVY})); from pipeline.cli.main import main; main()"
    )
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["cache"], ["audit", "PACK"]])
def test_the_base_install_is_enough(arguments, tmp_path):
    pack = make_pack(tmp_path)
    finished = without_the_extras(*(pack if word == "PACK" else word for word in arguments))
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "build smollm2-135m --chip v75",
        "export . --out x",
        "dequantize . --out x",
        "check .",
        "inspect .",
        "manifest . --source .",
    ],
)
def test_a_building_command_names_the_extra(arguments):
    finished = without_the_extras(*arguments.split())
    assert (finished.returncode, "needs the [build] extra" in finished.stderr) == (2, True)


@pytest.mark.parametrize(
    ("system", "machine", "libc"),
    [
        ("Darwin", "arm64", ("", "")),
        ("Linux", "aarch64", ("glibc", "2.39")),
        ("Linux", "x86_64", ("glibc", "2.31")),
    ],
)
def test_an_unsupported_platform_is_told_so(system, machine, libc, monkeypatch):
    for name, value in (("system", system), ("machine", machine), ("libc_ver", libc)):
        monkeypatch.setattr(platform, name, lambda value=value: value)
    message = npupack("build", "smollm2-135m", "--chip", "v75", status=2).stderr
    assert "needs Linux on x86_64 with glibc 2.35" in message
    assert f"{system} on {machine}" in message
