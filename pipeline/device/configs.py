"""The configs of the two runs: the model's own, changed so that the replies can be compared."""

from collections.abc import Mapping
from typing import Any

from pipeline.device.sync import Upload
from pipeline.errors import BadInput
from pipeline.files.documents import read_json
from pipeline.pack.runtime_config import CONFIG_QNN

CPU_CONFIG = "npupack-cpu.json"
NPU_CONFIG = "npupack-npu.json"

# Greedy continuation of plain text on the CPU backend, which also hosts the QNN plugin, with no disk cache.
SETTINGS = {
    "backend_type": "cpu",
    "sampler_type": "greedy",
    "speculative_type": "",
    "use_template": False,
    "use_mmap": False,
    "kvcache_mmap": False,
}


def trial_configs(model: Mapping[str, Upload]) -> dict[str, dict[str, Any]]:
    """Both configs, by their names in the model's folder."""

    def read(file: object) -> dict[str, Any]:
        if not isinstance(file, str) or file not in model:
            raise BadInput(f"The runner needs {file}, but the manifest lacks it. Build the pack again.")
        return read_json(model[file].local)

    configs = {}
    for name, original in ((CPU_CONFIG, "config.json"), (NPU_CONFIG, CONFIG_QNN)):
        config = read(original)
        # MNN merges the llm_config file over the config. It is merged here, and the result names itself.
        config |= read(config.get("llm_config", "llm_config.json"))
        configs[name] = config | SETTINGS | {"llm_config": name}
    cpu_graph, npu_graph = (config.get("llm_model", "llm.mnn") for config in configs.values())
    if cpu_graph == npu_graph:
        raise BadInput(
            f"{model[CONFIG_QNN].local} leads to the CPU's own {cpu_graph}, so the NPU would not run. "
            "Set llm_model to qnn/llm.mnn, in its llm_config file too if that has the key."
        )
    return configs
