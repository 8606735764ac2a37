"""Tiny models for tests that really build: the fixtures, random checkpoints, and Transformers' logits."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pipeline.check.host import HostCheck
from pipeline.check.passage import Passage, plan_steps, positions_of
from pipeline.layouts.choose import plan_spec
from pipeline.mnn.driver import Driver
from pipeline.settings import Settings
from pipeline.spec import CpuModel
from tests.cli import npupack

FIXTURES = Path(__file__).parent / "fixtures"
QWEN3 = FIXTURES / "qwen3-v313-q4-tied"
CHECKPOINT = FIXTURES / "tiny-qwen3-hf"
DOWNLOADS = sorted(path.parent for path in FIXTURES.glob("*/expected.json"))
SMALL = ("--set", "history=128", "--set", "chunks=32,1")
UNSHARED = ("--set", "share_weights=false")

torch.set_num_threads(1)


def build(model, out, *options, chip="v75", status=0, env=None):
    """Builds with a short history. Returns the pack's folder, or what was printed if it must fail."""
    result = npupack(
        "build", model, "--chip", chip, "--out", out, "--json", *SMALL, *options, status=status, env=env
    )
    return result.stderr if status else Path(json.loads(result.stdout)["packs"][0]["folder"])


def spec_of(folder, **settings):
    return plan_spec(CpuModel(folder, []), Settings.of(settings))


def host_check(spec):
    """The host half of the check on random tokens, with the driver that a build would write."""
    count = len(positions_of(plan_steps(spec.settings)))
    passage = Passage(np.random.default_rng(0).integers(0, 500, count).tolist(), 24, 8)
    return HostCheck(spec, Driver.parse(spec.small_files()["qnn/llm.mnn"]), spec.scheme.limits, passage)


def copy_of(folder, parent):
    return Path(shutil.copytree(folder, parent / folder.name))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_checkpoint(folder, family="qwen3", *, seed=0, change=None, shard_size="1GB", **shape):
    """A float32 checkpoint with the fixtures' tokenizer. `change` may edit the model before it is saved."""
    shape = {
        "vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": True,
        "bos_token_id": 500, "eos_token_id": 502, **shape,
    }  # fmt: skip
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name:
                weight.uniform_(0.5, 1.5)
            else:
                weight.normal_(
                    0, weight.shape[-1] ** -0.5 * (1.4 if "embed" in name or "head" in name else 1)
                )
        if change:
            change(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        shutil.copy(CHECKPOINT / name, folder)
    return folder


def transformers_logits(checkpoint, tokens):
    """[tokens, vocabulary], in float32."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([list(tokens)])).logits[0].numpy()
