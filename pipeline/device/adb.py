"""One phone, reached through the adb program, and making a folder on it hold exactly the given files."""

import re
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import BadInput, CouldNotFinish, suggest
from pipeline.wording import format_size

# Seconds for anything but the runner: enough to push or hash several gigabytes over Wi-Fi.
HOME = "/data/local/tmp/npupack"
PATIENCE = 1800

WAYS_OUT = {
    "unauthorized": "has not authorised this computer. Unlock it and accept the USB debugging prompt.",
    "offline": "is offline. Plug it in again, or run `adb reconnect offline`.",
    "no permissions": "may not be opened by this user. Install Android's udev rules and join plugdev.",
}


@dataclass(frozen=True)
class Outcome:
    """How a command ended."""

    status: int
    stdout: str
    stderr: str


def _adb(*args: str, timeout: float = PATIENCE, if_late: str = "Check the cable.") -> Outcome:
    try:
        done = subprocess.run(["adb", *args], stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
    except FileNotFoundError:
        raise BadInput(
            "adb is not on PATH. Install Android's platform tools (on Debian: apt install adb)."
        ) from None
    except subprocess.TimeoutExpired:
        raise CouldNotFinish(f"The phone did not finish in {timeout:g} s. {if_late}") from None
    return Outcome(done.returncode, *(data.decode(errors="replace") for data in (done.stdout, done.stderr)))


def _require(outcome: Outcome, what: str) -> str:
    if outcome.status:
        # adb push reports its errors on stdout.
        cause = (outcome.stderr.strip() or outcome.stdout.strip())[-500:]
        raise CouldNotFinish(f"Could not {what}: {cause}\nCheck the cable and the phone's free space.")
    return outcome.stdout


@dataclass(frozen=True)
class Phone:
    """A connected, authorised device."""

    serial: str

    def shell(self, script: str, what: str) -> str:
        """The output of a script that must succeed. The caller quotes; `what` completes "Could not"."""
        return _require(_adb("-s", self.serial, "shell", script), f"{what} on {self.serial}")

    def terminal(self, script: str, timeout: float) -> Outcome:
        """Run a script on a terminal, so that a program that crashes loses none of its log to a buffer."""
        outcome = _adb("-s", self.serial, "shell", "-tt", script, timeout=timeout, if_late="Raise --timeout.")
        if outcome.status:
            self.shell("true", "keep the connection")
        return Outcome(outcome.status, outcome.stdout.replace("\r\n", "\n"), outcome.stderr)

    def property(self, name: str) -> str:
        """An Android system property; empty when the phone has none of that name."""
        return self.shell(shlex.join(["getprop", name]), f"read {name}").strip()

    def push(self, local: Path, remote: str) -> None:
        """Copy one file. adb creates the folders above it."""
        _require(_adb("-s", self.serial, "push", str(local.resolve()), remote), f"push {local}")

    def write(self, remote: str, text: str) -> None:
        """Create a text file. It goes as a file, so no shell sees the text."""
        with tempfile.TemporaryDirectory() as work:
            local = Path(work, "text")
            local.write_text(text, encoding="utf-8")
            self.push(local, remote)


def connect(serial: str | None) -> Phone:
    """The phone with this serial number, or the only one there is."""
    listing = _require(_adb("devices"), "list the devices with adb")
    states = dict(line.split("\t", 1) for line in listing.splitlines() if "\t" in line)
    if not states:
        raise BadInput("No phone is connected. Plug one in, turn on USB debugging and check `adb devices`.")
    if serial is None:
        if len(states) > 1:
            raise BadInput(f"Several devices are connected: {', '.join(states)}. Choose one with --serial.")
        (serial,) = states
    if serial not in states:
        raise BadInput(f"No device has the serial number {serial!r}. {suggest(serial, states)}")
    state = states[serial]
    if state != "device":
        known = (advice for start, advice in WAYS_OUT.items() if state.startswith(start))
        other = f"is in the state {state!r}. Run again once `adb devices` lists it as a device."
        raise BadInput(f"The phone {serial} {next(known, other)}")
    return Phone(serial)


@dataclass(frozen=True)
class Upload:
    """A local file and the hash that its copy must have."""

    local: Path
    sha256: str


def _hashes(phone: Phone, script: str) -> dict[str, str]:
    listing = phone.shell(script, "hash the files")
    return {name: digest for digest, name in re.findall(r"^([0-9a-f]{64})  \./(.+)$", listing, re.MULTILINE)}


def sync(phone: Phone, folder: str, files: Mapping[str, Upload], say: Callable[[str], None]) -> list[str]:
    """Push what differs, delete what is not listed, and verify on the phone. Returns the names pushed."""
    enter = f"mkdir -p {shlex.quote(folder)} && cd {shlex.quote(folder)}"
    present = _hashes(phone, f"{enter} && find . -type f -exec sha256sum {{}} +")
    # A library or a config left by an earlier run would be loaded without a word.
    if stale := [f"./{name}" for name in present if name not in files]:
        phone.shell(f"{enter} && {shlex.join(['rm', '-f', *stale])}", "delete old files")
    changed = [name for name, file in files.items() if present.get(name) != file.sha256]
    if not changed:
        return []
    for name in changed:
        say(f"Pushing {name} ({format_size(files[name].local.stat().st_size)})")
        phone.push(files[name].local, f"{folder}/{name}")
    arrived = _hashes(phone, f"{enter} && {shlex.join(['sha256sum', *(f'./{name}' for name in changed)])}")
    if damaged := [name for name in changed if arrived.get(name) != files[name].sha256]:
        raise CouldNotFinish(
            f"The sha256 of {', '.join(damaged)} in {folder} is wrong after the push. "
            "Check the cable and the phone's free space, then run again."
        )
    return changed
