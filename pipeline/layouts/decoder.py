"""The layouts that run whole layers on the NPU, attention too: `standalone` and `handoff`.

Each layer is a binary of its own. With two in one, the compiler spills to memory and takes longer per layer.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from pipeline import architecture as names
from pipeline.graph import interface, rotary
from pipeline.graph.decoder import Balance, Decoder, Piece, Role
from pipeline.graph.integer_decoder import IntegerDecoder
from pipeline.graph.ir import Array, Graph, by_token
from pipeline.mnn import schema
from pipeline.mnn.driver import FLOAT, INT, Driver, NetWriter, Plugin
from pipeline.mnn.model import Model, Tensors, read_model
from pipeline.mnn.schema import OpType
from pipeline.schemes.scheme import Scheme
from pipeline.settings import HANDOFF, Settings
from pipeline.spec import CpuModel, GraphSpec, Layout, PackSpec, Part

# A host that sets "hidden_states": true reads every layer's new K and V from this output of the driver.
KEYS_AND_VALUES = "hidden_states"
ABRIDGED_HEAD = 16384
FIXED_SHAPES = (
    "The decoder's layers are rewritten as fixed-shape graphs with a fixed history length, and compiled "
    "into QNN context binaries for one chip at a time."
)
ROTARY_TABLES = "Rotary cosines and sines are precomputed as 32-bit tables from the model's own frequencies."


@dataclass(frozen=True, eq=False, kw_only=True)
class DecoderPart(Part):
    """A layer, or the final norm and lm_head."""

    piece: Piece

    @property
    def weights(self) -> int:
        return sum(matrix.rows * matrix.columns for matrix in self.piece.linears.values())

    def attention(self, graph: GraphSpec) -> int:
        arch = self.piece.arch
        return 2 * arch.heads * arch.head_dim * (graph.slots + graph.rows) if graph.slots else 0

    def rows_for(self, tokens: int) -> int:
        return 1 if self.piece.role == Role.HEAD else tokens

    def abridged(self) -> tuple[Part, float]:
        """lm_head is many slices that are all alike."""
        arch = self.piece.arch
        if self.piece.role != Role.HEAD or arch.vocabulary <= ABRIDGED_HEAD:
            return self, 1
        linears = {names.HEAD: self.piece.linears[names.HEAD].first_rows(ABRIDGED_HEAD)}
        piece = replace(self.piece, arch=replace(arch, vocabulary=ABRIDGED_HEAD), linears=linears)
        return replace(self, piece=piece), arch.vocabulary / ABRIDGED_HEAD

    def describe(self) -> list[Graph]:
        decoder = IntegerDecoder if self.piece.balance else Decoder
        return [decoder(self.piece, graph.name, graph.rows, graph.slots).build() for graph in self.graphs]

    def by_token(
        self, graph: Graph, feeds: Mapping[str, Array], outputs: Mapping[str, Array]
    ) -> Iterator[tuple[str, Array, Array | None]]:
        values = {
            t.name: t.encoding.decode(outputs[t.name]) if t.encoding else outputs[t.name]
            for t in graph.outputs
        }
        factors = self.state_factors()
        for index, name in enumerate("KV"):
            if (state := interface.STATE_OUT.format(index)) in values:
                label = f"8-bit {name}" if outputs[state].dtype == np.uint8 else name
                yield label, by_token(values[state] * factors[index]), None
        for index, name in enumerate("KV" if interface.NEW_KV in values else ""):
            yield name, by_token(values[interface.NEW_KV][index, None] * factors[index]), None
        if interface.HIDDEN_OUT in values:
            yield "hidden", by_token(values[interface.HIDDEN_OUT]), by_token(feeds[interface.HIDDEN_IN])
        if interface.LOGITS in values:
            yield "logits", values[interface.LOGITS][0], None

    def state_factors(self) -> Array:
        """What undoes the balance of its K and V, as [2, KV heads, 1, head size] or as ones."""
        balance = self.piece.balance
        return np.stack([balance.keys, balance.values])[:, :, None] if balance else np.ones(2, np.float32)

    @cached_property
    def _digests(self) -> dict[str, str]:
        return Tensors(dict(self.piece.linears), dict(self.piece.norms)).digests()

    def key(self) -> object:
        centre = None if self.piece.key_centre is None else self.piece.key_centre.tobytes()
        return (
            self.graphs,
            self.scheme,
            replace(self.piece, linears={}, norms={}, key_centre=None),
            centre,
            self._digests,
        )

    def loaded(self) -> Self:
        linears = {name: matrix.loaded() for name, matrix in self.piece.linears.items()}
        return replace(self, piece=replace(self.piece, linears=linears))


def decoder_parts(spec: PackSpec) -> list[DecoderPart]:
    return [part for part in spec.parts if isinstance(part, DecoderPart)]


@dataclass(frozen=True)
class DecoderLayout(Layout):
    """With `replies`, the NPU has lm_head. Without, its last part gives only the last layer's K and V."""

    replies: bool

    def plan(
        self, cpu: CpuModel, settings: Settings, scheme: Scheme, shipped: Driver | None = None
    ) -> PackSpec:
        model = read_model(cpu.folder)
        layers, settings = model.arch.layers, settings.for_width(model.arch.hidden)
        roles = [Role.LAYER] * (layers - 1) + (
            [Role.LAYER, Role.HEAD] if self.replies else [Role.KEYS_AND_VALUES]
        )
        # The first packs kept K's bias whole.
        centred = shipped is None or interface.COS_LESS_ONE in shipped.plugins[0].inputs
        parts = [
            decoder_part(model, index, role, settings, scheme, centred) for index, role in enumerate(roles)
        ]
        return PackSpec(cpu, model.configs, settings, self, scheme, tuple(parts), model)

    def settings_of(self, driver: Driver) -> dict[str, Any] | None:
        first, last = driver.plugins[0], driver.plugins[-1]
        if last.outputs != [interface.LOGITS if self.replies else interface.NEW_KV]:
            return None
        tiers = sorted({dims[-1] for dims in first.input_dims}) if interface.TIER in first.inputs else []
        shown = {"chunks": sorted({dims[0] for dims in first.input_dims}), "tiers": tiers}
        return {**shown, "history": first.history} if first.history else shown

    def config(self, spec: PackSpec) -> dict[str, Any]:
        chunks = list(spec.settings.chunks)
        if self.replies:
            return {"chunk_limits": chunks}
        return {
            # MNN takes no fewer than two sizes.
            "chunk_limits": chunks * 2 if len(chunks) == 1 else chunks,
            KEYS_AND_VALUES: True,
            "npupack_layout": HANDOFF,
            "npupack_history": spec.settings.history,
        }

    def record(self, spec: PackSpec) -> dict[str, Any]:
        layers = [part.path for part in decoder_parts(spec) if part.piece.role != Role.HEAD]
        return {"model": asdict(spec.model.arch), "layer_files": layers}

    def driver(self, spec: PackSpec, orders: Sequence[Sequence[str]]) -> bytes:
        """It looks up the rotary rows, and calls each binary in turn."""
        net, parts = NetWriter(), decoder_parts(spec)
        plugins = [
            Plugin.calling(
                part.path,
                sorted(part.describe(), key=lambda graph: order.index(graph.name)),
                part.scheme.state_bytes,
            )
            for part, order in zip(parts, orders, strict=True)
        ]
        hidden = net.input("input_ids", FLOAT, -1, 1, spec.model.arch.hidden)
        mask = net.input("attention_mask", FLOAT, 1, 1, -1, -1)
        position_ids = net.input("position_ids", INT, 1, -1)
        logits_index = net.input("logits_index", INT, 1)
        shared = _shared_inputs(
            net, spec, plugins[0].inputs, net.reshape("positions", position_ids, -1), mask
        )

        new_kv = []
        for part, plugin in zip(parts, plugins, strict=True):
            if part.piece.role == Role.HEAD:
                # The sampler reads row 0 unless the chunk was padded, so only the rows it asks for go on.
                hidden = net.slice("wanted_rows", hidden, logits_index, 2**31 - 1, 0)
            own = {interface.HIDDEN_OUT: f"hidden_{part.index}", interface.NEW_KV: f"kv_{part.index}"}
            inputs = [{**shared, interface.HIDDEN_IN: hidden}[name] for name in plugin.inputs]
            outputs = [own.get(name, name) for name in plugin.outputs]
            hidden = net.op(OpType.PLUGIN, f"npu_part{part.index}", inputs, plugin.parameters(), outputs)
            new_kv += [own[interface.NEW_KV]] * (interface.NEW_KV in plugin.outputs)
        if not self.replies:
            # MNN wants logits, and silently drops every op that they do not depend on.
            net.slice(interface.LOGITS, net.reshape("last_kv", new_kv[-1], 1, 1, -1), 0, 1, 2)
        _join_keys_and_values(net, parts, new_kv)
        return net.finish([interface.LOGITS, KEYS_AND_VALUES])


def decoder_part(
    model: Model, index: int, role: Role, settings: Settings, scheme: Scheme, centred: bool = True
) -> DecoderPart:
    tensors = model.tensors.of(None if role == Role.HEAD else index)
    key, value = (names.in_layer(index, name) for name in (names.K, names.V))
    linears = (
        {name: tensors.linears[name] for name in (key, value)}
        if role == Role.KEYS_AND_VALUES
        else tensors.linears
    )
    # A norm after the projection leaves no offset to take out.
    bias = linears[key].bias if centred and role != Role.HEAD and model.arch.family != "qwen3" else None
    centre = None if bias is None else rotary.key_centre(bias, model.frequencies, settings.history)
    tiers = (settings.tiers or [settings.history]) if role == Role.LAYER else [0]
    tiered = len(tiers) > 1
    graphs = tuple(
        GraphSpec(f"part{index}_s{rows}" + f"_h{slots}" * tiered, rows, slots)
        for rows in settings.chunks
        for slots in tiers
    )
    ones = np.ones((model.arch.kv_heads, model.arch.head_dim), np.float32)
    balance = (
        Balance(ones, ones, 0 * ones, 0 * ones, np.zeros(model.arch.hidden, np.float32))
        if scheme.calibrates and role != Role.HEAD
        else None
    )
    piece = Piece(model.arch, role, index, linears, tensors.norms, settings.history, tiered, centre, balance)
    label = "lm_head" if role == Role.HEAD else f"layer {index}"
    return DecoderPart(index=index, label=label, graphs=graphs, scheme=scheme, piece=piece)


def _shared_inputs(
    net: NetWriter, spec: PackSpec, wanted: list[str], positions: str, mask: str
) -> dict[str, str]:
    """What every layer is passed beside its hidden state."""
    settings, shared = spec.settings, {}
    for name, table in rotary.rotary_tables(spec.model.frequencies, settings).items():
        if name in wanted:
            shared[name] = net.op(OpType.GATHER, name, [net.constant(f"{name}_table", table), positions])
    floor = net.constant("mask_floor", np.array(interface.MASK_FLOOR, np.float32))
    shared[interface.CHUNK_MASK] = net.binary("chunk_mask", schema.MAXIMUM, mask, floor)
    if interface.TIER in wanted:
        # The shortest tier that holds every token before the chunk.
        tiers = np.array(settings.tiers, np.int32)
        by_position = net.constant("tier_table", tiers[tiers.searchsorted(np.arange(settings.history + 1))])
        slots = net.op(
            OpType.GATHER, "tier_slots", [by_position, net.slice("first_position", positions, 0, 1, 0, INT)]
        )
        zeros = net.constant("tier_zeros", np.zeros((1, 1, 1, settings.history), np.float32))
        shared[interface.TIER] = net.slice(interface.TIER, zeros, 0, slots, 3)
    return shared


def _join_keys_and_values(net: NetWriter, parts: list[DecoderPart], new_kv: list[str]) -> None:
    """The CPU needs the true K and V, so the balance and the centres are undone, in float32."""
    pieces = (part.piece for part in parts)
    centres = [
        np.broadcast_arrays(p.centre, np.float32(p.value_centre)) for p in pieces if p.centre is not None
    ]
    factors = [part.state_factors() for part in parts if part.piece.balance]
    name = "centred_states" if centres else KEYS_AND_VALUES
    joined = net.op(OpType.CONCAT, "balanced_states" if factors else name, new_kv, {0: 0})
    if factors:
        joined = net.binary(name, schema.MULTIPLY, joined, net.constant("balance", np.concatenate(factors)))
    if centres:
        offsets = np.concatenate(centres)[:, :, None]
        net.binary(KEYS_AND_VALUES, schema.ADD, joined, net.constant("key_centres", offsets))


STANDALONE_LAYOUT = DecoderLayout((FIXED_SHAPES, ROTARY_TABLES), replies=True)
HANDOFF_LAYOUT = DecoderLayout(
    (FIXED_SHAPES, ROTARY_TABLES, "The pack gives each layer's keys and values, and has no lm_head."),
    replies=False,
)
