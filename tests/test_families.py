"""Converting checkpoints of other families, and sources that are not the model that they seem to be."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pipeline.build.conversion import convert_source
from pipeline.errors import BadInput
from pipeline.jobs.workers import Workers
from pipeline.mnn.configs import Configs
from pipeline.mnn.download import minimum_mnn
from pipeline.settings import Quantization
from pipeline.source.convert import exporter
from pipeline.source.convert.staging import stage_checkpoint
from pipeline.source.locate import read_local
from tests.cli import npupack
from tests.families import FAMILIES, family_checkpoint
from tests.models import CHECKPOINT, QWEN3, copy_of, edit_json, random_checkpoint, transformers_logits

TOKENS = range(3, 500, 11)


def convert(source):
    out, work = source.with_name("out"), source.with_name("work")
    out.mkdir()
    work.mkdir()
    return out, Workers("fork").run(
        "Converting", convert_source, read_local(source), Quantization(), out, work
    )


def staged(source):
    folder = source.with_name("staged")
    folder.mkdir()
    stage_checkpoint(read_local(source), folder)
    return folder


@pytest.mark.parametrize("name", FAMILIES)
def test_mnn_computes_what_transformers_does_and_needs_no_newer_release(name, tmp_path):
    source = family_checkpoint(tmp_path / name, name)
    assert "layout=dropin" in npupack("export", source, "--out", tmp_path / "no", status=2).stderr
    out, check = convert(source)
    assert check["arithmetic_error"] < 1e-4
    assert minimum_mnn(Configs.read(out), out, "dropin") == "3.5.0"
    assert ("Past 4096 tokens" in str(check)) == (name == "phi3")


@pytest.mark.parametrize("lost", ["window", "far frequencies"])
def test_what_llmexport_drops_is_found_without_a_reader_of_decoders(lost, tmp_path, monkeypatch):
    restore = exporter.restore_arithmetic

    def incompletely(export, model):
        restore(export, model)
        if lost == "window":
            export.model.config.sliding_attn_layers = [0]
        else:
            export.model.rotary.theta[-4:] /= 4

    monkeypatch.setattr(exporter, "restore_arithmetic", incompletely)
    with pytest.raises(BadInput, match="computes something else"):
        convert(family_checkpoint(tmp_path / "model", "mistral", sliding_window=4096))


def test_arithmetic_that_mnn_lacks_is_refused_even_where_it_hardly_shows(tmp_path):
    with pytest.raises(BadInput, match="attn_logit_softcapping"):
        convert(random_checkpoint(tmp_path / "model", "gemma2"))


def adapt(folder, config):
    """Puts a random adapter beside the checkpoint, and returns the adapted model's logits."""
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight.normal_(0, 0.2)
        model.save_pretrained(folder, save_embedding_layers=False)
        return model.eval()(torch.tensor([list(TOKENS)])).logits[0].numpy()


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(
    "options",
    [{"target_modules": "all-linear", "use_dora": True}, {"target_modules": ["v_proj", "lm_head"]}],
    ids=["dora", "on a tied head"],
)
def test_an_adapter_beside_its_base_is_merged_and_pinned(options, tmp_path):
    source = random_checkpoint(tmp_path / "model", shard_size="200KB")
    before = transformers_logits(source, TOKENS)
    wanted = adapt(source, LoraConfig(r=4, **options))
    assert {"adapter_config.json", "adapter_model.safetensors"} < set(read_local(source).names)
    found = transformers_logits(staged(source), TOKENS)
    assert np.abs(found - wanted).max() < 1e-3 < 0.5 < np.abs(found - before).max()


def test_an_adapter_that_cannot_be_merged_or_stands_alone_is_refused_by_name(tmp_path):
    source = random_checkpoint(tmp_path / "model")
    adapt(source, LoraConfig(r=4, target_modules=["v_proj"]))
    edit_json(source / "adapter_config.json", base_model_name_or_path="maker/Base", target_modules=["q_proj"])
    with pytest.raises(BadInput, match=r"LORA adapter.*q_proj.* is missing"):
        staged(source)

    for folder, words in (
        (tmp_path / "alone", "tokenizer of maker/Base"),
        (copy_of(QWEN3, tmp_path), "MNN download"),
    ):
        folder.mkdir(exist_ok=True)
        for file in source.glob("adapter_*"):
            shutil.copy(file, folder)
        with pytest.raises(BadInput, match=words):
            read_local(folder)

    other = random_checkpoint(tmp_path / "other" / "model")
    adapt(other, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(BadInput, match=r"PROMPT_TUNING adapter.*adds to the prompt"):
        staged(other)


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("config.json", {"auto_map": {"AutoModelForCausalLM": "m.Qwen3LoopedForCausalLM"}}, "m.Qwen3Looped"),
        ("config.json", {"auto_map": {"AutoConfig": "owner/x--m.MyConfig"}}, "m.MyConfig"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["t.MyTokenizer", None]}}, "t.MyTokenizer"),
        ("config.json", {"architectures": ["Qwen3ForSequenceClassification"]}, "classifier"),
        ("config.json", {"is_causal": False}, "embedding model"),
        ("modules.json", {}, "embedding model"),
        ("config.json", {"model_type": "x", "text_config": {"num_experts": 8}}, "mixture of experts"),
    ],
)
def test_another_kind_of_model_is_refused_by_every_layout(file, changes, words, tmp_path):
    source = copy_of(CHECKPOINT, tmp_path)
    before = json.loads((source / file).read_text()) if (source / file).exists() else {}
    (source / file).write_text(json.dumps(before | changes))
    with pytest.raises(BadInput, match=words) as caught:
        staged(source)
    assert "dropin" not in str(caught.value)


def test_an_embedding_model_is_known_by_its_tensors_too(tmp_path):
    source = copy_of(CHECKPOINT, tmp_path)
    tensors = load_file(source / "model.safetensors")
    save_file(
        {name.removeprefix("model."): value.clone() for name, value in tensors.items()},
        source / "model.safetensors",
    )
    with pytest.raises(BadInput, match="embedding model"):
        staged(source)
