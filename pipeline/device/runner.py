"""The programs that run a model on the phone: the files that they need there, and one run."""

import os
import shlex
from pathlib import Path

from pipeline.device.adb import HOME, Phone, Upload
from pipeline.device.transcript import NO_NPU, SELF_TEST_FAILED, Transcript, logged_faults, parse_run
from pipeline.errors import BadInput
from pipeline.files.hashing import sha256_files
from pipeline.wording import printable

# MNN's own program, and the one that npupack.hpp compiles to, which adds the self-test and the hand-off.
PROGRAM, OUR_PROGRAM = "llm_demo", "npupack_demo"
RUNNER_FOLDER = f"{HOME}/runner"
DSP_FOLDERS = ("/vendor/lib/rfsa/adsp", "/vendor/dsp/cdsp", "/system/lib/rfsa/adsp", "/dsp")


class RunFailed(Exception):
    """A program gave no result that can be trusted."""

    def __init__(self, evidence: str, output: str) -> None:
        super().__init__(evidence)
        self.output = output


def runner_files(folder: Path, chip: str) -> dict[str, Upload]:
    """The programs, the libraries built with them, and Qualcomm's libraries for the chip."""
    if not (folder / PROGRAM).is_file():
        raise BadInput(f"{folder} has no {PROGRAM}. Give --runner the folder of MNN's build for Android.")
    # Of two libraries with one name, the one nearer to llm_demo is kept.
    built = sorted(folder.rglob("*.so"), key=lambda path: (-len(path.parts), path))
    paths = {path.name: path for path in built if not path.name.startswith("libQnn")}
    paths |= {name: folder / name for name in (PROGRAM, OUR_PROGRAM) if (folder / name).is_file()}
    paths |= _qnn_libraries(folder, chip)
    hashes = sha256_files(paths.values())
    return {name: Upload(path, hashes[path]) for name, path in paths.items()}


def _qnn_libraries(folder: Path, chip: str) -> dict[str, Path]:
    """All four from one place, since two QAIRT releases do not mix."""
    in_sdk = {
        "libQnnHtp.so": "aarch64-android",
        "libQnnSystem.so": "aarch64-android",
        f"libQnnHtp{chip.upper()}Stub.so": "aarch64-android",
        f"libQnnHtp{chip.upper()}Skel.so": f"hexagon-{chip}/unsigned",
    }
    paths = {name: folder / name for name in in_sdk}
    if (sdk := os.environ.get("QNN_SDK_ROOT")) and not any(path.exists() for path in paths.values()):
        paths = {name: Path(sdk, "lib", place, name) for name, place in in_sdk.items()}
    if missing := [str(path) for path in paths.values() if not path.is_file()]:
        raise BadInput(
            f"Qualcomm's runtime for {chip} is missing: {', '.join(missing)}. "
            f"Put all four of its libraries beside {PROGRAM}, or none, with QNN_SDK_ROOT at a QAIRT SDK."
        )
    return paths


def run_program(phone: Phone, command: list[str], timeout: float) -> tuple[Transcript, str]:
    """Run one of the two programs, whose paths are on the phone. Returns its run, and all that it printed."""
    program = command[0]
    outcome = phone.terminal(
        f"cd {shlex.quote(RUNNER_FOLDER)} && chmod 755 {program} && "
        f"LD_LIBRARY_PATH={shlex.quote(RUNNER_FOLDER)} "
        f"ADSP_LIBRARY_PATH={shlex.quote(';'.join([RUNNER_FOLDER, *DSP_FOLDERS]))} "
        f"./{shlex.join(command)}",
        timeout,
    )
    faults, run = logged_faults(outcome.stdout), parse_run(outcome.stdout)
    if run and not faults and not outcome.status:
        return run, outcome.stdout
    # A cause outside the pack, and then the self-test's verdict, must not be lost among what they led to.
    faults.sort(key=lambda line: (not NO_NPU.search(line), not line.startswith(SELF_TEST_FAILED)))
    evidence = faults[:5] or (outcome.stdout + outcome.stderr).strip().splitlines()[-5:]
    what = "logged an error" if faults else "failed" if outcome.status else "printed no timings"
    lines = "".join(f"\n  {printable(line):.300}" for line in evidence)
    raise RunFailed(f"{program} {what} (exit status {outcome.status}):{lines}", outcome.stdout)
