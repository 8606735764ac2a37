"""The scheme itself: its limits, its wording, and the passes that it runs over a part's graphs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from pipeline.graph.ir import Graph
from pipeline.schemes.fp16 import EIGHT_BITS, EightBitScheme
from pipeline.schemes.int16.lowering import in_integers
from pipeline.schemes.int16.outliers import Outliers, set_apart
from pipeline.schemes.int16.ranges import Levels
from pipeline.schemes.scheme import FLOAT16_LIMITS, Encoded

INTEGER_ACTIVATIONS = (
    "The activations are 16-bit integers, and any keys and values that the NPU keeps are 8-bit integers, "
    "with ranges measured by running the model on a calibration text. The residual stream, and values "
    "that such a range would round too coarsely, are 16-bit floating-point numbers."
)


@dataclass(frozen=True)
class IntegerScheme(EightBitScheme):
    """Each part has a copy with its own `levels`. Without them its graphs stay in float16, to be measured."""

    levels: Levels = ()
    outliers: Outliers = ()

    calibrates = True

    @property
    def form(self) -> Hashable:
        return len(self.levels), self.levels.count(None)

    @property
    def state_bytes(self) -> int:
        return 1 if self.levels else 2

    def encode(self, graphs: Sequence[Graph]) -> Encoded:
        encoded = super().encode(graphs)
        graphs = [set_apart(graph, self.outliers) for graph in encoded.graphs]
        return replace(encoded, graphs=[in_integers(g, self.levels) if self.levels else g for g in graphs])


INT16_SCHEME = IntegerScheme(FLOAT16_LIMITS, (EIGHT_BITS, INTEGER_ACTIVATIONS))
