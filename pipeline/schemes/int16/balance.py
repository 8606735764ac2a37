"""From the K and V that a layer computed on some text to the balance that fits them into 8 bits."""

import math
from typing import Any

import numpy as np

from pipeline.graph.ir import Array
from pipeline.schemes.int16.ranges import level_of, range_at

# V's channels are balanced if the largest is this many times the median one.
UNEVEN_VALUES = 2.5
# A sink is sought among this many first tokens, which a chat template makes the same in every prompt.
OPENING = 8


def find_sinks(queries: Array, keys: Array) -> Array:
    """For each KV head, the opening token that draws the most attention. Both are [heads, tokens, size]."""
    later = queries[:, queries.shape[1] // 2 :].astype(np.float32).reshape(len(keys), -1, keys.shape[2])
    scores = later @ keys[:, :OPENING].transpose(0, 2, 1)
    shares = np.exp(scores - scores.max(2, keepdims=True))
    return (shares / shares.sum(2, keepdims=True)).sum(1).argmax(1)


def short(values: Array) -> Any:
    """As lists of numbers with four digits, which is more than float16 keeps."""
    return np.char.mod("%.4g", values).astype(float).tolist()


def measure_balance(keys: Array, values: Array, slow: Array, sinks: Array | int) -> dict[str, Any]:
    """The balance under which all channels of K and V fill one range. Both are [heads, tokens, size].

    K's factors cost nothing, since Q takes them over. Rotary mixes the two channels of a pair, so they share
    a factor, and only a `slow` pair keeps a middle that can be taken out. V's factors must be multiplied
    back, so it gets them only if its channels differ widely.

    Trained heads rest most of their attention on one token, their sink, whose V is small. Its rounding error
    would reach every later token, so it is taken out of every V, which leaves that token an exact zero.
    """
    rested_on = values[np.arange(len(values)), sinks]
    sink = short(np.where(np.abs(rested_on) < np.abs(values).max() / 4, rested_on, 0))
    values = values - np.array(sink)[:, None]
    middle = (keys.max(1) + keys.min(1)) / 2 * np.tile(slow, 2)
    pairs = np.split(np.abs(keys - middle[:, None]), 2, 2)
    key_peaks, value_peaks = (
        np.where(slow, np.maximum(*pairs), np.hypot(*pairs)).max(1),
        np.abs(values).max(1),
    )
    # A quiet channel may speak up in another text, and rounding it finely gains little.
    key_peaks, value_peaks = (np.maximum(x, np.median(x, 1, keepdims=True)) for x in (key_peaks, value_peaks))
    top = float(np.clip(value_peaks.max(), 1 / 4, 64))
    levels, step = level_of(key_peaks / top), 2.0 ** math.floor(math.log2(top) - 4)
    shift = np.round(middle / np.tile(range_at(levels), 2) / step) * step + 0
    balance = {"keys": levels.tolist(), "shift": shift.tolist(), "sink": sink}
    if value_peaks.max() > UNEVEN_VALUES * np.median(value_peaks):
        balance["values"] = level_of(np.minimum(value_peaks * 1.25, value_peaks.max()) / top).tolist()
    return balance
