"""Stream a download's weights through llmexport's quantizer."""

import numpy as np
import torch

from pipeline.errors import CheckFailed
from pipeline.graph.decoder import Linear, Weights
from pipeline.mnn.model import Tensors
from pipeline.mnn.weights import Matrix
from pipeline.source.convert import llmexport


def quantize(tensors: Tensors) -> Weights:
    """Symmetric 8-bit integers with one scale per row: what `npupack export` would store."""
    for name, gamma in tensors.norms.items():
        _require_finite(name, gamma)
    return Weights({name: _quantize(name, matrix) for name, matrix in tensors.linears.items()}, tensors.norms)


def _quantize(name: str, matrix: Matrix) -> Linear:
    quant = llmexport.load("utils.torch_utils").quant
    integers = np.empty((matrix.rows, matrix.columns), np.uint8)
    scales = np.empty(matrix.rows, np.float32)
    for rows, values in matrix.blocks():
        stored, alpha = quant(torch.from_numpy(values), 8, 0, True, False, False)
        # It stores q + 128.
        np.bitwise_xor(stored.numpy().reshape(values.shape), 0x80, out=integers[rows])
        scales[rows] = alpha.numpy()
    _require_finite(name, scales)
    if matrix.bias is not None:
        _require_finite(f"{name}.bias", matrix.bias)
    # It divides 0 by 0 in an all-zero row, and the compiler wants positive scales.
    zero = scales == 0
    integers[zero], scales[zero] = 0, 1
    return Linear(integers.view(np.int8), scales, matrix.bias)


def _require_finite(name: str, values: np.ndarray) -> None:
    if len(bad := np.flatnonzero(~np.isfinite(values))):
        raise CheckFailed(
            f"{name} holds a NaN or an infinite value in row {bad[0]}. The download is damaged, or its "
            "export overflowed: download or export it again."
        )
