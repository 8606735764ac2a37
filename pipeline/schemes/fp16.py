"""The `fp16` scheme: llmexport's 8-bit weights with one scale per row, and float16 activations."""

import numpy as np

from pipeline.graph.ir import Array, PerAxis, Tensor
from pipeline.mnn.weights import Matrix
from pipeline.schemes.scheme import FLOAT16_LIMITS, Scheme, require_finite
from pipeline.source.convert import llmexport

EIGHT_BITS = (
    "The linear weights are decoded from the MNN model and quantized again, to symmetric 8-bit integers "
    "with one scale per output channel."
)
FLOAT16_ACTIVATIONS = "The activations are 16-bit floating-point numbers."


class EightBitScheme(Scheme):
    """Its integers are those that `npupack export` would store."""

    def store(self, name: str, matrix: Matrix) -> Tensor:
        import torch

        quant = llmexport.load("utils.torch_utils").quant
        integers = np.empty((matrix.rows, matrix.columns), np.uint8)
        scales = np.empty(matrix.rows, np.float32)
        for rows, values in matrix.blocks():
            stored, alpha = quant(torch.from_numpy(values), 8, 0, True, False, False)
            # It stores q + 128.
            np.bitwise_xor(stored.numpy().reshape(values.shape), 0x80, out=integers[rows])
            scales[rows] = alpha.numpy()
        require_finite(name, scales)
        # It divides 0 by 0 in an all-zero row, and the compiler wants positive scales.
        zero = scales == 0
        integers[zero], scales[zero] = 0, 1
        return Tensor(name, integers.shape, "int8", integers.view(np.int8), PerAxis(scales))

    def misstored(self, stored: Tensor, rows: slice, values: Array) -> str | None:
        """Every integer must be the nearest one."""
        assert stored.data is not None and isinstance(stored.encoding, PerAxis)
        integers, scales = stored.data[rows], stored.encoding.scales[rows]
        for start in range(0, len(values), 64):
            block = slice(start, start + 64)
            steps = values[block] / scales[block, None]
            steps -= integers[block]
            if not (off := max(steps.max(), -steps.min())) <= 0.501:
                return f"its 8-bit weights are up to {off:.1f} steps from the CPU model's, not half a step"
        return None


FP16_SCHEME = EightBitScheme(FLOAT16_LIMITS, (EIGHT_BITS, FLOAT16_ACTIVATIONS))
