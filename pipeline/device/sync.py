"""Make a folder on the phone hold exactly the given files."""

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pipeline.device.adb import Phone
from pipeline.errors import CouldNotFinish
from pipeline.wording import format_size

HOME = "/data/local/tmp/npupack"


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
