"""What the check needs to know of a layout. The rest of it is the same for all of them."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.check.integers import sum_integers
from pipeline.check.measures import FLOAT16_MAX, rounded
from pipeline.jobs.graph import Job
from pipeline.mnn.driver import Driver
from pipeline.mnn.simulate import Call, Feeds
from pipeline.settings import Limits
from pipeline.spec import PackSpec

HOST = "host"


@dataclass(frozen=True)
class Replies:
    """Two greedy replies to one prompt: of the CPU model `alone`, and after the pack has read the prompt.

    `kl` and `same` compare the two choices at each token, with both sides fed the first reply.
    `clipped` counts, by integer type, the prompt's values that lay outside their range.
    """

    alone: list[int]
    with_pack: list[int]
    kl: list[float]
    same: list[bool]
    clipped: Counter[str] = field(default_factory=Counter)


class LayoutCheck(ABC):
    """It asks the layout for nothing that it checks: a fault in what writes a pack must not excuse itself."""

    @abstractmethod
    def config(self, spec: PackSpec, shipped: dict[str, Any]) -> dict[str, Any]:
        """The values that the `shipped` configs must have where they differ from the CPU model's."""

    @abstractmethod
    def require_driver(self, spec: PackSpec, driver: Driver, shown_as: str) -> None:
        """What can be told from the driver's constants, without running it."""

    @abstractmethod
    def jobs(self, spec: PackSpec, driver: Driver, limits: Limits) -> dict[str, Job]:
        """The work that holds for every chip. The job named HOST runs the driver."""

    def sampling(self, spec: PackSpec, driver: Driver, limits: Limits) -> Job:
        """The job whose result lists the parts to emulate under "samples", and which leaves a sample of each.

        The part with the least headroom comes first.
        """
        return self.jobs(spec, driver, limits)[HOST]

    def self_test(self, spec: PackSpec) -> Job | None:
        """The job that makes the pack's self-test from the CPU model alone, if the layout ships one.

        The job named HOST must then leave the pack's answer to the same prompt.
        """
        return None

    def summary(self, results: dict[str, Any]) -> dict[str, Any]:
        """The figures for the manifest, from those jobs' results."""
        host = results[HOST]
        layers, logits, positions = host["layers"], host["logits"], host["positions"]["position"]
        peak, layer = max((layer["peak"], -index) for index, layer in enumerate(layers))

        def worst(figure: str) -> dict[str, float]:
            return {name: max(layer[figure].get(name, 0) for layer in layers) for name in layers[0][figure]}

        return {
            "reply": host["reply"],
            "tokens": len(positions),
            "last_position": positions[-1],
            "graph_error": worst("graph_error")
            | ({"logits": logits["graph_error"]} if "graph_error" in (logits or {}) else {}),
            "mean_graph_error": max(layer["mean_graph_error"] for layer in layers),
            "against_download": {
                "drift": worst("drift"),
                **{name: logits[name] for name in ("kl", "top1") if logits},
            },
            "float16": {"layer": -layer, "peak": peak, "headroom": rounded(FLOAT16_MAX / max(peak, 1))},
            "mnn_runtime": results["mnn"],
            **sum_integers(layers),
        }

    @abstractmethod
    def calls(
        self, spec: PackSpec, prompt: int | None, out: Path, work: Path
    ) -> tuple[list[int], list[Call]]:
        """A job: the tokens that `npupack check` drives the real files with, and the engine's calls."""

    @abstractmethod
    def compare(
        self,
        spec: PackSpec,
        limits: Limits,
        tokens: list[int],
        calls: list[Call],
        outputs: list[Feeds],
        *folders: Path,
    ) -> dict[str, Any]:
        """A job: what the driver answered to those calls, against the CPU model."""

    @abstractmethod
    def replies(
        self, spec: PackSpec, driver: Driver, limits: Limits, prompt: list[int], count: int, work: Path
    ) -> Replies:
        """`count` tokens of each reply, whether or not it stops sooner. For worker processes."""
