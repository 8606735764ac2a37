"""Build, check and release NPU packs from Python. docs/api.md is the manual.

The names here are the public interface. The package `pipeline` is the implementation, and may change.
"""

from pipeline import __version__
from pipeline.api import (
    BuiltPack,
    audit,
    build,
    check,
    diff,
    log,
    promote,
    publish,
    pull,
    rollback,
    unpublish,
)
from pipeline.errors import BadInput, CheckFailed, CouldNotFinish, NpupackError
from pipeline.hub.history import Log
from pipeline.hub.pull import Pulled
from pipeline.hub.release import Release
from pipeline.pack.diff import Diff
from pipeline.pack.findings import AuditReport, Finding
from pipeline.pack.manifest import Manifest

__all__ = [
    "AuditReport", "BadInput", "BuiltPack", "CheckFailed", "CouldNotFinish", "Diff", "Finding", "Log",
    "Manifest", "NpupackError", "Pulled", "Release", "__version__", "audit", "build", "check", "diff", "log",
    "promote", "publish", "pull", "rollback", "unpublish",
]  # fmt: skip
