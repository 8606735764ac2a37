"""Paths: where npupack's own data lies, and what a path from a user or a document may be."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parent.parent

# A wheel carries them inside the package; a checkout keeps them at its top.
DATA = PACKAGE / "data" if (PACKAGE / "data").is_dir() else PACKAGE.parent

# The text that the numerical check and the run on a phone use.
PASSAGE = PACKAGE / "passage.txt"
# The text on which the int16 scheme measures its ranges, unless a recipe names another.
CALIBRATION_TEXT = PACKAGE / "calibration.txt"

CLUTTER = {".ds_store", "thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", ".directory"}


def is_safe_path(path: str) -> bool:
    """Whether `path` stays inside the folder it is relative to, on every system."""
    plain = path.isprintable() and "\\" not in path and ":" not in path
    return plain and all(step not in ("", ".", "..") for step in path.split("/"))


def user_path(text: str | os.PathLike[str]) -> Path:
    """With a leading ~ expanded. Path.expanduser raises for a name such as ~draft."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def is_clutter(name: str) -> bool:
    """Whether a file manager, and no person or program of ours, leaves files or folders of this name."""
    return name.startswith("._") or name.lower() in CLUTTER


def names_a_repository(text: str) -> bool:
    """Whether an argument means owner/repo[@revision] on the Hub. Whatever exists on disk is a path."""
    path, (name, at, _) = user_path(text), text.partition("@")
    looks_local = name.count("/") != 1 or name.startswith((".", "/", "~")) or name.lower().endswith(".gguf")
    # A mistyped path is not sent to the Hub as a repository's name.
    return not (looks_local or path.exists() or (not at and path.parent.is_dir()))
