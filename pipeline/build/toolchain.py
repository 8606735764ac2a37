"""All that decides a pack's bytes besides its source and its settings."""

import hashlib
from functools import cache
from importlib.metadata import version

from pipeline import __version__
from pipeline.files.paths import PACKAGE, PASSAGE

TOOLS = ("llmexport", "mnn", "torch", "transformers", "tokenizers", "numpy", "onnx", "gguf", "flatbuffers")
# These have no say in what a job produces.
BYSTANDERS = ("cli", "device", "examine", "hub", "data")


@cache
def tool_versions() -> dict[str, str]:
    """Without local suffixes, since a CPU and a CUDA build of torch quantize alike."""
    return {"npupack": __version__, **{tool: version(tool).partition("+")[0] for tool in TOOLS}}


@cache
def fingerprint() -> str:
    """The tools' versions and npupack's own code, so that an edit never meets a stale cache entry."""
    digest = hashlib.sha256(repr(tool_versions()).encode())
    for path in sorted([*PACKAGE.rglob("*.py"), PASSAGE]):
        if path.relative_to(PACKAGE).parts[0] not in BYSTANDERS:
            digest.update(path.read_bytes())
    return digest.hexdigest()
