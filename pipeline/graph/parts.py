"""How a model is cut into context binaries: one for each layer, and one for the head.

With two layers in a binary the compiler spills to memory, and takes longer per layer.
"""

from dataclasses import dataclass

from pipeline.architecture import Architecture


@dataclass(frozen=True)
class Part:
    """The layer of this index, or, after the last layer, the final norm and lm_head."""

    index: int
    is_head: bool = False

    @property
    def path(self) -> str:
        """Its place in a chip's folder."""
        return f"qnn/graph{self.index}.bin"

    @property
    def label(self) -> str:
        return "lm_head" if self.is_head else f"layer {self.index}"

    def graph_name(self, rows: int) -> str:
        return f"part{self.index}_s{rows}"

    def weights(self, arch: Architecture) -> int:
        return arch.head_weights if self.is_head else arch.layer_weights


def cut(arch: Architecture) -> list[Part]:
    """The parts in the order they run."""
    return [*map(Part, range(arch.layers)), Part(arch.layers, is_head=True)]
