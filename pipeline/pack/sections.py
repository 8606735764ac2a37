"""A generated section inside a file that people also edit."""

import re
from dataclasses import dataclass

WARNING = "generated from the manifests; edits before npupack:end are overwritten"


@dataclass(frozen=True)
class Marks:
    """The lines around a section: `opening`, a warning and `closing` make the first, `end` the last."""

    opening: str
    closing: str
    end: str

    def wrap(self, body: str) -> str:
        """The section, with its marks."""
        return f"{self.opening} {WARNING}{self.closing}\n{body.rstrip()}\n{self.end}\n"

    def found_in(self, text: str) -> re.Match[str] | None:
        """The first whole section. An opening mark that lost its end takes no text with it."""
        opening, end = re.escape(self.opening), re.escape(self.end)
        inner = rf"(?:(?!{opening})[^\n]*\n)*?"
        return re.search(
            rf"(?:^|(?<=\ufeff)){opening}[^\n]*\n{inner}{end}[ \t\r]*(?:\n|\Z)", text, re.MULTILINE
        )

    def replace(self, text: str, body: str) -> str | None:
        """`text` with a new body in its section, or None if it has no section."""
        found = self.found_in(text)
        return text[: found.start()] + self.wrap(body) + text[found.end() :] if found else None

    def append(self, text: str, body: str) -> str:
        """`text`, then an empty line, then a section."""
        return text + ("\n" if text.endswith("\n") else "\n\n") + self.wrap(body)
