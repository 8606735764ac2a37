"""A stand-in for the QAIRT SDK: the wheel's libraries in the SDK's layout, and a generator that compiles."""

import json
import shlex
import sys
from pathlib import Path

from pipeline.qnn.compiler import embedded_libraries

LIBRARIES = Path("lib/x86_64-linux-clang")
GENERATOR = Path("bin/x86_64-linux-clang/qnn-context-binary-generator")
LINKED = ("libQnnHtp.so", "libQnnIr.so", "libQnnSystem.so", "libQnnHtpNetRunExtensions.so")
CXX_RUNTIME = "onnxruntime_qnn.libs"
# Environment variables: the fault that the generator commits, and the file in which it records its calls.
FAULT, CALLS = "STANDIN_SDK_FAULT", "STANDIN_SDK_CALLS"


def make_sdk(root, libraries=None):
    """`libraries` is the folder of another wheel's libraries, in place of the installed one's."""
    libraries = libraries or embedded_libraries()
    (root / LIBRARIES).mkdir(parents=True)
    for name in LINKED:
        (root / LIBRARIES / name).symlink_to(libraries / name)
    # The wheel's libraries look for their C++ runtime beside their own folder.
    (root / "lib" / CXX_RUNTIME).symlink_to(libraries.with_name(CXX_RUNTIME))
    # The wheel lacks this one. Its job, composing a DLC's graphs, is done by the generator below.
    (root / LIBRARIES / "libQnnModelDlc.so").write_text("stand-in")
    (root / "sdk.yaml").write_text("version: 1.2.3\nbuild_id: 'not the libraries'\n")
    (root / GENERATOR).parent.mkdir(parents=True)
    checkout, python = shlex.quote(str(Path(__file__).parents[2])), shlex.quote(sys.executable)
    (root / GENERATOR).write_text(
        f'#!/bin/sh\nPYTHONPATH={checkout} exec {python} -m tests.standins.sdk_generator "$@"\n'
    )
    (root / GENERATOR).chmod(0o755)
    return root


def relabel(sdk, library, release):
    """Replaces a library by a copy that gives another release, such as "2.52", in its build id."""
    path = sdk / LIBRARIES / library
    content = path.read_bytes().replace(b"v2.47.", f"v{release}.".encode())
    path.unlink()
    path.write_bytes(content)


def read_calls(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
