"""The two JSON files of an MNN download: which files they name, and what they rule out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.architecture import FAMILIES
from pipeline.errors import BadInput
from pipeline.files.documents import read_json
from pipeline.files.hashing import is_lfs_pointer
from pipeline.files.paths import is_safe_path
from pipeline.settings import DROPIN

CONFIG = "config.json"
DEFAULT_NAMES = {
    "llm_config": "llm_config.json",
    "llm_model": "llm.mnn",
    "llm_weight": "llm.mnn.weight",
    "tokenizer_file": "tokenizer.txt",
    "embedding_file": "embeddings_bf16.bin",
    "context_file": "context.json",
}
# Each file of a further half, by the key that says that the model has one: its own key, and its usual name.
HALVES = {
    "is_visual": ("visual_model", "visual.mnn"),
    "is_audio": ("audio_model", "audio.mnn"),
    "ple_embed_file": ("ple_embed_file", ""),
}
RULED_OUT = {
    "has_talker": "it is a speech model",
    "speculative_type": "it comes with a draft model for speculative decoding",
}
NOT_PLAIN = {
    "is_visual": "it is a vision model",
    "is_mrope": "it uses multimodal rotary positions",
    "is_audio": "it is an audio model",
    "ple_embed_file": "it has per-layer embeddings",
}


class NeedsDropin(BadInput):
    """The model is not a plain decoder, which all layouts but one need."""


def unsupported(place: object, reason: str) -> BadInput:
    """The error for a model that no layout builds."""
    return BadInput(
        f"{place} is not supported: {reason}. npupack builds dense language models that MNN runs; "
        "choose another model."
    )


def needs_dropin(place: object, reason: str) -> NeedsDropin:
    return NeedsDropin(
        f"{place} is not supported by this layout: {reason}. The standalone and handoff layouts build "
        f"{', '.join(FAMILIES)} text models with full attention. The {DROPIN} layout builds other dense "
        f"models: add --set layout={DROPIN} to `npupack build`, --layout {DROPIN} to `npupack export`, "
        f"or LAYOUT={DROPIN} to `make pack`."
    )


def degenerate(place: object, *finding: str) -> BadInput:
    """The error for weights that no training gives. The finding names the tensor."""
    return BadInput(f"{place} is damaged: {' '.join(finding)}. Download the model again.")


def require_file(path: Path) -> Path:
    """The path of a file that is really there."""
    if not path.is_file():
        raise BadInput(f"{path} is missing. Download the whole model again.")
    if is_lfs_pointer(path):
        raise BadInput(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    if not path.stat().st_size:
        raise BadInput(f"{path} is empty. Download it again.")
    return path


@dataclass(frozen=True)
class Configs:
    """config.json and llm_config.json. As in MNN, the second wins where both have a key."""

    folder: Path
    config: dict[str, Any]
    llm_config: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Configs":
        first = cls(folder, read_json(require_file(folder / CONFIG)), {})
        return cls(folder, first.config, read_json(require_file(first.path("llm_config"))))

    def get(self, key: str, default: Any = None) -> Any:
        return self.llm_config.get(key, self.config.get(key, default))

    def name(self, key: str) -> str:
        """The name of one of the download's files."""
        name = self.get(key, (DEFAULT_NAMES | dict(HALVES.values()))[key])
        if not isinstance(name, str) or not is_safe_path(name):
            raise BadInput(f"{self.folder / CONFIG}: {key} must name a file inside the folder, not {name!r}.")
        return name

    def path(self, key: str) -> Path:
        return self.folder / self.name(key)

    @property
    def tie(self) -> dict[str, Any]:
        """`tie_embeddings` in its newer form; empty when the embeddings are a bf16 file."""
        tie = self.get("tie_embeddings") or {}
        if isinstance(tie, list):
            keys = ("weight_offset", "alpha_offset", "alpha_size", "quant_bit", "quant_block")
            tie = {**dict(zip(keys, tie, strict=False)), "alpha_dtype": "fp16" if any(tie[5:]) else "fp32"}
        numbers = ("weight_offset", "alpha_offset", "alpha_size", "quant_bit", "quant_block")
        if tie and not (
            isinstance(tie, dict) and all(type(tie.get(n)) is int and tie[n] >= 0 for n in numbers)
        ):
            raise BadInput(
                f"{self.path('llm_config')}: tie_embeddings is malformed. Download the file again."
            )
        return tie

    def file_names(self) -> list[str]:
        """The files that a build or MNN's runtime needs."""
        keys = ["llm_config", "llm_model", "llm_weight", "tokenizer_file"]
        keys += [] if self.tie.get("weight_offset") else ["embedding_file"]
        keys += [key for flag, (key, _) in HALVES.items() if self.get(flag)]
        return sorted({CONFIG, *map(self.name, keys)})

    def optional_names(self) -> list[str]:
        """The files that MNN's runtime reads if they are there."""
        graphs = [self.name(key) for flag, (key, usual) in HALVES.items() if usual and self.get(flag)]
        return [self.name("context_file"), *(f"{graph}.weight" for graph in graphs)]

    def require_dense(self, place: object) -> None:
        """Refuses what no layout builds, as far as these two files tell."""
        reasons = [reason for key, reason in RULED_OUT.items() if self.get(key)]
        if "moe" in (family := str(self.get("model_type"))) or family == "gpt_oss":
            reasons.append(f"it is a mixture of experts ({family})")
        if reasons:
            raise unsupported(place, "; ".join(reasons))

    def require_plain(self, place: object) -> None:
        """Refuses what only the dropin layout builds, as far as these two files tell."""
        family, window = self.get("model_type"), self.get("sliding_window")
        reasons = [reason for key, reason in NOT_PLAIN.items() if self.get(key)]
        if self.get("attention_type", "full") != "full" or window:
            reasons.append("it uses sliding-window or linear attention")
        if family is not None and family not in FAMILIES:
            reasons.append(f"its model type is {family}")
        if reasons:
            raise needs_dropin(place, "; ".join(reasons))
