"""The three ways a command fails. A message names the file, the cause and the way out."""

import difflib
from collections.abc import Iterable


class NpupackError(Exception):
    """A failure that is shown to the user without a traceback."""

    exit_status: int


class CheckFailed(NpupackError):
    """A check ran and found a fault."""

    exit_status = 1


class BadInput(NpupackError):
    """The input or the usage is wrong, and trying again will not help."""

    exit_status = 2


class CouldNotFinish(NpupackError):
    """The network, the disk or the compiler failed; nothing is known about the input."""

    exit_status = 3


def suggest(typed: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them when none is near."""
    names = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(typed.lower(), names, n=1)
    if nearest:
        return f"Did you mean {names[nearest[0]]}?"
    return f"Choose from: {', '.join(names.values())}."
