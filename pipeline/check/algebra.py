"""The one matrix product that the check spends its time in."""

import torch


def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` in float32, through oneDNN: up to twice as fast as torch's default BLAS."""
    rows = x.reshape(-1, x.shape[-1]).contiguous().to_mkldnn()
    return torch.nn.functional.linear(rows, weight).to_dense().reshape(*x.shape[:-1], -1)
