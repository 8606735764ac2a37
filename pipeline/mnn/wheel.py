"""Run a few ops of a graph in the `mnn` package, in float32. MNN crashes on a graph that it cannot load."""

import ctypes
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.errors import CouldNotFinish
from pipeline.files.atomic import scratch
from pipeline.graph.ir import Array, Shape
from pipeline.mnn import schema
from pipeline.mnn.program import Body, Node, Program, input_node, unfused

LAYOUTS = {"NCHW": schema.NCHW, "NHWC": schema.NHWC, "NC4HW4": schema.PACKED}


@dataclass(frozen=True)
class Value:
    """A tensor's numbers in plain order, and how MNN lays them out."""

    array: Array
    layout: int = schema.NCHW


@dataclass(frozen=True)
class Probed:
    """What is known of a tensor before any weight is read."""

    shape: Shape
    layout: int
    is_float: bool
    values: Array | None = None


@cache
def _expr() -> Any:
    """MNN describes the CPU on the standard output when it starts, where a command's result belongs."""
    flush, kept = ctypes.CDLL(None).fflush, os.dup(1)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            import MNN

            (MNN.expr.const([0.0], [1]) + 1).read()
        finally:
            flush(None)
            os.dup2(kept, 1)
            os.close(kept)
    return MNN.expr


def _layout(variable: Any) -> int:
    return LAYOUTS[str(variable.data_format).rpartition(".")[2]]


def _variable(value: Value) -> Any:
    expr, array = _expr(), value.array
    dtype = expr.float if array.dtype == np.float32 else expr.int
    plain = expr.placeholder(
        list(array.shape), expr.NHWC if value.layout == schema.NHWC else expr.NCHW, dtype
    )
    plain.write(np.ascontiguousarray(array).ravel())
    return expr.convert(plain, expr.NC4HW4) if value.layout == schema.PACKED else plain


def _value(variable: Any) -> Value:
    expr, layout = _expr(), _layout(variable)
    plain = expr.convert(variable, expr.NCHW) if layout == schema.PACKED else variable
    return Value(np.array(plain.read()).reshape(plain.shape), layout)


class Section:
    """Ops that MNN loads once, with only their own weights, and runs on any number of inputs."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[str], weights: Path, work: Path) -> None:
        self.nodes = [member for node in nodes for member in unfused(node)]
        made = {name for node in self.nodes for name in node.outputs}
        self.inputs = list(dict.fromkeys(n for node in self.nodes for n in node.inputs if n not in made))
        self.outputs, self.weights, self.work = list(outputs), weights, work
        self._module: Any = None

    def _load(self, feeds: Mapping[str, Value]) -> Any:
        _expr()
        import MNN

        given = [(name, feeds[name]) for name in self.inputs]
        declared = [input_node(n, [-1] * v.array.ndim, v.layout, v.array.dtype.name) for n, v in given]
        with _as_file(Body([*declared, *self.nodes], self.inputs, self.outputs), self.work) as path:
            path.with_suffix(".mnn.weight").symlink_to(self.weights.absolute())
            # Without a runtime of its own, a module starts four threads whatever it is told. They wait by
            # spinning, and a forked process would wait for them for ever.
            self._runtime = MNN.nn.create_runtime_manager(({"backend": 0, "numThread": 1},))
            return MNN.nn.load_module_from_file(
                str(path), self.inputs, self.outputs, rearrange=True, runtime_manager=self._runtime
            )

    def __call__(self, feeds: Mapping[str, Value], only: Sequence[str] = ()) -> dict[str, Value]:
        """All outputs, or `only` some."""
        if self._module is None:
            self._module = self._load(feeds)
        results = self._module.onForward([_variable(feeds[name]) for name in self.inputs])
        if len(results) != len(self.outputs):
            raise CouldNotFinish(f"MNN's own runtime cannot run the ops that compute {self.outputs[0]}.")
        return {name: _value(results[self.outputs.index(name)]) for name in only or self.outputs}


@contextmanager
def _as_file(body: Body, work: Path) -> Iterator[Path]:
    with scratch(work) as folder:
        (folder / "ops.mnn").write_bytes(Program(body).write())
        yield folder / "ops.mnn"


def _computed(variable: Any) -> Array | None:
    try:
        return _value(variable).array
    except SystemError:
        # Outside a whole graph, MNN cannot compute everything that it can measure.
        return None


def probe(
    body: Body, input_shapes: Iterable[Mapping[str, Shape]], constants: set[str], work: Path
) -> list[dict[str, Probed]]:
    """MNN's own shape inference, once for each set of input shapes. It also computes `constants`.

    A tensor is left out if MNN cannot tell its shape.
    """
    found = []
    with _as_file(body, work) as path:
        for shapes in input_shapes:
            variables = _expr().load_as_dict(str(path))
            for name in shapes.keys() & variables.keys():
                variables[name].resize(list(shapes[name]))
            known = {}
            # In the ops' order, or MNN recurses through the whole model at once.
            for name in (name for node in body.nodes for name in node.outputs):
                variable = variables.get(name)
                if variable is not None and variable.valid:
                    values = _computed(variable) if name in constants else None
                    is_float = variable.dtype == _expr().float
                    known[name] = Probed(tuple(variable.shape), _layout(variable), is_float, values)
            found.append(known)
    return found
