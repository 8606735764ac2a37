"""Recover Transformers' rotary parameters from the frequencies that a model file stores."""

from typing import Any

import numpy as np

from pipeline.graph.ir import Array

# MNN files hold six decimals, and float32 adds its own rounding.
TOLERANCE = 7e-7
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3_FACTORS = (32.0, 8.0)


def fit_rope(frequencies: Array) -> dict[str, Any] | None:
    """The `rope_parameters` that give these frequencies: a plain theta or Llama 3's scaling, or None."""
    stored = frequencies.astype(np.float64)
    exponents = np.arange(len(stored)) / len(stored)
    # The high frequencies have the most digits, and no scaling touches them.
    high = stored > 0.004
    weights = stored[high] ** 2 * exponents[high]
    if not weights.any():
        return None
    fitted = np.exp(-(weights @ np.log(stored[high])) / (weights @ exponents[high]))
    for digits in (4, 7):
        theta = float(f"{fitted:.{digits}g}")
        plain = theta**-exponents
        if np.abs(plain - stored).max() <= TOLERANCE:
            return {"rope_type": "default", "rope_theta": theta}
        turns = LLAMA3["original_max_position_embeddings"] * plain / (2 * np.pi)
        kept = np.interp(turns, (LLAMA3["low_freq_factor"], LLAMA3["high_freq_factor"]), (0, 1))
        for factor in LLAMA3_FACTORS:
            if np.abs(plain * (kept + (1 - kept) / factor) - stored).max() <= TOLERANCE:
                return {"rope_type": "llama3", "rope_theta": theta, "factor": factor, **LLAMA3}
    return None
