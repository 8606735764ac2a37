"""Find weights that no exporter wrote: the zeros that an interrupted download or a bad disk leaves."""

import numpy as np

from pipeline.graph.ir import Array
from pipeline.mnn.configs import degenerate
from pipeline.mnn.net import Net
from pipeline.mnn.records import Records
from pipeline.mnn.schema import OpType
from pipeline.mnn.weights import Matrix, Span

# Damage comes in whole sectors, so any gap of two holds an aligned piece of this size.
PIECE_BYTES = 512
READ_BYTES = 1 << 19


def require_living_matrix(name: str, matrix: Matrix) -> None:
    """Rows of zeros are no fault in themselves: an exporter writes them with equal codes and no scale."""
    if fault := _scale_fault(matrix) if matrix.alpha else _raw_fault(matrix):
        raise degenerate(matrix.data.path, name, fault)


def _zero_pieces(span: Span) -> Array:
    """The numbers of the pieces that hold only zeros."""
    found = [np.empty(0, np.int64)]
    for start in range(0, span.size, READ_BYTES):
        data = span.read(start, start + READ_BYTES)
        pieces = np.frombuffer(data, np.uint64, len(data) // PIECE_BYTES * PIECE_BYTES // 8)
        pieces = pieces.reshape(-1, PIECE_BYTES // 8)
        suspects = np.flatnonzero(pieces[:, 0] == 0)
        found.append(start // PIECE_BYTES + suspects[~pieces[suspects].any(1)])
    return np.concatenate(found)


def _raw_fault(matrix: Matrix) -> str | None:
    share = len(_zero_pieces(matrix.data)) * PIECE_BYTES / matrix.data.size
    return f"is zero in {share:.0%} of its weights" if share > 0.75 else None


def _scale_fault(matrix: Matrix) -> str | None:
    assert matrix.alpha is not None
    span, word, empty_codes = (
        matrix.alpha,
        f"<u{np.dtype(matrix.alpha_dtype).itemsize}",
        _zero_pieces(matrix.data),
    )
    parts = (span.read(start, start + READ_BYTES) for start in range(0, span.size, READ_BYTES))
    if not len(empty_codes) and all(np.frombuffer(part, word).min() for part in parts):
        return None
    alpha = np.frombuffer(span.read(), word).reshape(-1, 1 + matrix.asymmetric)
    unscaled, block_bytes = alpha[:, -1] == 0, matrix.block * matrix.bits / 8
    if unscaled.mean() > 0.75:
        return f"has a scale of zero in {unscaled.mean():.0%} of its blocks"
    wiped = np.flatnonzero(unscaled & (alpha[:, 0] == 0))
    if matrix.alpha_dtype == "float16":
        # Tiny scales round to zero in float16, though not in a long run that leaves no trace of a sign.
        starts = np.flatnonzero(wiped[63:] - wiped[: max(len(wiped) - 63, 0)] == 63)
        wiped = wiped[starts] if matrix.asymmetric or unscaled[-64:].all() else wiped[:0]
    for block in wiped[:: max(len(wiped) // 64, 1)].tolist():
        codes = matrix.data.read(int(block * block_bytes), int((block + 1) * block_bytes))
        if len(set(codes)) > 3:
            return f"has lost its scales, from row {block * matrix.block // matrix.columns}"
    for start in (empty_codes * PIECE_BYTES).tolist():
        first, last = int(start / block_bytes), int((start + PIECE_BYTES - 1) / block_bytes)
        # HQQ gives a block of equal weights a scale of 1.
        if not np.isin(alpha[first : last + 1, -1].view(matrix.alpha_dtype), (0, 1)).any():
            return f"has lost its values, from row {first * matrix.block // matrix.columns}"
    return None


def require_living_norms(net: Net, records: Records) -> None:
    """The norms whose factors lie in the weight file."""
    norms = [(op.name, op.params) for op in net.of_kind(OpType.LAYER_NORM)]
    norms += [(f"the norm before {op.name}", op.params.table(3)) for op in net.of_kind(OpType.FUSED_LINEAR)]
    for name, norm in norms:
        factors = records.norm_vectors(norm)[0]
        zeros = np.convolve(factors == 0, np.ones(16), "valid") if len(factors) and not factors.all() else [0]
        if len(factors) and (not factors.any() or max(zeros) == 16):
            label = "the final norm" if name == "hidden_states" else name
            raise degenerate(
                records.path, label, f"is zero in {(factors == 0).sum()} of {len(factors)} channels"
            )
