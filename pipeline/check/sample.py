"""What a build gives the emulator: one layer's inputs from the host's run, a chunk of each size."""

from pathlib import Path
from typing import Any

import numpy as np

from pipeline.architecture import Architecture
from pipeline.check.passage import chosen_rows
from pipeline.graph import interface
from pipeline.graph.ir import Array

Feeds = dict[str, Array]
Sample = dict[int, Feeds]

# On the mask's diagonal, this makes a row attend to itself alone.
SELF_ONLY = 1000.0


def make_sample(arch: Architecture, steps: list[Feeds]) -> Sample:
    """The last step of each size, which has the longest history."""
    last = {len(feeds[interface.HIDDEN_IN]): feeds for feeds in steps}
    sample = {rows: {name: values.copy() for name, values in feeds.items()} for rows, feeds in last.items()}
    for rows, feeds in sample.items():
        if rows > 1:
            _lead_with_first_token(feeds, steps[0])
        _blank(feeds, np.setdiff1d(np.arange(rows), chosen_rows(arch, rows)))
    return sample


def _lead_with_first_token(feeds: Feeds, first: Feeds) -> None:
    """Trained models put their largest values on a text's first token, which sees no history."""
    for name in (interface.HIDDEN_IN, interface.COS, interface.SIN):
        feeds[name][0] = first[name][0]
    feeds[interface.CHUNK_MASK][..., 0, 0] = SELF_ONLY


def _blank(feeds: Feeds, rows: Array) -> None:
    """Zeros that attend to themselves alone stay zeros, which the emulator multiplies in 60% of the time."""
    feeds[interface.HIDDEN_IN][rows] = 0
    feeds[interface.CHUNK_MASK][..., rows, rows] = SELF_ONLY


def save_sample(sample: Sample, path: Path) -> None:
    arrays: dict[str, Any] = {
        f"{rows} {name}": values for rows, feeds in sample.items() for name, values in feeds.items()
    }
    np.savez(path, **arrays)


def load_sample(path: Path) -> Sample:
    sample: Sample = {}
    for key, values in np.load(path).items():
        rows, name = key.split()
        sample.setdefault(int(rows), {})[name] = values
    return sample
