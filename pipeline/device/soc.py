"""Which of a pack's chip folders a phone can load."""

import re

from pipeline.chips import CHIPS, UNSUPPORTED_SOCS, find_chip
from pipeline.errors import BadInput
from pipeline.pack.manifest import Manifest


def choose_folder(manifest: Manifest, reported: str, forced: str | None = None) -> str:
    """The folder for the SoC that the phone reports, or for the chip that the user names."""
    # Variants of one SoC add a suffix, as in SM8650-AC or SM8750P.
    number = re.match(r"SM\d{4}", reported.upper())
    soc = find_chip(forced).soc if forced else number[0] if number else reported
    for folder, entry in manifest["chips"].items():
        if entry["soc"] == soc:
            return folder
    offered = ", ".join(f"{folder} ({entry['soc']})" for folder, entry in manifest["chips"].items())
    buildable = {chip.soc: chip.name for chip in CHIPS.values()}
    if soc in buildable:
        reason = f"Add the folder for {soc} with `npupack build --chip {buildable[soc]}`."
    elif soc in UNSUPPORTED_SOCS:
        reason = f"{soc} is not supported: {UNSUPPORTED_SOCS[soc]}. Use another phone."
    elif soc:
        reason = f"npupack knows no SoC named {soc!r}. Use another phone, or try a folder with --chip."
    else:
        reason = "The phone does not report its SoC in ro.soc.model. Name its chip with --chip."
    raise BadInput(f"No folder of {manifest['pack']} fits: it has {offered}. {reason}")
