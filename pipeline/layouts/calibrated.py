"""A calibration as a pack ships it, and the spec that it completes.

With it, `npupack check` rebuilds the very graphs that were compiled, on any machine and without the text.
"""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.errors import BadInput
from pipeline.files.documents import parse_json
from pipeline.graph.decoder import Balance
from pipeline.graph.ir import Array
from pipeline.layouts.decoder import DecoderPart
from pipeline.schemes.int16.outliers import projected, slices_of
from pipeline.schemes.int16.ranges import LARGEST_LEVEL, range_at
from pipeline.schemes.int16.scheme import IntegerScheme
from pipeline.spec import PackSpec, Part

# What was measured for one part: the `levels` of its results, its `outliers`, and a layer's balance.
Measured = dict[str, Any]


def write_calibration(tokens: int, text_sha256: str, parts: list[Measured]) -> bytes:
    document = {"tokens": tokens, "text_sha256": text_sha256, "parts": parts}
    return json.dumps(document, separators=(",", ":")).encode() + b"\n"


def calibrated_spec(spec: PackSpec, content: bytes, shown_as: str) -> PackSpec:
    document = parse_json(content, shown_as)
    try:
        parts = [calibrated_part(*pair) for pair in zip(spec.parts, document["parts"], strict=True)]
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise BadInput(
            f"{shown_as} is not a calibration of these graphs ({error!s:.200}). Build the pack again, or "
            "use the npupack that built it."
        ) from None
    return replace(spec, parts=tuple(parts), calibration=content)


def calibrated_part(part: Part, measured: Measured) -> Part:
    """What `measured` lacks stays as it is."""
    assert isinstance(part.scheme, IntegerScheme)
    outliers = tuple((int(place), tuple(map(int, own))) for place, own in measured.get("outliers", ()))
    scheme = replace(part.scheme, levels=tuple(measured.get("levels", ())), outliers=outliers)
    if isinstance(part, DecoderPart) and (old := part.piece.balance) and "keys" in measured:
        keys, values = (range_at(_levels(measured.get(name, 0))) for name in ("keys", "values"))
        given = (
            np.tile(keys, 2),
            values,
            measured["shift"],
            measured["sink"],
            measured.get("sink_output", 0),
        )
        pairs = zip(given, vars(old).values(), strict=True)
        balance = Balance(*(np.broadcast_to(np.array(new, np.float32), like.shape) for new, like in pairs))
        part = replace(part, piece=replace(part.piece, balance=balance))
    if outliers and not all(slices_of(graph := part.describe()[0], projected(graph)[n]) for n, _ in outliers):
        raise ValueError(f"{part.label} has no such outliers")
    _levels([level or 0 for level in scheme.levels] or 0)
    return replace(part, scheme=scheme)


def _levels(given: Any) -> Array:
    levels = np.array(given)
    if levels.dtype != int or np.abs(levels).max() > LARGEST_LEVEL:
        raise ValueError(f"a level is not a whole number from -{LARGEST_LEVEL} to {LARGEST_LEVEL}")
    return levels
