"""Run the real llmexport on a staged checkpoint, mending what it gets wrong. For worker processes."""

import argparse
import hashlib
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from pipeline.files.documents import dump_json, read_json
from pipeline.mnn.configs import DEFAULT_NAMES
from pipeline.mnn.net import Net
from pipeline.settings import Quantization
from pipeline.source.convert import llmexport
from pipeline.source.selection import SIDECAR

# Its debugging dump, and its arguments, which hold this machine's paths.
BYPRODUCTS = ("llm.mnn.json", "export_args.json")
# What a download's configs say about its own files and weights, which a new export must not inherit.
OWN_KEYS = (*DEFAULT_NAMES, "tie_embeddings", "key_value_shape")
UUID_SLOT = 11


def run_llmexport(checkpoint: Path, frequencies: Any, quantization: Quantization, out: Path) -> None:
    """`frequencies` are the rotary frequencies that Transformers computes for the checkpoint."""
    module = llmexport.load_exporter()
    sidecar = checkpoint / SIDECAR
    if sidecar.is_dir():
        # The tokenizer is in MNN's format already, so llmexport has none to read or write.
        module.LlmTokenizer.from_pretrained = lambda *_, **__: SimpleNamespace(export=lambda _: "")
    converter = llmexport.load("utils.mnn_converter")
    # It would divide in the checkpoint's own type, and bfloat16 has too few digits to find the
    # nearest integer.
    converter.torch_quant = _in_float32(converter.torch_quant)

    parser = argparse.ArgumentParser()
    module.build_args(parser)
    # It logs into the working folder, and passes its paths on as words of a command line.
    os.chdir(checkpoint.parent)
    arguments = [
        "--path",
        f"./{checkpoint.name}",
        "--dst_path",
        "exported",
        "--export",
        "mnn",
        "--mnnconvert",
        "",
    ]
    arguments += ["--quant_bit", str(quantization.bits), "--quant_block", str(quantization.block)]
    exporter = module.LlmExporter(parser.parse_args(arguments + ["--sym"] * quantization.symmetric))
    # It has no code for Llama 3's rope scaling, and would store plain frequencies without a word.
    exporter.model.rotary.theta = frequencies
    exporter.export("mnn")

    for path in Path("exported").iterdir():
        if path.name not in BYPRODUCTS:
            shutil.move(path, out / path.name)
    _settle_uuid(out / "llm.mnn")
    if sidecar.is_dir():
        _carry_over(sidecar, out)


def _in_float32(quant: Any) -> Any:
    def by_blocks(weight: Any, *options: Any) -> Any:
        pieces = [
            quant(rows.float(), *options) for rows in weight.split(max(8, (1 << 17) // weight.shape[1]))
        ]
        return tuple(torch.cat([piece.flatten() for piece in side]) for side in zip(*pieces, strict=True))

    return by_blocks


def _settle_uuid(graph: Path) -> None:
    """MNN's converter draws a random id. One made from the content keeps the bytes repeatable."""
    content = graph.read_bytes()
    if drawn := Net(content).root.text(UUID_SLOT).encode():
        derived = hashlib.sha256(content.replace(drawn, b"")).hexdigest().encode()
        graph.write_bytes(content.replace(drawn, derived[: len(drawn)]))


def _carry_over(sidecar: Path, out: Path) -> None:
    """The original download's tokenizer, chat template and sampler settings."""
    tokenizer = next(sidecar.glob("tokenizer.*"))
    shutil.copyfile(tokenizer, out / tokenizer.name)
    for name in ("config.json", "llm_config.json"):
        original = {key: value for key, value in read_json(sidecar / name).items() if key not in OWN_KEYS}
        exported = read_json(out / name)
        if name == "config.json":
            exported = {key: exported[key] for key in OWN_KEYS if key in exported} | {
                "tokenizer_file": tokenizer.name
            }
        (out / name).write_bytes(dump_json(exported | original))
