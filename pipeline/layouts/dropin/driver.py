"""A dropin pack's llm.mnn: the CPU model's own graph, with each stretch under an If.

    If the prompt is long enough:  cut it into chunks, padding the last; While any is left: the Plugin; join
    else:                          the CPU model's own ops

The driver cuts the prompt, and not MNN's engine. When the engine does, it loses images, and gets an
8-bit history wrong.

A phone's CPU computes in float16, and MNN converts whatever reaches it in another form. Inside an If, it
skips that conversion when the tensor has the address of the last one, and silently uses the old values.
So no subgraph may take a tensor that needs converting. x86 never shows this fault.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from pipeline.layouts.dropin.cut import Cut, Stretch
from pipeline.layouts.dropin.translate import Rows
from pipeline.mnn import schema
from pipeline.mnn.driver import FLOAT, INT
from pipeline.mnn.program import NO_TABLE, Body, Node, blob, input_node, ints, new_node
from pipeline.mnn.schema import ATTENTIONS, OpType

EMBEDDINGS, CONDITION, SIZE = "input_ids", "npu/condition", "npu/size"


def fewest_rows(sizes: Sequence[int]) -> int:
    """The NPU pays for a whole chunk however few rows are real, so a shorter prompt stays on the CPU."""
    return min(max(2, min(sizes) // 4), 64)


def write_driver(cut: Cut, sizes: Sequence[int], plugins: Sequence[Node]) -> bytes:
    """`plugins` has each stretch's Plugin op, which takes its feeds and gives what it produces."""
    main, subgraphs, waiting = _Ops(), _Subgraphs(cut, sizes), iter(plugins)
    is_long, converted = "", set[str]()
    for piece in cut.pieces:
        if not isinstance(piece, Stretch):
            main.nodes += piece
            converted.update(name for node in piece if node.kind in ATTENTIONS for name in node.outputs)
            continue
        if not is_long:
            tokens = main.count(EMBEDDINGS, cut.rows[EMBEDDINGS].width)
            is_long = main.binary(schema.GREATER_EQUAL, tokens, fewest_rows(sizes))
        body = piece.body
        inputs = [name if name in converted else main.converted(name) for name in body.inputs]
        main.choose(is_long, subgraphs.add(piece, next(waiting)), inputs, body.inputs, body.outputs)
        converted.update(body.outputs)
    return replace(
        cut.program, main=replace(cut.program.main, nodes=main.nodes), subgraphs=subgraphs.bodies
    ).write()


class _Ops:
    """Appends ops. A number among their inputs becomes a constant."""

    def __init__(self, nodes: Sequence[Node] = ()) -> None:
        self.nodes = list(nodes)

    def op(self, kind: OpType, inputs: Sequence[Any], params: Any = NO_TABLE) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(new_node(kind, names, [f"npu/{len(self.nodes)}"], params))
        return self.nodes[-1].name

    def constant(self, values: Any) -> str:
        return self.op(OpType.CONST, [], blob(np.array(values, np.int32)))

    def binary(self, operation: int, first: Any, second: Any) -> str:
        return self.op(OpType.BINARY, [first, second], {0: operation, 1: INT})

    def converted(self, tensor: str) -> str:
        """The same values, in the form that the CPU computes in."""
        one = self.op(OpType.CONST, [], blob(np.array(1, np.float32)))
        return self.op(OpType.BINARY, [tensor, one], {0: schema.MULTIPLY, 1: FLOAT})

    def in_float32(self, tensor: str) -> str:
        """MNN has no float16 Cast, so this one takes and gives float32 on every CPU."""
        return self.op(OpType.CAST, [tensor], {0: FLOAT, 1: FLOAT})

    def rows(self, tensor: str, begin: Any, end: str) -> str:
        return self.op(OpType.STRIDED_SLICE, [tensor, begin, end, [0], [1]], {0: INT, 1: FLOAT, 7: 1})

    def count(self, tensor: str, width: int) -> str:
        """How many times a tensor holds `width` numbers."""
        return self.binary(schema.DIVIDE, self.op(OpType.SIZE, [tensor]), width)

    def reshape(self, tensor: str, *dims: int) -> str:
        return self.op(OpType.RESHAPE, [tensor], {0: ints(*dims), 1: np.uint8(schema.NCHW)})

    def convert(self, tensor: str, source: int, target: int) -> str:
        return self.op(OpType.CONVERT_TENSOR, [tensor], {0: np.uint8(source), 1: np.uint8(target)})

    def flatten(self, tensor: str, rows: Rows) -> str:
        """As [tokens, width]."""
        if rows.layout == schema.PACKED:
            tensor = self.convert(tensor, schema.PACKED, schema.NCHW)
        flat = self.reshape(tensor, -1, rows.width)
        return self.convert(flat, schema.NHWC, schema.NCHW) if rows.layout == schema.NHWC else flat

    def restore(self, flat: str, rows: Rows) -> str:
        """The reverse of `flatten`."""
        if rows.layout == schema.NHWC:
            flat = self.convert(flat, schema.NCHW, schema.NHWC)
        shaped = self.reshape(flat, *rows.dims)
        return self.convert(shaped, schema.NCHW, schema.PACKED) if rows.layout == schema.PACKED else shaped

    def choose(
        self,
        condition: str,
        bodies: Sequence[str],
        inputs: Sequence[str],
        known_as: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        """An If, whose two bodies know the inputs by the same names."""
        aliases = [{0: [name]} for name in (CONDITION, *known_as)]
        node = new_node(OpType.IF, [condition, *inputs], outputs, {0: bodies[0], 1: bodies[1], 2: aliases})
        self.nodes.append(replace(node, name=f"if/{bodies[0]}"))

    def call(self, true: str, name: str, body: Body, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """MNN has no other way into a subgraph than an If."""
        self.choose(true, [name, name], inputs, body.inputs, outputs)


class _Subgraphs:
    """MNN keeps what a subgraph last took and gave. So all that handles a whole prompt is in subgraphs that
    stretches of the same shape share, and a long prompt's copies are kept once and not for every layer.
    """

    def __init__(self, cut: Cut, sizes: Sequence[int]) -> None:
        self.cut, self.sizes = cut, sorted(sizes, reverse=True)
        self.bodies: dict[str, Body] = {}
        self._shared: dict[object, str] = {}

    def add(self, stretch: Stretch, plugin: Node) -> tuple[str, str]:
        """The names of the stretch's NPU branch and CPU branch."""
        body, rows = stretch.body, self.cut.rows
        feeds = tuple(rows[name] for name in stretch.feeds)
        # The first feed tells the number of tokens. An output may be an input that the NPU leaves as it is.
        passed = list(
            dict.fromkeys([stretch.feeds[0], *(n for n in stretch.results.values() if n in body.inputs)])
        )
        sources = [*passed, *stretch.produced]
        results = tuple((sources.index(stretch.results[name]), rows[name]) for name in body.outputs)
        pick, chunks = self._share(self._pick, len(feeds)), [SIZE, *_numbered("padded", len(feeds))]

        step = _Ops(_step_inputs(len(feeds)))
        step.call("goes_on", pick, self.bodies[pick], ["step", *chunks], plugin.inputs)
        step.nodes.append(plugin)
        # While stacks in float32. If it has to convert the chunks, it takes them all for the first one.
        given = ["goes_on", *chunks, *map(step.in_float32, plugin.outputs)]
        self.bodies[loop := f"{plugin.name}/step"] = Body(step.nodes, ["step", "goes_on", *chunks], given)

        declared = [self._input(name) for name in body.inputs]
        npu, stacks = (
            _Ops([input_node(CONDITION, (), dtype="int32"), *declared]),
            _numbered("stack", len(plugin.outputs)),
        )
        split = self._share(self._split, feeds)
        npu.call(CONDITION, split, self.bodies[split], stretch.feeds, ["count", *chunks])
        # MNN's While runs its body `count` times, and stacks what that gives beyond what it carries along.
        outputs = [*_numbered("carried", len(chunks)), *stacks]
        npu.nodes.append(new_node(OpType.WHILE, ["count", CONDITION, *chunks], outputs, {1: loop}))
        join = self._share(self._join, tuple(rows[name] for name in passed), len(stacks), results)
        npu.call(CONDITION, join, self.bodies[join], [*passed, *stacks], body.outputs)

        names = f"{plugin.name}/npu", f"{plugin.name}/cpu"
        self.bodies[names[0]] = Body(npu.nodes, [CONDITION, *body.inputs], body.outputs)
        self.bodies[names[1]] = replace(body, nodes=[*declared, *body.nodes])
        return names

    def _input(self, name: str) -> Node:
        tensor, rows = self.cut.tensors[name], self.cut.rows.get(name)
        return input_node(name, rows.dims if rows else [-1] * len(tensor.shape), tensor.layout)

    def _share(self, write: Callable[..., Body], *arguments: object) -> str:
        if (key := (write.__name__, arguments)) not in self._shared:
            self._shared[key] = name = f"npu{write.__name__}{len(self._shared)}"
            self.bodies[name] = write(*arguments)
        return self._shared[key]

    def _split(self, feeds: Sequence[Rows]) -> Body:
        """The number of chunks, their size, and each feed with its padding."""
        inputs = _numbered("feed", len(feeds))
        ops = _Ops(
            [input_node(name, rows.dims, rows.layout) for name, rows in zip(inputs, feeds, strict=True)]
        )
        tokens = ops.count(inputs[0], feeds[0].width)
        # The smallest size that holds all tokens, or else the largest.
        size = ops.constant(self.sizes[0])
        for larger, smaller in pairwise(self.sizes):
            saved = ops.binary(
                schema.MULTIPLY, ops.binary(schema.LESS_EQUAL, tokens, smaller), larger - smaller
            )
            size = ops.binary(schema.SUBTRACT, size, saved)
        count = ops.binary(
            schema.DIVIDE, ops.binary(schema.ADD, tokens, ops.binary(schema.SUBTRACT, size, 1)), size
        )
        missing = ops.binary(schema.SUBTRACT, ops.binary(schema.MULTIPLY, count, size), tokens)
        padding, outputs = ops.binary(schema.MULTIPLY, missing, [[0, 1], [0, 0]]), [count]
        outputs.append(
            ops.binary(schema.DIVIDE, ops.binary(schema.ADD, tokens, missing), ops.reshape(count, 1))
        )
        for name, rows in zip(inputs, feeds, strict=True):
            outputs.append(ops.op(OpType.PADDING, [ops.flatten(name, rows), padding]))
        return Body(ops.nodes, inputs, outputs)

    def _pick(self, count: int) -> Body:
        """One chunk of each feed.

        A slice reads `step` when it is planned, where a gather would convert it.
        """
        ops = _Ops([node for node in _step_inputs(count) if node.name != "goes_on"])
        inputs = [node.name for node in ops.nodes]
        begin = ops.binary(schema.MULTIPLY, "step", SIZE)
        end = ops.binary(schema.ADD, begin, SIZE)
        outputs = [ops.rows(name, begin, end) for name in _numbered("padded", count)]
        return Body(ops.nodes, inputs, outputs)

    def _join(self, passed: Sequence[Rows], stacks: int, results: Sequence[tuple[int, Rows]]) -> Body:
        """Each result without its padding, and laid out as the CPU branch gives it."""
        inputs = _numbered("source", len(passed) + stacks)
        ops = _Ops(
            [input_node(name, rows.dims, rows.layout) for name, rows in zip(inputs, passed, strict=False)]
        )
        ops.nodes += [input_node(name, (-1, -1, -1)) for name in inputs[len(passed) :]]
        end, outputs = ops.reshape(ops.count(inputs[0], passed[0].width), 1), []
        for source, rows in results:
            if source < len(passed):
                flat = ops.flatten(inputs[source], passed[source])
            else:
                # The stack must enter through an op that takes it as it is.
                stack = ops.in_float32(inputs[source])
                flat = ops.rows(ops.reshape(stack, -1, rows.width), [0], end)
            outputs.append(ops.restore(flat, rows))
        return Body(ops.nodes, inputs, outputs)


def _numbered(stem: str, count: int) -> list[str]:
    return [f"npu/{stem}{number}" for number in range(count)]


def _step_inputs(count: int) -> list[Node]:
    numbers = [input_node(name, (), dtype="int32") for name in ("step", "goes_on")]
    padded = [input_node(name, (-1, -1)) for name in _numbered("padded", count)]
    return [*numbers, input_node(SIZE, (1,), dtype="int32"), *padded]
