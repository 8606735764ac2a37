"""Does a chip have every file that MNN will ask for? Its manifest may leave one out too."""

import mmap
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from pipeline.pack.discover import Pack
from pipeline.pack.findings import Finding
from pipeline.pack.runtime_config import CONFIG_QNN, DRIVER, LLM_CONFIG
from pipeline.pack.selftest import SELF_TEST

CHIP_FILES = (CONFIG_QNN, DRIVER, LLM_CONFIG, "qnn/graph0.bin")
BINARY = r"qnn/graph([0-9]{1,3})\.bin"


def needed_files(names: Collection[str]) -> set[str]:
    """The files of a chip that has or names these, given that its binaries are numbered without a gap."""
    last = max((int(found[1]) for name in names if (found := re.fullmatch(BINARY, name))), default=0)
    return {*CHIP_FILES, *(f"qnn/graph{number}.bin" for number in range(last + 1))}


def binaries_of_driver(driver: Path) -> set[str]:
    """The context binaries that a driver loads. It holds their paths as plain text."""
    if not driver.is_file() or not driver.stat().st_size:
        return set()
    with driver.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return {f"qnn/graph{int(number)}.bin" for number in re.findall(BINARY.encode(), content)}


def omissions(pack: Pack, chip: str, driver: Path | None) -> Iterator[Finding]:
    """What the chip's entry leaves out. Only the driver, where it is on disk, can tell the last binary."""
    assert pack.manifest is not None
    entry = pack.manifest["chips"][chip]
    listed = {file["path"].removeprefix(f"{chip}/") for file in entry["files"]}
    recorded = entry["build"].get("layer_files")
    named = set(map(str, recorded if isinstance(recorded, list) else []))
    named |= binaries_of_driver(driver) if driver else set()
    self_test = {SELF_TEST} if (entry["check"] or {}).get("self_test") else set()
    for name in sorted((needed_files(listed | named) | self_test) - listed):
        # An app can bring configs of its own, but no binary and no driver.
        path, wanted = f"{pack.folder}{chip}/{name}", "a file that the chip needs"
        yield Finding(
            "warning" if name.endswith(".json") else "fault", "layout", path, wanted, "not in the manifest"
        )
