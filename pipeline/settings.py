"""The settings of a pack's graphs, of its check, and of the CPU model that is made from a checkpoint."""

from dataclasses import asdict, dataclass, replace
from typing import Any

STANDALONE, DROPIN, HANDOFF = LAYOUTS = ("standalone", "dropin", "handoff")
FP16, EXACT, INT16 = SCHEMES = ("fp16", "exact", "int16")
# The schemes that need more than any QAIRT release that npupack compiles with.
OLDEST_RUNTIME = {EXACT: "2.47"}


@dataclass(frozen=True)
class Settings:
    """`chunks` runs from the largest size down. Only the standalone layout has the size 1.

    `tiers` are the history lengths that the handoff layout has graphs for, from the shortest up to `history`.
    """

    history: int = 2048
    chunks: tuple[int, ...] = (128, 1)
    share_weights: bool = True
    layout: str = STANDALONE
    scheme: str = FP16
    tiers: tuple[int, ...] = ()
    # Whether `chunks` is a default that a wide model makes smaller.
    may_shrink: bool = False

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Settings":
        """From validated values, any of which may be absent."""
        default = cls()
        history, layout = int(values.get("history", default.history)), values.get("layout", default.layout)
        # Integer arithmetic outruns the reading of the weights, unless each is used for more tokens.
        large = values.get("scheme") == INT16 and layout != STANDALONE and history >= 1024
        sizes = sorted(map(int, values.get("chunks", (256,) if large else default.chunks)), reverse=True)
        chunks = tuple(size for size in sizes if size > 1 or layout == STANDALONE)
        usual = [
            slots for slots in (history // 4, history // 2) if slots >= sum(sizes) - (1 in sizes) + sizes[0]
        ]
        if values.get("scheme") == INT16 and len(chunks) == 1 and history >= 1024:
            # These end with the last chunks of prompts that fill a quarter and five eighths of the history.
            ends = ((end - 1) // chunks[0] * chunks[0] for end in (history // 4, history * 5 // 8))
            usual = [slots for slots in ends if slots > 0]
        tiers = {history, *map(int, values.get("tiers", usual))} if layout == HANDOFF else set()
        share_weights = values.get("share_weights", default.share_weights)
        scheme, may_shrink = values.get("scheme", default.scheme), large and "chunks" not in values
        return cls(history, chunks, share_weights, layout, scheme, tuple(sorted(tiers)), may_shrink)

    def for_width(self, hidden: int) -> "Settings":
        """With attention, a wider residual stream leaves room for fewer tokens in the NPU's fast memory."""
        if not self.may_shrink or hidden <= 1024:
            return self
        kept = {key: value for key, value in self.recorded().items() if key != "tiers"}
        return Settings.of(kept | {"chunks": [192 if hidden <= 2048 else 128]})

    @property
    def variant(self) -> list[str]:
        """The layout and the scheme, where they are not the defaults."""
        return [value for value in (self.layout, self.scheme) if value not in (STANDALONE, FP16)]

    def recorded(self) -> dict[str, Any]:
        """As a manifest has them: a default layout or scheme is left out."""
        values = asdict(self) | {"chunks": list(self.chunks), "tiers": list(self.tiers)}
        del values["may_shrink"]
        return {key: value for key, value in values.items() if value not in (STANDALONE, FP16, [])}


@dataclass(frozen=True)
class Limits:
    """How far a pack may be from its references. Each scheme has its own; docs/check.md has the margins."""

    # The pack against its own weights in float32, in any one layer: on average, and at the worst token.
    mean_graph_error: float
    graph_error: float
    # Compiled code on the emulator against the host's run of the same graph.
    emulator_error: float
    # The pack against the CPU model, which adds the loss from the scheme.
    drift: float
    kl: float
    top1: float
    # The CPU model going on from what the pack read, against the CPU model alone.
    reply_kl: float
    # Other prompts reach higher peaks than the check's passage does.
    headroom: float

    def tightened(self, values: dict[str, float]) -> "Limits":
        """With each of these limits that is the stricter one."""
        own = asdict(self)
        stricter = {name: max if name in ("top1", "headroom") else min for name in own}
        return replace(self, **{name: stricter[name](own[name], values.get(name, own[name])) for name in own})


@dataclass(frozen=True)
class Quantization:
    """llmexport's options. A block of 0 means one scale per row; lm_head has `bits` unless told."""

    bits: int = 8
    block: int = 0
    symmetric: bool = True
    hqq: bool = False
    head_bits: int | None = None

    def as_table(self) -> dict[str, Any]:
        """As a recipe's [cpu] table has it."""
        plain = {"bits": self.bits, "block": self.block, "symmetric": self.symmetric}
        return plain | {key: value for key in ("hqq", "head_bits") if (value := getattr(self, key))}
