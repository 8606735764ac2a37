"""The decoder, written once for every family. A family differs only in which weights it has."""

from dataclasses import dataclass

from pipeline import architecture as names
from pipeline.architecture import Architecture
from pipeline.graph import interface
from pipeline.graph.builder import Builder
from pipeline.graph.ir import Array, Graph, Tensor
from pipeline.graph.parts import Part
from pipeline.settings import Settings

# The compiler tiles wider projections badly, and spills. Slices of rows give the same numbers.
WIDEST_PROJECTION = 1024
# Up to this hidden size, one projection per head costs fewer cycles than transposing afterwards.
PER_HEAD_HIDDEN = 1024


@dataclass(frozen=True)
class Linear:
    """Symmetric 8-bit weights with one scale per row."""

    integers: Array
    scales: Array
    bias: Array | None

    def dense(self, rows: slice = slice(None)) -> Array:
        """The weights that the integers stand for, in float32."""
        return self.integers[rows] * self.scales[rows, None]


@dataclass(frozen=True)
class Weights:
    """A part's tensors, by their Transformers names."""

    linears: dict[str, Linear]
    norms: dict[str, Array]


def part_graphs(arch: Architecture, part: Part, weights: Weights, settings: Settings) -> list[Graph]:
    """One graph per chunk size, largest first."""
    return [Decoder(arch, part, weights, rows, settings.history).build() for rows in settings.chunks]


class Decoder:
    """Builds one part's graph for chunks of `rows` tokens."""

    def __init__(self, arch: Architecture, part: Part, weights: Weights, rows: int, history: int) -> None:
        self.arch, self.part, self.weights, self.rows, self.history = arch, part, weights, rows, history
        self.b = b = Builder(part.graph_name(rows))
        declared = interface.inputs(arch, part, rows)
        self.inputs = {
            name: b.cast(b.input(name, shape, "float32"), "float16") for name, shape in declared.items()
        }
        self.new_kv: list[Tensor] = []

    def build(self) -> Graph:
        b, shapes = self.b, interface.outputs(self.arch, self.part, self.rows)
        x = b.reshape(self.inputs[interface.HIDDEN_IN], self.rows, self.arch.hidden)
        if self.part.is_head:
            results = {interface.LOGITS: self.linear(self.norm(x, names.FINAL_NORM), names.HEAD)}
        else:
            self.prepare_attention()
            results = {interface.HIDDEN_OUT: self.layer(x), interface.NEW_KV: b.concat(self.new_kv, 0)}
        for name, result in results.items():
            b.output(name, b.cast(b.reshape(result, *shapes[name]), "float32"))
        return b.graph

    def prepare_attention(self) -> None:
        """What all heads share: the rotary rows, and one mask over history and chunk."""
        b, rows = self.b, self.rows
        self.cos, self.sin = (
            b.reshape(self.inputs[n], 1, 1, rows, self.arch.head_dim) for n in (interface.COS, interface.SIN)
        )
        self.history_mask = b.input(interface.HISTORY_MASK, (1, 1, 1, self.history), "float16")
        self.mask = b.concat([b.tile(self.history_mask, 1, 1, rows, 1), self.inputs[interface.CHUNK_MASK]], 3)

    def layer(self, x: Tensor) -> Tensor:
        b, prefix = self.b, names.in_layer(self.part.index, "")
        h = self.norm(x, prefix + names.INPUT_NORM)
        q = self.project_heads(h, prefix + names.Q, prefix + names.Q_NORM, self.arch.head_dim**-0.5)
        k = self.project_heads(h, prefix + names.K, prefix + names.K_NORM)
        v = self.project_heads(h, prefix + names.V)
        attended = self.attend(q, k, v)
        b.tap("Q", q)
        b.tap("attention", [attended])
        x = b.add(x, self.linear(attended, prefix + names.O))

        h = self.norm(x, prefix + names.MLP_NORM)
        gates, ups = (self.slices(h, prefix + name, WIDEST_PROJECTION) for name in (names.GATE, names.UP))
        inner = b.concat([b.multiply(b.silu(gate), up) for gate, up in zip(gates, ups, strict=True)], 1)
        return b.add(x, self.linear(inner, prefix + names.DOWN))

    def attend(self, q: list[Tensor], k: list[Tensor], v: list[Tensor]) -> Tensor:
        """Attention one head at a time, which keeps each head's scores in the NPU's fast memory."""
        b, group = self.b, self.arch.heads // self.arch.kv_heads
        queries, keys, values = self.single_heads(q), self.with_history(k), self.with_history(v)
        results = []
        for head, query in enumerate(queries):
            scores = b.add(b.matmul(query, keys[head // group], transposed=True), self.mask)
            results.append(b.matmul(b.softmax(scores), values[head // group]))
        return b.reshape(b.concat(results, 3), self.rows, self.arch.heads * self.arch.head_dim)

    def with_history(self, new: list[Tensor]) -> list[Tensor]:
        """Each head's history followed by this chunk."""
        past = self.b.split(self.exchange_state(new)[0], self.arch.kv_heads, 1)
        return [self.b.concat(pair, 2) for pair in zip(past, self.single_heads(new), strict=True)]

    def exchange_state(self, new: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Hands the runtime this chunk's K or V. Returns the history so far, and the new rows whole."""
        b, index = self.b, len(self.new_kv)
        joined = b.reshape(b.concat(new, 1), *interface.state_shape(self.arch, self.rows))
        self.new_kv.append(b.output(interface.STATE_OUT.format(index), joined))
        shape = interface.state_shape(self.arch, self.history)
        return b.input(interface.STATE_IN.format(index), shape, "float16"), self.new_kv[-1]

    def single_heads(self, groups: list[Tensor]) -> list[Tensor]:
        return [head for group in groups for head in self.b.split(group, group.shape[1], 1)]

    def project_heads(self, x: Tensor, name: str, norm: str | None = None, scale: float = 1) -> list[Tensor]:
        """Groups of heads, each [1, heads, rows, head_dim]. Naming a norm asks for rotary too.

        `scale` is folded into the norm's weights if there are any, or else into the projection's.
        """
        b, size = self.b, self.arch.head_dim
        width = size if self.arch.hidden <= PER_HEAD_HIDDEN else max(size, WIDEST_PROJECTION // size * size)
        groups = []
        for flat in self.slices(x, name, width, 1 if norm in self.weights.norms else scale):
            count = flat.shape[1] // size
            if norm in self.weights.norms:
                # In two dimensions: in four, compiled RmsNorm is wrong for some head counts, such as 12.
                flat = self.norm(b.reshape(flat, self.rows * count, size), norm, scale)
            if count == 1 or self.rows == 1:
                group = b.reshape(flat, 1, count, self.rows, size)
            else:
                group = b.transpose(b.reshape(flat, 1, self.rows, count, size), 0, 2, 1, 3)
            groups.append(group if norm is None else self.rotate(group))
        return groups

    def rotate(self, x: Tensor) -> Tensor:
        b = self.b
        swapped = b.concat(b.split(x, 2, 3)[::-1], 3)
        return b.add(b.multiply(x, self.cos), b.multiply(swapped, self.sin))

    def norm(self, x: Tensor, name: str, scale: float = 1) -> Tensor:
        return self.b.rms_norm(x, _identifier(name), self.weights.norms[name] * scale, self.arch.eps)

    def linear(self, x: Tensor, name: str) -> Tensor:
        return self.b.concat(self.slices(x, name, WIDEST_PROJECTION), 1)

    def slices(self, x: Tensor, name: str, width: int, scale: float = 1) -> list[Tensor]:
        """A projection, `width` outputs at a time."""
        weight, results = self.weights.linears[name], []
        for start in range(0, len(weight.scales), width):
            rows = slice(start, start + width)
            bias = None if weight.bias is None else weight.bias[rows] * scale
            label = f"{_identifier(name)}_{start}"
            results.append(self.b.linear(x, label, weight.integers[rows], weight.scales[rows] * scale, bias))
        return results


def _identifier(name: str) -> str:
    return name.replace(".", "_")
