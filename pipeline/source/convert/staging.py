"""Lay out a checkpoint for llmexport, which would run any code that a checkpoint names."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from pipeline.errors import BadInput
from pipeline.files.documents import dump_json, read_json
from pipeline.source.locate import Source

CONFIGS = ("config.json", "tokenizer_config.json", "generation_config.json")


def stage_checkpoint(source: Source, folder: Path) -> None:
    """Links to the files that the manifest will list and to no others, with no pointer to remote code."""
    for name in source.names:
        original, staged = source.folder / name, folder / name
        staged.parent.mkdir(parents=True, exist_ok=True)
        if name in CONFIGS:
            staged.write_bytes(dump_json({k: v for k, v in read_json(original).items() if k != "auto_map"}))
        elif name.endswith((".json", ".txt", ".jinja")) and "/" not in name:
            staged.write_text(_text(original), encoding="utf-8")
        else:
            staged.symlink_to(original)
        if name.endswith(".safetensors"):
            try:
                safe_open(original, "numpy")
            except SafetensorError as error:
                raise BadInput(f"{original} is truncated or damaged ({error}). Download it again.") from None


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Download it again.") from None
