"""What an audit found, as a value, as text and as an exit status."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from pipeline.errors import CheckFailed, CouldNotFinish, NpupackError
from pipeline.wording import printable

Level = Literal["fault", "unchecked", "warning"]
HEADINGS: dict[Level, str] = {"fault": "FAULT", "unchecked": "COULD NOT CHECK", "warning": "WARNING"}
WEAKER = "another tool's manifest, so the weaker check: the layout, and each hash is among the manifest's"
MIRROR = (
    "If this is a mirror, it is stale or half-synced: its files are not those of one release. Finish the "
    "sync, clear any cache in front of it, and try again. If it is the original, publish again."
)


@dataclass(frozen=True)
class Finding:
    """One difference. `kind` is a word for scripts to match."""

    level: Level
    kind: str
    path: str
    expected: str
    found: str

    def as_text(self) -> str:
        """The finding for people."""
        heading = f"{HEADINGS[self.level]} {self.path} ({self.kind})"
        return "\n".join(
            map(printable, [heading, f"  expected: {self.expected}", f"  found:    {self.found}"])
        )


@dataclass
class PackSummary:
    """What was audited of one pack. `fits_source` is None unless a source was compared."""

    name: str
    check: Literal["full", "weaker", "hashes", "none"]
    chips: list[str]
    fits_source: bool | None = None


@dataclass
class AuditReport:
    """One audit. `commit` is the one commit that a Hub audit read; with `strict`, warnings fail it.

    `key` is the fingerprint of the key that the signatures were compared with. `notes` never fail an audit.
    """

    target: str
    commit: str | None = None
    strict: bool = False
    packs: list[PackSummary] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    key: str | None = None
    notes: list[str] = field(default_factory=list)

    def count(self, level: Level) -> int:
        """How many findings have this level."""
        return sum(finding.level == level for finding in self.findings)

    @property
    def status(self) -> Literal["passed", "failed", "incomplete"]:
        """A fault outweighs what could not be checked, and that outweighs a pass."""
        if self.count("fault") or (self.strict and self.count("warning")):
            return "failed"
        return "incomplete" if self.count("unchecked") else "passed"

    @property
    def exit_status(self) -> int:
        """The status of a command that ends with this report."""
        return {"passed": 0, "failed": CheckFailed.exit_status, "incomplete": CouldNotFinish.exit_status}[
            self.status
        ]

    def require_pass(self, consequence: str) -> None:
        """Stop a command that must not go on unless the audit passed."""
        if self.status != "passed":
            failure = CheckFailed if self.status == "failed" else CouldNotFinish
            raise failure(f"{consequence}\n{self.as_text()}")

    def as_json(self) -> dict[str, Any]:
        """The report for scripts."""
        return {"status": self.status, **asdict(self, dict_factory=_printable_fields)}

    def as_text(self) -> str:
        """The report for people."""
        lines = []
        for pack in self.packs:
            notes = [", ".join(pack.chips) or "not read"]
            notes += [WEAKER] if pack.check == "weaker" else []
            notes += ["compared with the hashes that were pulled"] if pack.check == "hashes" else []
            if pack.fits_source is not None:
                notes.append("fits the source" if pack.fits_source else "does not fit the source")
            lines.append(f"{pack.name}: {'; '.join(notes)}")
        lines += [line for finding in self.findings for line in finding.as_text().splitlines()]
        lines += self.notes
        target = f"{self.target}@{self.commit}" if self.commit else self.target
        lines.append(
            f"Audit of {target} {self.status}. Packs: {len(self.packs)}, faults: {self.count('fault')}, "
            f"could not check: {self.count('unchecked')}, warnings: {self.count('warning')}."
            + (f" Signed by the key {self.key[:16]}." if self.key and self.status == "passed" else "")
        )
        return "\n".join(map(printable, lines))


def _printable_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: printable(value) if isinstance(value, str) else value for key, value in pairs}


def unreachable(place: str, error: NpupackError) -> AuditReport:
    """The report of an audit that could not begin."""
    return AuditReport(
        place, findings=[Finding("unchecked", "hub", place, "the list of its files", str(error))]
    )
