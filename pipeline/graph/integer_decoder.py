"""The decoder in the form that suits integers. It is still a float16 graph, and computes the same layer.

Its heads are cut from wide projections, and its K and V pass through a Convert on their way into the history,
where the scheme narrows them to 8 bits. The CPU gets them from before that.
"""

from dataclasses import replace

import numpy as np

from pipeline import architecture as names
from pipeline.graph import interface
from pipeline.graph.builder import WIDEST_PROJECTION
from pipeline.graph.decoder import Balance, Decoder, identifier
from pipeline.graph.ir import Array, Projection, Tensor


class IntegerDecoder(Decoder):
    """For a piece with a `balance`."""

    @property
    def balance(self) -> Balance:
        assert self.piece.balance is not None
        return self.piece.balance

    def keys_and_values(self, h: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        b, (keys, values) = self.b, super().keys_and_values(h)
        shifts = [
            b.constant(f"key_shift_{n}", -x.reshape(1, 1, 1, -1)) for n, x in enumerate(self.balance.shift)
        ]
        return list(map(b.add, keys, shifts)), values

    def project_heads(self, x: Tensor, name: str, norm: str | None = None, scale: float = 1) -> list[Tensor]:
        b, size, factors = self.b, self.arch.head_dim, self.factors(name) * np.float32(scale)
        gain = self.piece.norms.get(norm or "")
        width = max(size, WIDEST_PROJECTION // size * size)
        slices = self.slices(x, name, width, factors.ravel() if gain is None else 1)
        heads = [head for flat in slices for head in b.split(flat, flat.shape[1] // size, 1)]
        if norm and gain is not None:
            heads = [
                b.rms_norm(head, f"{identifier(norm)}_{index}", gain * factors[index], self.arch.eps)
                for index, head in enumerate(heads)
            ]
        heads = [b.reshape(head, 1, 1, self.rows, size) for head in heads]
        return [self.rotate(head) for head in heads] if norm else heads

    def slices(self, x: Tensor, name: str, width: int, scale: float | Array = 1) -> list[Tensor]:
        """Attention's shares add up to 1, so what every V loses comes back through o_proj's bias."""
        added = {names.V: -self.balance.sink.ravel(), names.O: self.balance.sink_output}
        if (bias := added.get(name.removeprefix(self.prefix))) is None:
            return super().slices(x, name, width, scale)
        matrix = self.piece.linears[name]
        matrix = replace(matrix, bias=bias if matrix.bias is None else matrix.bias + bias)
        return self.b.slices(x, identifier(name), Projection(name, matrix, factor=scale), width)

    def factors(self, name: str) -> Array:
        """What each channel of Q, K or V is multiplied by, as [heads, head size]."""
        balance = self.balance
        if name.endswith(names.Q):
            return balance.for_queries(balance.keys, self.arch.heads)
        return 1 / (balance.keys if name.endswith(names.K) else balance.values)

    def add_turn(self, groups: list[Tensor], centre: Array) -> list[Tensor]:
        return super().add_turn(groups, centre * self.factors(names.K))

    def with_history(self, new: list[Tensor]) -> list[Tensor]:
        b, index, arch = self.b, len(self.new_kv), self.arch
        self.new_kv.append(b.concat(new, 1))
        narrow = [b.op("Convert", [head], head.shape) for head in new]
        b.output(interface.STATE_OUT.format(index), b.reshape(b.concat(narrow, 1), *self.new_kv[-1].shape))
        shape = (1, arch.kv_heads, self.piece.history, arch.head_dim)
        history = self.in_tier(b.input(interface.STATE_IN.format(index), shape, "float16"), 2)
        return [b.concat(pair, 2) for pair in zip(b.split(history, arch.kv_heads, 1), narrow, strict=True)]

    def attend(self, q: list[Tensor], k: list[Tensor], v: list[Tensor]) -> Tensor:
        attended, balance = super().attend(q, k, v), self.balance
        if (balance.values == 1).all():
            return attended
        factors = balance.for_queries(balance.values, self.arch.heads).reshape(1, -1)
        return self.b.multiply(attended, self.b.constant("value_balance", factors))
