"""A chip folder's two config files, made from the download's own, and the MNN release that they need."""

from typing import Any

from pipeline.files.documents import dump_json

CONFIG_QNN, LLM_CONFIG, DRIVER = "config_qnn.json", "qnn/llm_config.json", "qnn/llm.mnn"
# The ranges of an int16 pack. The check reads them, and the phone does not.
CALIBRATION = "qnn/calibration.json"
# These would send the runtime to other folders than the pack's.
DROPPED = ("base_dir", "npu_model_dir")


def binary_path(index: int) -> str:
    """The place of a context binary in a chip's folder."""
    return f"qnn/graph{index}.bin"


def runtime_configs(
    config: dict[str, Any], llm_config: dict[str, Any], of_layout: dict[str, Any]
) -> dict[str, bytes]:
    """MNN opens neither of the download's files for a pack, so their keys carry over unless a layout gives
    None.
    """
    own = {"llm_model": DRIVER, "llm_config": LLM_CONFIG, "backend_type": "cpu", **of_layout}
    outer = {key: value for key, value in config.items() if key not in DROPPED}
    # The inner file wins over the outer one.
    inner = {key: value for key, value in llm_config.items() if key not in (*own, *DROPPED)}
    unset = [key for key, value in of_layout.items() if value is None]
    outer = {key: value for key, value in (outer | own).items() if key not in unset}
    return {CONFIG_QNN: dump_json(outer), LLM_CONFIG: dump_json(inner | {"attention_mask": "float"})}
