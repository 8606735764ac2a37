"""Which packs fit a source on disk, and how the others differ from it.

A pack is bound to the hashes of its source's files. The exception is an MNN download's config.json, which
apps edit: there only the keys count that say what the model is.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.errors import BadInput
from pipeline.files.documents import parse_json
from pipeline.files.hashing import FileEntry, describe_bytes
from pipeline.mnn.configs import CONFIG, DEFAULT_NAMES
from pipeline.pack.discover import Pack
from pipeline.pack.findings import Finding
from pipeline.pack.manifest import Manifest, Pairing, binding_files
from pipeline.pack.runtime_config import CONFIG_QNN
from pipeline.pack.tree import LocalTree, Tree, compare

WEIGHTS = "llm.mnn.weight"
# The keys by which MNN finds a model's files, computes it and turns a chat into tokens. The others choose
# threads, memory, sampling and the like, or are unknown to MNN.
MODEL_KEYS = frozenset({
    *DEFAULT_NAMES, "block_model", "lm_model", "embedding_model", "visual_model", "audio_model", "is_single",
    "model_type", "hidden_size", "layer_nums", "key_value_shape", "tie_embeddings", "attn_scale",
    "attention_mask", "attention_type", "attention_fused", "sliding_window", "is_mrope", "mrope_axes",
    "max_position_embeddings", "is_visual", "is_audio", "has_talker", "has_deepstack", "ple_embed_file",
    "ple_embed_scale", "ple_embed_dim", "ple_quant", "speculative_type", "jinja", "bos", "chat_template",
    "prompt_template", "system_prompt_template", "user_prompt_template", "assistant_prompt_template",
})  # fmt: skip
# A chip's config has values of its own for these, whatever the download's are.
PACKS_OWN = ("llm_model", "llm_config", "backend_type", "chunk_limits", "base_dir", "npu_model_dir")


def binding_config(config: dict[str, Any]) -> dict[str, Any]:
    """The part of an MNN download's config.json that a pack is bound to."""
    bound = {
        key: config[key]
        for key in sorted(MODEL_KEYS & config.keys())
        if config[key] != DEFAULT_NAMES.get(key)
    }
    # A template's context holds an app's switches, such as enable_thinking.
    if isinstance(jinja := bound.pop("jinja", {}), dict):
        jinja = {key: value for key, value in jinja.items() if key != "context"}
    return bound | ({"jinja": jinja} if jinja else {})


def with_config(tree: Tree, pack: Pack) -> Manifest:
    """The pack's manifest, with `pairs_with.config` from a chip's config if that can be had."""
    manifest = pack.manifest
    assert manifest is not None
    pairing = manifest["pairs_with"]
    names = {entry["path"] for entry in pairing["files"]}
    if "cpu" in manifest or not {CONFIG, DEFAULT_NAMES["llm_model"]} <= names:
        return manifest
    if (copied := _copied_config(tree, pack)) is None:
        return manifest
    return {**manifest, "pairs_with": {**pairing, "config": binding_config(copied)}}


def _copied_config(tree: Tree, pack: Pack) -> dict[str, Any] | None:
    """The download's config.json, as far as a chip's own config repeats it."""
    for entry in pack.entries():
        if entry["path"].removeprefix(pack.folder).partition("/")[2] == CONFIG_QNN:
            with suppress(BadInput):
                data = tree.read(entry["path"]) if tree.size(entry["path"]) == entry["size"] else b""
                if describe_bytes(entry["path"], data) == entry:
                    return {k: v for k, v in parse_json(data, CONFIG_QNN).items() if k not in PACKS_OWN}
    return None


def config_fits(pairing: Pairing, content: bytes) -> bool:
    """Whether a config.json with another hash than the paired one still describes the same model."""
    with suppress(BadInput):
        return "config" in pairing and binding_config(parse_json(content, CONFIG)) == pairing["config"]
    return False


class SourceOnDisk:
    """A model's folder, or a single GGUF file. `notes` has, by pack, what differs without mattering."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise BadInput(f"{path} does not exist. Give --source the download's folder or its .gguf file.")
        self.file = None if path.is_dir() else path.name
        self.tree = LocalTree(path.parent if self.file else path)
        self.notes: dict[str, str] = {}

    def has(self, files: list[FileEntry]) -> bool:
        return not compare(self.tree, self._entries(files))

    def differences(self, tree: Tree, packs: Iterable[Pack]) -> dict[str, list[Finding]]:
        """How the source differs from that of each readable pack of `tree`, the nearest pack first."""
        ranked = []
        for pack in packs:
            if pack.manifest:
                entries = self._entries(pack.manifest["pairs_with"]["files"])
                findings = self._against_manifest(tree, pack, entries)
                wrong = {finding.path.removeprefix(f"{self.tree.root}/") for finding in findings}
                shared = sum(entry["size"] for entry in entries if entry["path"] not in wrong)
                ranked.append(((bool(findings), 0, -shared, len(findings)), pack.name, findings))
            elif pack.foreign:
                findings = self._against_foreign(pack)
                ranked.append(((bool(findings), 1, 0, 0), pack.name, findings))
        return {name: findings for _, name, findings in sorted(ranked, key=lambda item: item[:2])}

    def _entries(self, files: list[FileEntry]) -> list[FileEntry]:
        """A single file is known by its hash, under any name."""
        return [{**files[0], "path": self.file}] if self.file and len(files) == 1 else files

    def _against_manifest(self, tree: Tree, pack: Pack, entries: list[FileEntry]) -> list[Finding]:
        assert pack.manifest is not None
        findings, shown = compare(self.tree, entries, f"{self.tree.root}/"), f"{self.tree.root}/{CONFIG}"
        edited = [each for each in findings if each.path == shown and each.kind in ("size", "sha256")]
        if not edited or edited[0].level != "fault" or binding_files(pack.manifest) == entries:
            return findings
        others = [finding for finding in findings if finding not in edited]
        # Where other files differ too, the pack is not worth a request for its chip's config.
        pairing = (pack.manifest if others else with_config(tree, pack))["pairs_with"]
        if not config_fits(pairing, content := self.tree.read(CONFIG)):
            return findings
        if not others:
            copied, config = _copied_config(tree, pack) or {}, parse_json(content, CONFIG)
            keys = [
                key
                for key in config
                if key not in (*PACKS_OWN, *DEFAULT_NAMES) and config[key] != copied.get(key)
            ]
            self.notes[pack.name] = (
                f"{shown} is not the one that {pack.name} was built from, but it describes the same model."
            ) + (
                f" The pack's {CONFIG_QNN} has other values for {', '.join(keys)}: to keep yours, set them "
                "in the app."
                if keys
                else ""
            )
        return others

    def _against_foreign(self, pack: Pack) -> list[Finding]:
        """Such a manifest may not record its download at all, so a miss proves nothing."""
        shown, wanted = str(self.tree.root / WEIGHTS), f"a sha256 that the manifest of {pack.name} holds"
        if self.tree.size(WEIGHTS) is None:
            return [Finding("fault", "missing", shown, wanted, "no such file")]
        found = self.tree.hashes([WEIGHTS])[WEIGHTS]
        if found in pack.foreign_hashes():
            return []
        reason = (
            f"{found}: another download, or that manifest records none"
            if isinstance(found, str)
            else found.reason
        )
        return [Finding("unchecked", "sha256", shown, wanted, reason)]
