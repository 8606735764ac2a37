import os
import signal

import pytest

from pipeline.jobs import runner

# Each test process keeps one fork server. With these loaded there, a tiny build takes about two seconds.
runner.ALWAYS_PRELOAD += [
    "pipeline.build.run",
    "pipeline.check.conversion",
    "pipeline.check.host",
    "pipeline.check.text",
    *(f"transformers.models.{family}.modeling_{family}" for family in ("qwen3", "qwen2", "llama")),
]

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Read before the fixture below hides it from every other test.
REAL_SDK = os.environ.get("QNN_SDK_ROOT")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """One build cache for the session, and none of the developer's own settings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPUPACK_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in ("QNN_SDK_ROOT", "NPUPACK_TIME_LIMIT", "FORCE_COLOR"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUPACK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
