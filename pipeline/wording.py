"""Values as people read them: sizes, and text that came from outside."""

import re
import sys


def format_size(size: float) -> str:
    """A byte count in decimal units, such as "1.75 GB"."""
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 1)):
        if size >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size:.0f} B"


def printable(text: str) -> str:
    """Text with its control characters spelled out, since file names and manifests are untrusted."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def one_line(text: str) -> str:
    """Text for a document: on one line, with no control character and none that reorders its neighbours."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]", " ", text).split())


def say_on_stderr(message: str) -> None:
    """One line for the user, beside a command's report."""
    print(printable(message), file=sys.stderr)
