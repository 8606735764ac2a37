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
from pipeline.mnn.configs import DEFAULT_NAMES, unsupported
from pipeline.mnn.net import Net
from pipeline.settings import Quantization
from pipeline.source.convert import llmexport
from pipeline.source.convert.families import map_modules, restore_arithmetic
from pipeline.source.convert.loading import load_checkpoint
from pipeline.source.selection import SIDECAR

# Its debugging dump, and its arguments, which hold this machine's paths.
BYPRODUCTS = ("llm.mnn.json", "export_args.json")
# What a download's configs say about its own files and weights, which a new export must not inherit.
OWN_KEYS = (*DEFAULT_NAMES, "tie_embeddings", "key_value_shape")
UUID_SLOT = 11


# For each linear op of the graph: the Transformers module that it came from, and its first row there.
Origins = dict[str, tuple[str, int]]


def run_llmexport(checkpoint: Path, shown_as: Path, quantization: Quantization, out: Path) -> Origins:
    """Fills `out`, but for the tokenizer and the chat template of a checkpoint that has its own."""
    module, model = llmexport.load_exporter(), load_checkpoint(checkpoint, shown_as)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        # The cap acts only on large scores, which a short comparison may never meet.
        raise unsupported(shown_as, "it caps its attention scores (attn_logit_softcapping), and MNN does not")
    module.LlmModel.get_model_class = lambda _: SimpleNamespace(from_pretrained=lambda *_, **__: model)
    module.LlmTokenizer.from_pretrained = lambda *_, **__: SimpleNamespace(export=lambda _: "")
    converter, mapper = (
        llmexport.load("utils.mnn_converter"),
        llmexport.load("utils.model_mapper").ModelMapper,
    )
    # It would divide in the checkpoint's own type, and bfloat16 has too few digits to find the
    # nearest integer.
    converter.torch_quant = _in_float32(converter.torch_quant)
    # The pinned MNN would pack tensors in a way that only 3.6.1 and later can run.
    convert = converter.MNNConverter.convert
    converter.MNNConverter.convert = lambda self, words: convert(self, [*words, "--transformerFuseC4=0"])
    linears = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}

    parser = argparse.ArgumentParser()
    module.build_args(parser)
    # It logs into the working folder, and passes its paths on as words of a command line.
    os.chdir(checkpoint.parent)
    places = ["--path", f"./{checkpoint.name}", "--dst_path", "exported", "--mnnconvert", ""]
    try:
        found = map_modules(mapper(), model)
        mapper.get_map = lambda *_: found
        exporter = module.LlmExporter(parser.parse_args([*places, *_options(quantization)]))
        restore_arithmetic(exporter, model)
        exporter.export("mnn")
    except (OSError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        # It prints what went wrong, and exits.
        cause: BaseException = error
        while isinstance(cause, SystemExit) and cause.__context__:
            cause = cause.__context__
        if isinstance(cause, OSError | MemoryError):
            raise cause from None
        reason = f"llmexport cannot export a {model.config.model_type} model ({cause!r:.200})"
        raise unsupported(shown_as, reason) from None

    for path in Path("exported").iterdir():
        if path.name not in BYPRODUCTS:
            shutil.move(path, out / path.name)
    for graph in out.glob("*.mnn"):
        _settle_uuid(graph)
    if (checkpoint / SIDECAR).is_dir():
        _carry_over(checkpoint / SIDECAR, out)
    return _origins(exporter.unloaded_ops, linears)


def _options(quantization: Quantization) -> list[str]:
    options = {
        "--export": "mnn",
        "--quant_bit": quantization.bits,
        "--quant_block": quantization.block,
        "--lm_quant_bit": quantization.head_bits or quantization.bits,
        "--visual_quant_bit": 8,
    }
    flags = ["--sym"] * quantization.symmetric + ["--hqq"] * quantization.hqq
    return [str(word) for option in options.items() for word in option] + flags


def _origins(exported: dict[str, Any], linears: dict[str, Any]) -> Origins:
    """llmexport renames linears and cuts some in three, but leaves their weights where they lie in memory."""
    return {
        op: (name, offset // linear.weight[0].nbytes)
        for op, piece in exported.items()
        for name, linear in linears.items()
        if 0 <= (offset := piece.weight.data_ptr() - linear.weight.data_ptr()) < linear.weight.nbytes
    }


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
