"""One Plugin op of a pack's llm.mnn, and how MNN's runtime calls the binary behind it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flatbuffers import flexbuffers

from pipeline.check import verdict
from pipeline.check.history import History
from pipeline.graph.ir import Array, Shape
from pipeline.mnn.net import Op, read_blob


@dataclass(frozen=True)
class Call:
    """The inputs for a chunk of `count` real tokens from `position` on."""

    feeds: dict[str, Array]
    position: int
    count: int


@dataclass(frozen=True)
class Plugin:
    """`input_dims` and `output_shapes` have one entry per graph."""

    path: str
    inputs: list[str]
    outputs: list[str]
    graphs: list[str]
    input_dims: list[list[int]]
    output_shapes: list[list[Shape]]
    state_shapes: list[Shape]

    @classmethod
    def read(cls, op: Op) -> "Plugin":
        attributes = {attribute.text(3): attribute for attribute in op.params.tables(1)}
        inputs, outputs, graphs = (
            attributes[key].table(7).texts(0) for key in ("inputs", "outputs", "allGraphName")
        )
        dims = attributes["allInputShape"].table(7).array(1).reshape(len(graphs), -1).tolist()
        shapes = [
            [
                tuple(attributes[f"o_{graph}_{index}"].table(6).array(0).tolist())
                for index in range(len(outputs))
            ]
            for graph in range(len(graphs))
        ]
        states = []
        if "state" in attributes:
            state = flexbuffers.Loads(read_blob(attributes["state"].table(6)).tobytes())
            axis = state["axis"]
            states = [(*shape[:axis], state["max_length"], *shape[axis + 1 :]) for shape in state["shape"]]
        return cls(attributes["path"].text(0), inputs, outputs, graphs, dims, shapes, states)

    def run(
        self, calls: Sequence[Call], execute: Callable[[str, dict[str, Array], int], dict[str, Array]]
    ) -> list[dict[str, Array]]:
        """`execute` takes a graph's name, its feeds with the history, and the count of real rows."""
        history, results = History(self.state_shapes) if self.state_shapes else None, []
        for call in calls:
            dims = [dim for name in self.inputs for dim in call.feeds[name].shape]
            if dims not in self.input_dims:
                raise verdict.failure(
                    self.path, f"llm.mnn has no graph for the input shapes {dims}", "its chunk sizes"
                )
            graph = self.input_dims.index(dims)
            outputs = execute(
                self.graphs[graph], call.feeds | (history.feeds() if history else {}), call.count
            )
            if [outputs[name].shape for name in self.outputs] != self.output_shapes[graph]:
                raise verdict.failure(
                    self.path, "llm.mnn declares other output shapes than it has", "another pack's llm.mnn"
                )
            if history:
                history.append(outputs, call.position, call.count)
            results.append({name: outputs[name] for name in self.outputs})
        return results
