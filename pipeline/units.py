"""Sizes as people read them."""


def format_size(size: float) -> str:
    """A byte count in decimal units, such as "1.75 GB"."""
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 1)):
        if size >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size:.0f} B"
