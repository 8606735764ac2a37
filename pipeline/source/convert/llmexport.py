"""Import llmexport so that it installs nothing, calls nobody and stays on the CPU."""

import importlib
import os
import sys
from importlib.metadata import distribution
from typing import Any


def load(name: str) -> Any:
    """One of llmexport's modules, such as `utils.torch_utils`. Meant for worker processes only.

    Its modules import each other as top-level ones, so its folder has to lead the search path.
    """
    # On import, this module of MNN's runs `pip install` and sets up telemetry.
    sys.modules["MNN.tools.utils.log"] = None  # type: ignore[assignment]
    # The quantizer moves to a GPU when it sees one, which could change a pack's bytes.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    folder = str(distribution("llmexport").locate_file("llmexport"))
    if folder not in sys.path:
        sys.path.insert(0, folder)
    return importlib.import_module(name)


def load_exporter() -> Any:
    """Its main module, which its own folder on the search path makes the top-level `llmexport`."""
    # It reads local folders only; this keeps Transformers from asking the Hub about them.
    importlib.import_module("huggingface_hub.constants").HF_HUB_OFFLINE = True  # type: ignore[attr-defined]
    return load("llmexport")
