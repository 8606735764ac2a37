"""What a pack consists of: its parts, their graphs and its files. Nothing else works that out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pipeline.files.hashing import FileEntry
from pipeline.graph.ir import Array, Graph
from pipeline.mnn.configs import Configs
from pipeline.mnn.driver import Driver
from pipeline.mnn.simulate import Call, Feeds, RunPlugin, drive
from pipeline.pack.runtime_config import CALIBRATION, DRIVER, binary_path, runtime_configs
from pipeline.schemes.scheme import Encoded, Scheme
from pipeline.settings import Settings


@dataclass(frozen=True)
class CpuModel:
    """The MNN model that the phone's CPU runs, and that a pack is built from."""

    folder: Path
    files: list[FileEntry]

    def key(self) -> object:
        return self.files


@dataclass(frozen=True)
class GraphSpec:
    """One graph of a part: for a chunk of `rows` tokens that attends to `slots` tokens of history."""

    name: str
    rows: int
    slots: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Part(ABC):
    """What one context binary computes. It holds all that its graphs are made from."""

    index: int
    label: str
    graphs: tuple[GraphSpec, ...]
    scheme: Scheme

    @property
    def path(self) -> str:
        """Its place in a chip's folder."""
        return binary_path(self.index)

    @property
    @abstractmethod
    def weights(self) -> int:
        """How many it multiplies each token by."""

    @abstractmethod
    def describe(self) -> list[Graph]:
        """Its graphs in float16, in the order of `graphs`. This reads no weights."""

    def encode(self) -> Encoded:
        """Its graphs as they are compiled. For worker processes."""
        return self.scheme.encode(self.describe())

    @abstractmethod
    def by_token(
        self, graph: Graph, feeds: Mapping[str, Array], outputs: Mapping[str, Array]
    ) -> Iterator[tuple[str, Array, Array | None]]:
        """Each output's everyday name, its [rows, values], and for a residual stream its earlier values."""

    @abstractmethod
    def key(self) -> object:
        """All that decides its graphs, with hashes in place of the weights."""

    @abstractmethod
    def loaded(self) -> Self:
        """The same, holding its weights' bytes, so that it can travel to another machine."""

    def attention(self, graph: GraphSpec) -> int:
        """The multiplications for each token that are not by weights."""
        return 0

    def abridged(self) -> tuple["Part", float]:
        """A part that is quicker to compile, and how many times its cycles this one takes."""
        return self, 1

    def rows_for(self, tokens: int) -> int:
        """The rows that it runs on when the driver gets a whole chunk of this many tokens."""
        return tokens


@dataclass(frozen=True, eq=False)
class PackSpec:
    """One chip's folder, the same for every chip. `model` is the layout's own reading of the CPU model."""

    cpu: CpuModel
    configs: Configs
    settings: Settings
    layout: "Layout"
    scheme: Scheme
    parts: tuple[Part, ...]
    model: Any = field(repr=False)
    calibration: bytes | None = field(default=None, repr=False)

    def key(self) -> object:
        return self.cpu, self.settings, self.layout, self.parts

    def part_at(self, path: str) -> Part:
        return next(part for part in self.parts if part.path == path)

    def small_files(self, orders: Sequence[Sequence[str]] | None = None) -> dict[str, bytes]:
        """Every file but the binaries.

        `orders` has each binary's graph names, if not in the order asked for.
        """
        orders = orders or [[graph.name for graph in part.graphs] for part in self.parts]
        configs = runtime_configs(self.configs.config, self.configs.llm_config, self.layout.config(self))
        calibration = {CALIBRATION: self.calibration} if self.calibration else {}
        return {**configs, DRIVER: self.layout.driver(self, orders), **calibration}


@dataclass(frozen=True)
class Layout(ABC):
    """Who does what: a CPU model goes in, and parts, graphs and a driver come out.

    `modifications` says, for MODIFICATIONS.txt, what the layout changes in a model.
    """

    modifications: tuple[str, ...]

    @abstractmethod
    def plan(
        self, cpu: CpuModel, settings: Settings, scheme: Scheme, shipped: Driver | None = None
    ) -> PackSpec:
        """Refuses a model that it cannot build. For a finished pack, `shipped` shows the choices it made."""

    @abstractmethod
    def settings_of(self, driver: Driver) -> dict[str, Any] | None:
        """The settings that a driver of this layout shows, or None for any other driver."""

    @abstractmethod
    def driver(self, spec: PackSpec, orders: Sequence[Sequence[str]]) -> bytes:
        """qnn/llm.mnn. MNN insists on each binary's graph names in the binary's own order."""

    def chunks(self, spec: PackSpec, tokens: int) -> list[tuple[int, int]]:
        """For each chunk in which the NPU reads a prompt of this length: its tokens, and its rows."""
        sizes, tokens = spec.settings.chunks, min(tokens, spec.settings.history)
        counts = [min(sizes[0], tokens - first) for first in range(0, tokens, sizes[0])]
        return [(count, min(size for size in sizes if size >= count)) for count in counts]

    def drive(self, spec: PackSpec, driver: Driver, calls: list[Call], run_plugin: RunPlugin) -> list[Feeds]:
        """A driver's outputs for the engine's calls. `run_plugin` gets all of one part's calls at once."""
        return drive(driver.net, calls, run_plugin)

    @abstractmethod
    def config(self, spec: PackSpec) -> dict[str, Any]:
        """The keys that it sets in config_qnn.json."""

    @abstractmethod
    def record(self, spec: PackSpec) -> dict[str, Any]:
        """What it adds to a chip's `build` in the manifest."""
