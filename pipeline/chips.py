"""The chips that packs are compiled for."""

from dataclasses import dataclass

from pipeline.errors import BadInput, suggest


@dataclass(frozen=True)
class Chip:
    """One target. `name` is its folder in a pack; `soc_model` is Qualcomm's number for the SoC."""

    name: str
    soc: str
    soc_model: int
    product: str
    vtcm_mb: int = 8

    @property
    def arch(self) -> int:
        """The Hexagon architecture, as a context binary records it."""
        return int(self.name.removeprefix("v"))


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("v73", "SM8550", 43, "Snapdragon 8 Gen 2"),
        Chip("v75", "SM8650", 57, "Snapdragon 8 Gen 3"),
        Chip("v79", "SM8750", 69, "Snapdragon 8 Elite"),
        Chip("v81", "SM8850", 87, "Snapdragon 8 Elite Gen 5"),
    )
}

# SoCs that look like a target and are not one.
UNSUPPORTED_SOCS = {
    "SM8450": "its NPU (v69) cannot share weights between graphs",
    "SM8475": "its NPU (v69) cannot share weights between graphs",
    "SM8635": "its NPU has no 16-bit floating point",
    "SM8845": "its NPU is a v81, but it rejects binaries compiled for SM8850",
}


def find_chip(name: str) -> Chip:
    """The chip with this folder name or SoC name, in any letter case."""
    known = {alias: chip for chip in CHIPS.values() for alias in (chip.name, chip.soc)}
    wanted = name.strip().upper()
    for alias, chip in known.items():
        if alias.upper() == wanted:
            return chip
    if wanted in UNSUPPORTED_SOCS:
        raise BadInput(f"{wanted} is not supported: {UNSUPPORTED_SOCS[wanted]}. See `npupack list`.")
    # Names such as v75 and v79 are too much alike for a guess, so only a SoC's name or a missing v gets one.
    guess = suggest(name, [f"v{name}"] if f"v{name}" in CHIPS else [chip.soc for chip in CHIPS.values()])
    choices = ", ".join(f"{chip.name} ({chip.soc})" for chip in CHIPS.values())
    raise BadInput(
        f"Unknown chip {name!r}. {guess + ' ' if guess.endswith('?') else ''}Choose from: {choices}."
    )


def parse_chips(text: str) -> list[Chip]:
    """The chips of a comma list, or of `all`, once each and in the table's order."""
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise BadInput(f"No chip was named. Choose from: {', '.join(CHIPS)}, all.")
    chosen = {find_chip(name) for name in names if name.lower() != "all"}
    everything = any(name.lower() == "all" for name in names)
    return [chip for chip in CHIPS.values() if everything or chip in chosen]
