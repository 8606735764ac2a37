"""The decoder families that npupack builds: their shape, and the names of their tensors."""

from dataclasses import dataclass

HEAD = "lm_head"
FINAL_NORM = "model.norm"
Q, K, V, O = (f"self_attn.{letter}_proj" for letter in "qkvo")  # noqa: E741
GATE, UP, DOWN = (f"mlp.{name}_proj" for name in ("gate", "up", "down"))
INPUT_NORM, MLP_NORM = "input_layernorm", "post_attention_layernorm"
Q_NORM, K_NORM = "self_attn.q_norm", "self_attn.k_norm"

# For each family, the sets of projections that may have a bias.
BIASES: dict[str, list[tuple[str, ...]]] = {
    "qwen3": [(), (Q, K, V, O)],
    "qwen2": [(Q, K, V)],
    "llama": [(), (Q, K, V, O), (GATE, UP, DOWN), (Q, K, V, O, GATE, UP, DOWN)],
}
FAMILIES = tuple(BIASES)


def in_layer(layer: int, name: str) -> str:
    """A tensor's name, as Transformers has it."""
    return f"model.layers.{layer}.{name}"


@dataclass(frozen=True)
class Architecture:
    """Everything about a model but its weights."""

    family: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocabulary: int
    eps: float

    @property
    def layer_shapes(self) -> dict[str, tuple[int, int]]:
        """Rows and columns of each linear weight of a layer."""
        query, key = self.heads * self.head_dim, self.kv_heads * self.head_dim
        rows = {Q: query, K: key, V: key, GATE: self.intermediate, UP: self.intermediate}
        back = {O: (self.hidden, query), DOWN: (self.hidden, self.intermediate)}
        return {**{name: (count, self.hidden) for name, count in rows.items()}, **back}

    @property
    def layer_weights(self) -> int:
        return sum(rows * columns for rows, columns in self.layer_shapes.values())

    @property
    def head_weights(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def weights(self) -> int:
        return self.layers * self.layer_weights + self.head_weights
