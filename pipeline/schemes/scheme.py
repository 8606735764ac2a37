"""What every scheme does: it stores the weights, and may give any other tensor a type and an encoding."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pipeline.errors import CheckFailed
from pipeline.graph.ir import Array, Graph, Tensor
from pipeline.mnn.weights import Matrix
from pipeline.settings import Limits

# For float16 activations.
FLOAT16_LIMITS = Limits(
    mean_graph_error=0.02,
    graph_error=0.15,
    emulator_error=0.05,
    drift=0.5,
    kl=0.15,
    top1=0.6,
    reply_kl=0.1,
    headroom=1.25,
)


@dataclass(frozen=True)
class Encoded:
    """A part's graphs as they are compiled, and each of its matrices whole, as the scheme stores it."""

    graphs: list[Graph]
    weights: dict[str, Tensor]

    def graph(self, name: str) -> Graph:
        return next(graph for graph in self.graphs if graph.name == name)


@dataclass(frozen=True)
class Scheme(ABC):
    """`modifications` says, for MODIFICATIONS.txt, what the scheme changes in a model."""

    limits: Limits
    modifications: tuple[str, ...]

    # Whether a build first measures the model's ranges on a text.
    calibrates = False

    @property
    def form(self) -> Hashable:
        """What it does to one part's ops and not to another's."""
        return None

    @property
    def state_bytes(self) -> int:
        """Of each value in the history of K and V."""
        return 2

    @abstractmethod
    def store(self, name: str, matrix: Matrix) -> Tensor:
        """A whole matrix, of shape [out, in], as the NPU holds it."""

    @abstractmethod
    def misstored(self, stored: Tensor, rows: slice, values: Array) -> str | None:
        """How some stored rows are further from the CPU model's `values` than the scheme allows."""

    def encode(self, graphs: Sequence[Graph]) -> Encoded:
        """The same graphs with their weights. Each matrix is stored once for all of them."""
        weights: dict[str, Tensor] = {}

        def with_weights(tensor: Tensor) -> Tensor:
            if not (source := tensor.source):
                if tensor.data is not None:
                    require_finite(tensor.name, tensor.data, overflow=True)
                return tensor
            if source.name not in weights:
                weights[source.name] = self.store(source.name, source.matrix)
            whole = weights[source.name]
            assert whole.data is not None
            if whole.encoding is None:
                return replace(tensor, data=(whole.values(source.rows) * source.factor).astype(whole.dtype))
            encoding = whole.encoding.of_rows(source.rows, source.factor)
            return replace(tensor, dtype=whole.dtype, data=whole.data[source.rows], encoding=encoding)

        return Encoded([graph.rewritten(with_weights) for graph in graphs], weights)


def require_finite(name: str, values: Array, *, overflow: bool = False) -> None:
    """With `overflow`, the values have been rounded to float16 already."""
    if len(bad := np.flatnonzero(~np.isfinite(values).reshape(len(np.atleast_1d(values)), -1).all(1))):
        raise CheckFailed(
            f"{name} holds a NaN or an infinite value{', or one too large for float16,' * overflow} in row "
            f"{bad[0]}. The download is damaged, or its export overflowed: download or export it again."
        )
