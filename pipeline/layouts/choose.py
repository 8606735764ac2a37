"""From a pack's settings to its layout, its scheme and its spec."""

from typing import Any

from pipeline.layouts.decoder import HANDOFF_LAYOUT, STANDALONE_LAYOUT
from pipeline.layouts.dropin.layout import DROPIN_LAYOUT
from pipeline.mnn.driver import Driver
from pipeline.schemes.exact import EXACT_SCHEME
from pipeline.schemes.fp16 import FP16_SCHEME
from pipeline.schemes.int16.scheme import INT16_SCHEME
from pipeline.schemes.scheme import Scheme
from pipeline.settings import DROPIN, EXACT, FP16, HANDOFF, INT16, STANDALONE, Settings
from pipeline.spec import CpuModel, Layout, PackSpec

LAYOUTS: dict[str, Layout] = {STANDALONE: STANDALONE_LAYOUT, DROPIN: DROPIN_LAYOUT, HANDOFF: HANDOFF_LAYOUT}
SCHEMES: dict[str, Scheme] = {FP16: FP16_SCHEME, EXACT: EXACT_SCHEME, INT16: INT16_SCHEME}


def plan_spec(cpu: CpuModel, settings: Settings, shipped: Driver | None = None) -> PackSpec:
    """For a finished pack, `shipped` is its driver."""
    return LAYOUTS[settings.layout].plan(cpu, settings, SCHEMES[settings.scheme], shipped)


def settings_of(driver: Driver) -> dict[str, Any] | None:
    """What a driver shows of its pack's settings. None if npupack does not lay out a pack that way."""
    for name, layout in LAYOUTS.items():
        if (shown := layout.settings_of(driver)) is not None:
            return {"layout": name, **shown}
    return None
