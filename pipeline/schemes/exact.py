"""The `exact` scheme: the CPU model's own codes and block scales, and float16 activations."""

import numpy as np

from pipeline.graph.ir import Array, PerAxis, PerBlock, Tensor
from pipeline.mnn.weights import Matrix
from pipeline.schemes.fp16 import FLOAT16_ACTIVATIONS
from pipeline.schemes.scheme import FLOAT16_LIMITS, Scheme, require_finite

WIDTHS = (2, 4, 8)
# Half a step of float16, relative to a value. The NPU multiplies in float16, so less than this cannot show.
ROUNDING = 2.0**-11
SMALLEST_STEP = float(np.finfo(np.float16).smallest_subnormal)
OWN_CODES = (
    "The linear weights keep the MNN model's own integer codes and block scales. "
    "They are not quantized again."
)


class ExactScheme(Scheme):
    """A matrix takes the smallest form that holds its weights: blocks of 2, 4 or 8 bits, or else float16."""

    def store(self, name: str, matrix: Matrix) -> Tensor:
        shape = (matrix.rows, matrix.columns)
        if matrix.encoding == "quantized":
            codes, scales, sums = matrix.codes()
            require_finite(name, scales + sums)
            if matrix.bits == 8 and scales.shape[1] == 1 and not sums.any() and (scales > 0).all():
                return Tensor(name, shape, "int8", codes, PerAxis(scales[:, 0]))
            if blocks := _as_blocks(
                codes, scales, sums, min(width for width in WIDTHS if width >= matrix.bits)
            ):
                return Tensor(name, shape, "int8", codes, blocks)
        halves = np.empty(shape, np.float16)
        with np.errstate(over="ignore"):
            for rows, values in matrix.blocks():
                halves[rows] = values
        require_finite(name, halves, overflow=True)
        return Tensor(name, shape, "float16", halves)

    def misstored(self, stored: Tensor, rows: slice, values: Array) -> str | None:
        """Every weight must be the CPU model's own."""
        difference = stored.values(rows)
        difference -= values
        off, peak = max(difference.max(), -difference.min()), max(values.max(), -values.min())
        if not off <= 2 * ROUNDING * peak + SMALLEST_STEP:
            return f"its weights are up to {off:.2g} from the CPU model's, which reach {peak:.2g}"
        return None


def _as_blocks(codes: Array, scales: Array, sums: Array, bits: int) -> PerBlock | None:
    """MNN computes code * scale + sum, and QNN (code + offset) * scale with both numbers in float16.

    None if that would change a weight. The codes of a block whose weights are all alike become zeros.
    """
    reach = np.abs(scales) * (1 << bits - 1)
    alike = reach <= ROUNDING * np.abs(sums)
    codes.reshape(*scales.shape, -1)[alike] = 0
    scales = np.where(alike, np.float32(1), scales)
    with np.errstate(over="ignore", invalid="ignore"):
        blocks = PerBlock(bits, scales, sums / scales)
        held = blocks.in_float16()
        error = np.abs(held.scales * held.offsets - sums) + np.abs(held.scales - scales) * (1 << bits - 1)
    peaks = reach + np.abs(sums)
    # A block that all but vanishes is compared with the typical block.
    return blocks if (error <= 4 * ROUNDING * np.maximum(peaks, peaks.mean())).all() else None


EXACT_SCHEME = ExactScheme(FLOAT16_LIMITS, (OWN_CODES, FLOAT16_ACTIVATIONS))
