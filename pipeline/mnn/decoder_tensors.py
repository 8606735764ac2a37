"""Find each weight of a decoder in an MNN graph. Linears go by name; norms by their edges to them."""

import re
from dataclasses import dataclass, field

import numpy as np

from pipeline import architecture as names
from pipeline.graph.ir import Array
from pipeline.mnn import schema
from pipeline.mnn.flat import Table
from pipeline.mnn.net import Net, NetOp, read_blob
from pipeline.mnn.records import Records, Unsupported
from pipeline.mnn.schema import OpType
from pipeline.mnn.weights import Matrix

LINEAR_NAME = re.compile(r"/layers\.(\d+)/(self_attn/[qkvo]_proj|mlp/(?:gate|up|down)_proj)/Linear")
FUSED_MEMBERS = {names.Q: (names.Q, names.K, names.V), names.GATE: (names.GATE, names.UP)}
ROTARY_TABLE_ROWS = 2048
KNOWN_UNARY = (schema.NEGATE, schema.SINE, schema.COSINE, schema.SIGMOID, schema.SILU)


def linear_ops(net: Net) -> dict[str, tuple[NetOp, Table]]:
    """Each linear's op and convolution, under its Transformers name."""
    found = {}
    for op in net.of_kind(OpType.CONVOLUTION, OpType.FUSED_LINEAR):
        match = LINEAR_NAME.fullmatch(op.name)
        if op.name == "/lm/lm_head/Linear":
            members = [names.HEAD]
        elif match is None:
            raise Unsupported(f"it has a linear layer that a plain decoder lacks, {op.name}")
        else:
            first = match[2].replace("/", ".")
            group = FUSED_MEMBERS[first] if op.kind == OpType.FUSED_LINEAR else (first,)
            members = [names.in_layer(int(match[1]), member) for member in group]
        convolutions = op.params.tables(0) if op.kind == OpType.FUSED_LINEAR else [op.params]
        found.update({name: (op, table) for name, table in zip(members, convolutions, strict=True)})
    return found


@dataclass
class DecoderTensors:
    """The tensors of a graph. Reading them accounts for every norm and every float constant."""

    net: Net
    records: Records
    linears: dict[str, Matrix] = field(default_factory=dict)
    norms: dict[str, Array] = field(default_factory=dict)
    epsilons: set[float] = field(default_factory=set)
    frequencies: Array = field(default_factory=lambda: np.empty(0))
    layers: int = 0
    _used: set[NetOp] = field(default_factory=set)

    def read(self) -> "DecoderTensors":
        self._refuse_other_ops()
        ops = linear_ops(self.net)
        self.linears = {name: self.records.linear(name, table) for name, (_, table) in ops.items()}
        self.layers = len(self.net.of_kind(OpType.ATTENTION))
        if not self.layers:
            raise Unsupported("it has no fused attention op")
        wanted = (names.Q, names.K, names.GATE)
        for name in [names.HEAD, *(names.in_layer(i, n) for i in range(self.layers) for n in wanted)]:
            if name not in ops:
                raise Unsupported(f"it has no {name}")
        for layer in range(self.layers):
            q, k, gate = (ops[names.in_layer(layer, name)][0] for name in wanted)
            self._norm_before(names.in_layer(layer, names.INPUT_NORM), q)
            self._norm_before(names.in_layer(layer, names.MLP_NORM), gate)
            self._head_norms(layer, q, k)
        self._norm_before(names.FINAL_NORM, ops[names.HEAD][0])
        self.frequencies = self._rotary_frequencies()
        self._refuse_leftovers()
        self.records.require_all_read()
        return self

    def _refuse_other_ops(self) -> None:
        net = self.net
        if net.of_kind(OpType.LINEAR_ATTENTION):
            raise Unsupported("it uses linear attention")
        for op in net.of_kind(OpType.INPUT):
            if op.name in ("deepstack_embeds", "ple_embeddings"):
                raise Unsupported(f"it takes the extra input {op.name}")
        for op in net.of_kind(OpType.UNARY, OpType.EXTRA):
            if op.kind == OpType.EXTRA or op.params.scalar(0) not in KNOWN_UNARY:
                raise Unsupported(f"it applies a function other than SiLU and rotary, at {op.name}")

    def _add_norm(self, name: str, norm: Table, factor: Array | None = None) -> None:
        gamma = self.records.gamma(name, norm)
        if (factor is None) == (len(gamma) == 0):
            raise Unsupported(f"{name} does not have exactly one weight vector")
        self.norms[name] = gamma if factor is None else factor.ravel().copy()
        self.epsilons.add(norm.scalar(1, "f"))

    def _norm_before(self, name: str, linear: NetOp) -> None:
        if linear.kind == OpType.FUSED_LINEAR and linear.params.scalar(2, "?"):
            self._add_norm(name, linear.params.table(3))
            return
        op, factor = self.net.before(linear.inputs[0]), None
        if op.is_a(OpType.BINARY, schema.MULTIPLY):
            constant, op = sorted(map(self.net.before, op.inputs), key=lambda side: side.kind != OpType.CONST)
            factor = read_blob(constant.params) if constant.kind == OpType.CONST else None
            self._used.add(constant)
        if op.kind != OpType.LAYER_NORM:
            raise Unsupported(f"{linear.name} does not follow a norm")
        self._used.add(op)
        self._add_norm(name, op.params, factor)

    def _head_norms(self, layer: int, q: NetOp, k: NetOp) -> None:
        # A fused op's outputs are Q, K and V in this order.
        sides = ((names.Q_NORM, q.outputs[0], 4), (names.K_NORM, k.outputs[1 if k is q else 0], 5))
        for name, tensor, rope_slot in sides:
            for op in self.net.after(tensor):
                if op.kind == OpType.LAYER_NORM:
                    self._used.add(op)
                    self._add_norm(names.in_layer(layer, name), op.params)
                elif op.kind == OpType.ROPE and op.params.table(rope_slot):
                    self._add_norm(names.in_layer(layer, name), op.params.table(rope_slot))

    def _float_constants(self) -> list[NetOp]:
        constants = [op for op in self.net.of_kind(OpType.CONST) if self.net.consumers[int(op.outputs[0])]]
        return [op for op in constants if len(op.params.array(7, "<f4"))]

    def _rotary_frequencies(self) -> Array:
        cosines = [op for op in self.net.ops if op.is_a(OpType.UNARY, schema.COSINE)]
        if not cosines:
            return self._frequencies_from_tables()
        product = self.net.before(cosines[0].inputs[0])
        constants = [op for op in map(self.net.before, product.inputs) if op.kind == OpType.CONST]
        if len(cosines) > 1 or len(constants) != 1:
            raise Unsupported("it has more than one kind of rotary embedding")
        self._used.add(constants[0])
        return read_blob(constants[0].params).ravel().copy()

    def _frequencies_from_tables(self) -> Array:
        tables = {op: read_blob(op.params) for op in self._float_constants() if len(op.params.array(0)) == 2}
        self._used.update(tables)
        low = [table.astype(np.float64) for table in tables.values() if len(table) == ROTARY_TABLE_ROWS]
        if len(low) != 2:
            raise Unsupported("it has no rotary embedding of a known form")
        sine, cosine = sorted(low, key=lambda table: table[0, 0])
        if (cosine[0] != 1).any():
            raise Unsupported("its rotary embedding is scaled (YaRN or LongRoPE)")
        turns, last = cosine + 1j * sine, ROTARY_TABLE_ROWS - 1
        # The tables hold six decimals: row 1 gives each frequency roughly, the last row what is left.
        rough = np.angle(turns[1])
        return (rough + np.angle(turns[last] * np.exp(-1j * rough * last)) / last).astype(np.float32)

    def _refuse_leftovers(self) -> None:
        for op in self._float_constants():
            if op not in self._used:
                raise Unsupported(f"it computes with the constant {op.name}, which a pack would leave unused")
        final = self.norms[names.FINAL_NORM]
        for op in self.net.of_kind(OpType.LAYER_NORM):
            # One exporter stores the final norm twice, once for an output that nothing reads.
            if op not in self._used and not np.array_equal(self.records.gamma(op.name, op.params), final):
                raise Unsupported(f"it has the extra norm {op.name}, which a pack would leave unused")
