"""Hold an MNN model that llmexport made to the logits of the checkpoint that it was made from."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from pipeline import architecture as names
from pipeline.check.measures import kl_divergence, relative_error, rounded, top1_agreement
from pipeline.check.reference import Reference
from pipeline.errors import BadInput, CheckFailed
from pipeline.graph.algebra import project
from pipeline.graph.ir import Array
from pipeline.mnn.configs import unsupported
from pipeline.mnn.model import Model

TOKENS = 64
# Half of the tokens stand this far out, where a wrong rotary frequency shows.
FAR_POSITION = 2016
# With the same weights on both sides, only float32's rounding is left.
ARITHMETIC_LIMIT = 0.005
KL_LIMITS = {8: 0.15, 4: 1.5}


class Original:
    """A checkpoint as Transformers loads it. It stays in its own type; each product is taken in float32."""

    def __init__(self, checkpoint: Path, shown_as: Path) -> None:
        self.shown_as = shown_as
        try:
            self.model, loading = AutoModelForCausalLM.from_pretrained(
                checkpoint, dtype="auto", output_loading_info=True, ignore_mismatched_sizes=True
            )
        except Exception as error:
            raise BadInput(
                f"Transformers cannot load {shown_as}: {' '.join(str(error).split())[:300]} "
                "Correct its config.json or download it again."
            ) from None
        if extra := sorted(loading["unexpected_keys"]):
            raise unsupported(shown_as, f"the tensor {extra[0]} would be left unused")
        if lacking := sorted(loading["missing_keys"]) + sorted(key[0] for key in loading["mismatched_keys"]):
            raise BadInput(f"{shown_as} has no {lacking[0]} that fits its config.json. Download it again.")
        self.frequencies = self.model.model.rotary_emb.inv_freq.float()

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def logits(self, tokens: list[int], positions: Array, converted: Model | None = None) -> Array:
        """With `converted`, that model's dequantized weights stand in for the linears and embeddings.

        The rotary frequencies stay the checkpoint's own, cut to the six decimals that an MNN file holds.
        """
        stored = self.frequencies.double().round(decimals=6).float()
        self.model.model.rotary_emb.inv_freq = self.frequencies if converted is None else stored

        def forward(name: str, linear: Any) -> Any:
            def run(x: Any) -> Any:
                if converted is None:
                    blocks = (rows.float() for rows in linear.weight.split(2048))
                else:
                    blocks = (
                        torch.from_numpy(rows) for _, rows in converted.tensors.linears[name].blocks(1 << 21)
                    )
                bias = 0 if linear.bias is None else linear.bias.float()
                return torch.cat([project(x, block) for block in blocks], -1) + bias

            return run

        for name, module in self.model.named_modules():
            if isinstance(module, torch.nn.Linear):
                module.forward = forward(name, module)
        own = self.model.get_input_embeddings().weight[tokens].float()
        embeddings = own if converted is None else torch.from_numpy(converted.embed(tokens))
        # Without a mask, Transformers takes the jump in the positions for the start of a second sequence.
        inputs = {"attention_mask": torch.ones(1, len(tokens)), "position_ids": torch.tensor(positions)[None]}
        return self.model(inputs_embeds=embeddings[None], use_cache=False, **inputs).logits[0].numpy()

    def hold(self, converted: Model, tokens: list[int]) -> dict[str, float]:
        """Tightly on the converted weights, to show dropped arithmetic, and loosely on the original ones."""
        tokens = np.resize(tokens, TOKENS).tolist()
        positions = np.concatenate([np.arange(TOKENS // 2), FAR_POSITION + np.arange(TOKENS // 2)])
        reference = Reference(converted)
        found = reference.logits(
            reference.forward(converted.embed(tokens), positions, range(converted.arch.layers))
        )
        original = self.logits(tokens, positions)
        if not np.isfinite(original).all():
            bad = next(
                (name for name, value in self.model.named_parameters() if not value.isfinite().all()),
                "logits",
            )
            raise CheckFailed(
                f"{self.shown_as}: {bad} holds a NaN or an infinite value. Download the model again."
            )
        error = float(relative_error(found, self.logits(tokens, positions, converted)).max())
        if error > ARITHMETIC_LIMIT:
            raise unsupported(
                self.shown_as,
                f"llmexport's model computes something else (its logits are off by {error:.1%})",
            )
        kl, bits = float(kl_divergence(found, original).mean()), converted.tensors.linears[names.HEAD].bits
        if kl > KL_LIMITS[bits]:
            raise CheckFailed(
                f"{self.shown_as} loses too much at {bits} bits: the KL divergence is {kl:.2g} (at most "
                f"{KL_LIMITS[bits]}). In a recipe's [cpu] table, choose more bits or a smaller block."
            )
        return {
            "arithmetic_error": rounded(error),
            "kl": rounded(kl),
            "top1": rounded(top1_agreement(found, original)),
        }
