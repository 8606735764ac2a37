"""The decoder, written once for every family. A family differs only in which weights it has."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING

import numpy as np

from pipeline import architecture as names
from pipeline.architecture import Architecture
from pipeline.graph import interface
from pipeline.graph.builder import WIDEST_PROJECTION, Builder
from pipeline.graph.ir import Array, Graph, Projection, Shape, Tensor

if TYPE_CHECKING:
    from pipeline.mnn.weights import Matrix

# Up to this hidden size, one projection per head costs fewer cycles than transposing afterwards.
PER_HEAD_HIDDEN = 1024


class Role(StrEnum):
    """A whole layer; a layer as far as its K and V; or the final norm and lm_head."""

    LAYER = "layer"
    KEYS_AND_VALUES = "kv"
    HEAD = "head"


@dataclass(frozen=True, eq=False)
class Balance:
    """So that every channel fills 8 bits, K and V are divided by factors, and K then loses its `shift`.

    V first loses its `sink`, for which o_proj makes up with a bias: `sink_output`, of the hidden size.
    The others are [KV heads, head size].
    """

    keys: Array
    values: Array
    shift: Array
    sink: Array
    sink_output: Array

    @staticmethod
    def for_queries(factors: Array, heads: int) -> Array:
        """Each KV head's, once for each query head that reads it."""
        return factors.repeat(heads // len(factors), 0)

    def key(self) -> object:
        return [each.tobytes() for each in vars(self).values()]


@dataclass(frozen=True, eq=False)
class Piece:
    """A piece of a decoder, with its tensors by their Transformers names.

    Its K is the true K less `key_centre`, if it has one. A `balance` asks for the form that suits integers.
    With `tiered`, it takes the input that chooses a tier.
    """

    arch: Architecture
    role: Role
    layer: int
    linears: Mapping[str, "Matrix"]
    norms: Mapping[str, Array]
    history: int
    tiered: bool = False
    key_centre: Array | None = None
    balance: Balance | None = None

    @property
    def value_centre(self) -> Array | int:
        """What is taken from the true V."""
        return self.balance.sink if self.balance else 0

    @property
    def centre(self) -> Array | None:
        """All that is taken from the true K. Softmax ignores what is taken from every key."""
        if not self.balance:
            return self.key_centre
        return self.balance.shift * self.balance.keys + (0 if self.key_centre is None else self.key_centre)


class Decoder:
    """Builds a piece's graph for chunks of `rows` tokens that attend to the first `slots` of the history."""

    def __init__(self, piece: Piece, name: str, rows: int, slots: int) -> None:
        self.piece, self.arch, self.rows, self.slots = piece, piece.arch, rows, slots
        self.prefix = names.in_layer(piece.layer, "")
        self.b = b = Builder(name)
        self.inputs = {
            n: b.cast(b.input(n, shape, "float32"), "float16") for n, shape in self.passed().items()
        }
        self.new_kv: list[Tensor] = []

    def passed(self) -> dict[str, Shape]:
        """The inputs that the driver passes, in its order."""
        piece, rows = self.piece, self.rows
        shapes: dict[str, Shape] = {interface.HIDDEN_IN: (rows, 1, self.arch.hidden)}
        if piece.role != Role.HEAD:
            shapes |= dict.fromkeys(self.rotary_inputs(), (rows, self.arch.head_dim))
        if piece.role == Role.LAYER:
            shapes[interface.CHUNK_MASK] = (1, 1, rows, rows)
            if piece.tiered:
                shapes[interface.TIER] = (1, 1, 1, self.slots)
        return shapes

    def rotary_inputs(self) -> list[str]:
        return [interface.COS, interface.SIN] + [interface.COS_LESS_ONE] * (self.piece.key_centre is not None)

    def build(self) -> Graph:
        b, arch, rows = self.b, self.arch, self.rows
        x = b.reshape(self.inputs[interface.HIDDEN_IN], rows, arch.hidden)
        results = {}
        if self.piece.role == Role.HEAD:
            results[interface.LOGITS] = self.linear(self.norm(x, names.FINAL_NORM), names.HEAD)
        else:
            self.rotary = {
                n: b.reshape(self.inputs[n], 1, 1, rows, arch.head_dim) for n in self.rotary_inputs()
            }
            if self.piece.role == Role.LAYER:
                self.prepare_mask()
                results[interface.HIDDEN_OUT] = self.layer(x)
            else:
                pair = self.keys_and_values(self.norm(x, self.prefix + names.INPUT_NORM))
                self.new_kv = [b.concat(groups, 1) for groups in pair]
            results[interface.NEW_KV] = b.concat(self.new_kv, 0)
        shapes = {
            interface.LOGITS: (1, rows, arch.vocabulary),
            interface.HIDDEN_OUT: (rows, 1, arch.hidden),
            interface.NEW_KV: (2, arch.kv_heads, rows, arch.head_dim),
        }
        for name, result in results.items():
            b.output(name, b.cast(b.reshape(result, *shapes[name]), "float32"))
        return b.graph

    def prepare_mask(self) -> None:
        """One mask over history and chunk, which all heads share."""
        b, chunk = self.b, self.inputs[interface.CHUNK_MASK]
        whole = b.input(interface.HISTORY_MASK, (1, 1, 1, self.piece.history), "float16")
        self.history_mask = self.in_tier(whole, 3)
        if self.piece.tiered:
            # A zero changes nothing, but a compiler may drop an input that nothing reads. Added to the
            # history's mask instead, it makes the longest tier spill.
            chunk = b.add(chunk, b.cut(self.inputs[interface.TIER], [1, self.slots - 1], 3)[0])
        self.mask = b.concat([b.tile(self.history_mask, 1, 1, self.rows, 1), chunk], 3)

    def in_tier(self, history: Tensor, axis: int) -> Tensor:
        """Every tier binds the whole history, since a phone registers each buffer once, in one shape."""
        return self.b.cut(
            history, [size for size in (self.slots, self.piece.history - self.slots) if size], axis
        )[0]

    def layer(self, x: Tensor) -> Tensor:
        b, prefix = self.b, self.prefix
        h = self.norm(x, prefix + names.INPUT_NORM)
        q = self.project_heads(h, prefix + names.Q, prefix + names.Q_NORM, self.arch.head_dim**-0.5)
        attended = self.attend(q, *self.keys_and_values(h))
        b.tap("Q", q)
        b.tap("attention", [attended])
        x = b.add(x, self.linear(attended, prefix + names.O))

        h = self.norm(x, prefix + names.MLP_NORM)
        gates, ups = (self.slices(h, prefix + name, WIDEST_PROJECTION) for name in (names.GATE, names.UP))
        inner = b.concat([b.multiply(b.silu(gate), up) for gate, up in zip(gates, ups, strict=True)], 1)
        return b.add(x, self.linear(inner, prefix + names.DOWN))

    def keys_and_values(self, h: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        keys = self.project_heads(h, self.prefix + names.K, self.prefix + names.K_NORM)
        if self.piece.key_centre is not None:
            keys = self.add_turn(keys, self.piece.key_centre)
        return keys, self.project_heads(h, self.prefix + names.V)

    def add_turn(self, groups: list[Tensor], centre: Array) -> list[Tensor]:
        """Adds rope(centre) - centre, which is small, to keys whose projection left the centre out."""
        b, results = self.b, []
        ends = np.cumsum([group.shape[1] for group in groups])
        for number, (group, own) in enumerate(zip(groups, np.split(centre, ends[:-1]), strict=True)):
            terms = {interface.COS_LESS_ONE: own, interface.SIN: np.roll(own, own.shape[1] // 2, 1)}
            turn = [
                b.multiply(self.rotary[name], b.constant(f"centre_{number}_{name}", values[None, :, None]))
                for name, values in terms.items()
            ]
            results.append(b.add(group, b.add(*turn)))
        return results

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
        past = self.b.split(self.in_tier(self.exchange_state(new)[0], 2), self.arch.kv_heads, 1)
        return [self.b.concat(pair, 2) for pair in zip(past, self.single_heads(new), strict=True)]

    def exchange_state(self, new: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Hands the runtime this chunk's K or V. Returns the history so far, and the new rows whole."""
        b, index, arch = self.b, len(self.new_kv), self.arch
        joined = b.reshape(b.concat(new, 1), 1, arch.kv_heads, self.rows, arch.head_dim)
        self.new_kv.append(b.output(interface.STATE_OUT.format(index), joined))
        shape = (1, arch.kv_heads, self.piece.history, arch.head_dim)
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
        for flat in self.slices(x, name, width, 1 if norm in self.piece.norms else scale):
            count = flat.shape[1] // size
            if norm and norm in self.piece.norms:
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
        return b.add(
            b.multiply(x, self.rotary[interface.COS]), b.multiply(swapped, self.rotary[interface.SIN])
        )

    def norm(self, x: Tensor, name: str, scale: float = 1) -> Tensor:
        return self.b.rms_norm(x, identifier(name), self.piece.norms[name] * scale, self.arch.eps)

    def linear(self, x: Tensor, name: str) -> Tensor:
        return self.b.concat(self.slices(x, name, WIDEST_PROJECTION), 1)

    def slices(self, x: Tensor, name: str, width: int, scale: float | Array = 1) -> list[Tensor]:
        matrix, centre = self.piece.linears[name], self.piece.key_centre
        if centre is not None and name == self.prefix + names.K:
            assert matrix.bias is not None
            matrix = replace(matrix, bias=matrix.bias - centre.ravel())
        return self.b.slices(x, identifier(name), Projection(name, matrix, factor=scale), width)


def identifier(name: str) -> str:
    return name.replace(".", "_")
