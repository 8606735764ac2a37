"""The embedding table, which MNN's runtime looks up outside the graph."""

from dataclasses import replace

from pipeline.errors import BadInput
from pipeline.mnn.configs import Configs
from pipeline.mnn.weights import Matrix, Span


def read_embedding(configs: Configs, head: Matrix) -> Matrix:
    """The head's own weights when they are tied, or else a file of bf16 or quantized rows."""
    tie, rows, columns = configs.tie, head.rows, head.columns
    if tie.get("weight_offset"):
        found = [tie["weight_offset"], tie["quant_bit"]]
        expected = [head.data.offset, head.bits]
        if head.alpha is not None:
            found += [tie["alpha_offset"], tie["alpha_size"], tie.get("alpha_dtype") == "fp16"]
            expected += [head.alpha.offset, head.alpha.size, head.alpha_dtype == "float16"]
        if found != expected:
            raise BadInput(
                f"{configs.path('llm_config')}: tie_embeddings does not point at lm_head in "
                f"{configs.name('llm_weight')}. The two are from different exports: download them again."
            )
        if head.alpha is not None and (tie["quant_block"] or columns) != head.block:
            raise BadInput(
                f"{configs.path('llm_config')}: tie_embeddings gives quant_block {tie['quant_block']}, and "
                f"lm_head has blocks of {head.block}, so MNN would read wrong embeddings. Download the "
                "model again, or export it with a block size that divides its hidden size."
            )
        return replace(head, bias=None)

    path, bits = configs.path("embedding_file"), tie.get("quant_bit", 16)
    data = Span(path, 0, rows * columns * bits // 8)
    matrix, size = Matrix(rows, columns, "bfloat16", data), data.size
    if tie:
        half_precision = tie.get("alpha_dtype") == "fp16"
        alpha = Span(path, tie["alpha_offset"], tie["alpha_size"])
        block = tie["quant_block"] or columns
        scale_bytes = rows * (columns // block) * (2 if half_precision else 4)
        if (
            bits not in (2, 3, 4, 8)
            or columns % block
            or alpha.offset != data.size
            or alpha.size not in (scale_bytes, 2 * scale_bytes)
        ):
            raise BadInput(
                f"{configs.path('llm_config')}: tie_embeddings does not fit {path.name}. Download both again."
            )
        levels = tuple(range(-(1 << bits - 1), 1 << bits - 1))
        alpha_dtype = "float16" if half_precision else "float32"
        matrix = Matrix(
            rows, columns, "quantized", data, bits, levels, alpha, alpha_dtype, alpha.size > scale_bytes
        )
        size += alpha.size
    if path.stat().st_size != size:
        raise BadInput(
            f"{path} has {path.stat().st_size} bytes where the model needs {size}. It is truncated or from "
            "another model: download it again."
        )
    return matrix
