"""The baseline: the stock route's export and compile steps, as far as they run without the SDK.

python -m benchmarks.stock export CHECKPOINT OUT
python -m benchmarks.stock npu|cpu EXPORTED OUT      (where attention runs)
"""

import os
import sys
from pathlib import Path

import numpy as np

from pipeline.chips import CHIPS
from pipeline.graph import interface
from pipeline.graph.decoder import Decoder
from pipeline.graph.ir import Graph, PerAxis, Tensor
from pipeline.layouts.choose import plan_spec
from pipeline.layouts.decoder import DecoderPart
from pipeline.mnn.weights import Matrix
from pipeline.qnn.compiler import Target, embedded_libraries
from pipeline.qnn.htp import Context
from pipeline.schemes.fp16 import FP16_SCHEME, EightBitScheme
from pipeline.settings import Settings
from pipeline.source.convert import llmexport
from pipeline.spec import CpuModel

TARGET = Target(CHIPS["v75"], share_weights=True, fuse_activations=True)


class StockDecoder(Decoder):
    """Whole projections, and attention as MNN's QNN backend lays it out. It has no K and V output."""

    def build(self) -> Graph:
        graph = super().build()
        graph.outputs = [tensor for tensor in graph.outputs if tensor.name != interface.NEW_KV]
        graph = graph.pruned()
        graph.inputs = [tensor for tensor in graph.inputs if any(tensor in op.inputs for op in graph.ops)]
        return graph

    def slices(self, x: Tensor, name: str, width: int, scale: float = 1) -> list[Tensor]:
        return super().slices(x, name, sys.maxsize, scale)

    def project_heads(self, x: Tensor, name: str, norm: str | None = None, scale: float = 1) -> list[Tensor]:
        """[1, rows, heads, head_dim], unscaled."""
        b, size = self.b, self.arch.head_dim
        flat = self.linear(x, name)
        heads = b.reshape(flat, 1, self.rows, flat.shape[1] // size, size)
        if norm in self.piece.norms:
            heads = self.norm(heads, norm)
        self.rotary = {key: b.reshape(table, 1, self.rows, 1, size) for key, table in self.rotary.items()}
        return [self.rotate(heads) if norm else heads]

    def attend(self, q: list[Tensor], k: list[Tensor], v: list[Tensor]) -> Tensor:
        b, arch = self.b, self.arch

        def repeat(x: Tensor) -> Tensor:
            group = arch.heads // arch.kv_heads
            return (
                b.concat([head for head in b.split(x, arch.kv_heads, 1) for _ in range(group)], 1)
                if group > 1
                else x
            )

        query = b.multiply(
            b.transpose(q[0], 0, 2, 1, 3), b.constant("scale", np.full((1, 1, 1, 1), arch.head_dim**-0.5))
        )
        (past_k, new_k), (past_v, new_v) = (
            self.exchange_state([b.transpose(x[0], 0, 2, 1, 3)]) for x in (k, v)
        )
        recent = b.add(b.matmul(query, repeat(new_k), transposed=True), self.inputs[interface.CHUNK_MASK])
        mask = b.tile(self.history_mask, 1, arch.heads, self.rows, 1)
        earlier = b.add(b.matmul(query, repeat(past_k), transposed=True), mask)
        mixed = b.matmul(b.softmax(b.concat([recent, earlier], 3)), repeat(b.concat([new_v, past_v], 2)))
        return b.reshape(b.transpose(mixed, 0, 2, 1, 3), self.rows, arch.heads * arch.head_dim)


class CpuAttentionDecoder(StockDecoder):
    """Stock's default: Q, K and V leave the graph, and attention's result comes back in."""

    def attend(self, q: list[Tensor], k: list[Tensor], v: list[Tensor]) -> Tensor:
        b = self.b
        for name, (x,) in zip("qkv", (q, k, v), strict=True):
            b.output(name, b.cast(x, "float32"))
        self.new_kv += [*k, *v]
        return b.cast(
            b.input("attended", (self.rows, self.arch.heads * self.arch.head_dim), "float32"), "float16"
        )


class AsExported(EightBitScheme):
    """The integers of an 8-bit per-channel export, read as they lie."""

    def store(self, name: str, matrix: Matrix) -> Tensor:
        integers = (np.frombuffer(matrix.data.read(), np.uint8) ^ 0x80).view(np.int8).reshape(matrix.rows, -1)
        scales = np.frombuffer(matrix.alpha.read(), np.float32)
        return Tensor(name, integers.shape, "int8", integers, PerAxis(scales))


def stock_graphs(part: DecoderPart, decoder: type[Decoder]) -> list[Graph]:
    """The part's graphs as that decoder describes them, without their weights."""
    return [decoder(part.piece, graph.name, graph.rows, graph.slots).build() for graph in part.graphs]


def export(checkpoint: Path, out: Path) -> None:
    """llmexport as it comes, on all cores, with only its telemetry blocked."""
    module = llmexport.load_exporter()
    os.chdir(checkpoint.parent)
    sys.argv = [
        "llmexport",
        "--path",
        checkpoint.name,
        "--dst_path",
        str(out),
        "--export",
        "mnn",
        "--mnnconvert",
        "",
    ]
    sys.argv += ["--quant_bit", "8", "--quant_block", "0", "--sym"]
    module.main()


def compile_serially(exported: Path, out: Path, decoder: type[Decoder]) -> None:
    scheme = AsExported(FP16_SCHEME.limits, ())
    out.mkdir()
    for part in plan_spec(CpuModel(exported, []), Settings()).parts:
        graphs = scheme.encode(stock_graphs(part, decoder)).graphs
        context = Context(embedded_libraries(), TARGET).compile(graphs)
        context.save(out / Path(part.path).name)
        context.backend.call("contextFree", context.handle, None)


if __name__ == "__main__":
    step, source, target = sys.argv[1], *map(Path, sys.argv[2:])
    if step == "export":
        export(source, target)
    else:
        compile_serially(source, target, {"npu": StockDecoder, "cpu": CpuAttentionDecoder}[step])
