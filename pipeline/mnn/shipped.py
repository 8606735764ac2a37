"""Open a download in MNN's own runtime with the configs that it ships. For a forked worker: MNN may crash."""

import os
import tempfile
from pathlib import Path
from typing import Any

from pipeline.files.documents import dump_json
from pipeline.mnn.configs import CONFIG, Configs

# MNN loads the tokenizer before it looks at the graph, so this will do where only text is wanted.
NO_GRAPH = bytes(64)
EXACT = {"backend_type": "cpu", "precision": "high", "memory": "high", "thread_num": 1}


def open_shipped(configs: Configs, work: Path, graph: bytes | bytearray, changes: dict[str, Any]) -> Any:
    """MNN's `Llm` for text alone, on this graph, in float32 on one thread. It changes the working folder."""
    import MNN.llm

    folder = Path(tempfile.mkdtemp(dir=work))
    (folder / "download").symlink_to(configs.folder.absolute())
    (folder / "llm.mnn").write_bytes(graph)
    files = ["llm_weight", "tokenizer_file", "embedding_file", "context_file"]
    files += ["ple_embed_file"] * bool(configs.get("ple_embed_file"))
    own = {key: f"download/{configs.name(key)}" for key in files} | {
        "llm_model": "llm.mnn",
        "llm_config": CONFIG,
    }
    text_only = {"is_visual": False, "is_audio": False, "has_deepstack": False, "base_dir": "./"}
    (folder / CONFIG).write_bytes(
        dump_json(configs.config | configs.llm_config | own | EXACT | text_only | changes)
    )
    os.chdir(folder)
    llm = MNN.llm.create(f"./{CONFIG}")
    llm.load()
    return llm
