"""How a model is cut into context binaries. The cut depends on the model alone, never on the machine."""

from dataclasses import dataclass

from pipeline.architecture import Architecture

# Larger parts take the compiler longer per layer, and make it spill to memory.
PART_WEIGHTS = 32_000_000
PART_LAYERS = 1


@dataclass(frozen=True)
class Part:
    """One binary: some whole layers, or, when `layers` is None, the final norm and lm_head."""

    index: int
    layers: range | None

    @property
    def path(self) -> str:
        """Its place in a chip's folder."""
        return f"qnn/graph{self.index}.bin"

    @property
    def label(self) -> str:
        return "lm_head" if self.layers is None else describe_layers(self.layers)

    def graph_name(self, rows: int) -> str:
        return f"part{self.index}_s{rows}"

    def weights(self, arch: Architecture) -> int:
        return arch.head_weights if self.layers is None else len(self.layers) * arch.layer_weights


def describe_layers(layers: range) -> str:
    return f"layer {layers[0]}" if len(layers) == 1 else f"layers {layers[0]} to {layers[-1]}"


def cut(arch: Architecture) -> list[Part]:
    """The parts in the order they run."""
    step = max(1, min(PART_LAYERS, PART_WEIGHTS // arch.layer_weights))
    groups = [range(arch.layers)[first : first + step] for first in range(0, arch.layers, step)]
    return [Part(index, layers) for index, layers in enumerate([*groups, None])]
