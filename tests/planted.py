"""`python -m tests.planted ...` is npupack with the faults that $PLANT names, in its workers too."""

import os
import subprocess
import sys
import time
from dataclasses import replace

from pipeline import architecture as names
from pipeline.check import passage
from pipeline.cli.main import main
from pipeline.graph import rotary
from pipeline.graph.decoder import Decoder
from pipeline.mnn.decoder_tensors import DecoderTensors
from pipeline.mnn.net import Net
from pipeline.mnn.schema import OpType
from pipeline.qnn.compile import Compilation
from pipeline.qnn.compiler import Target
from pipeline.qnn.htp import Context
from pipeline.spec import PackSpec


def norm_before_transposing(patch):
    """RmsNorm over [1, 32, heads, 32]: right on the host, wrong once compiled."""

    def project_heads(self, x, name, norm=None, scale=1):
        (flat,) = self.slices(x, name, 4096)
        heads = self.b.reshape(flat, 1, self.rows, flat.shape[1] // self.arch.head_dim, self.arch.head_dim)
        heads = self.b.transpose(self.norm(heads, norm, scale) if norm else heads, 0, 2, 1, 3)
        return [self.rotate(heads) if norm else heads]

    patch(Decoder, "project_heads", project_heads)


def reader_swaps_norms(patch):
    read = DecoderTensors.read

    def swapping(self):
        norms, (q, k) = read(self).norms, (names.in_layer(1, name) for name in (names.Q_NORM, names.K_NORM))
        norms[q], norms[k] = norms[k], norms[q]
        return self

    patch(DecoderTensors, "read", swapping)


def another_compile_ships(patch):
    """The binaries of the pack are compiled with an option that the emulated one lacks."""
    write = Compilation.write
    patch(
        Compilation,
        "write",
        lambda self, target, binary: write(self, replace(target, fuse_activations=True), binary),
    )


def the_draft_gets_another_driver(patch):
    """Cosines and sines trade places, but only in the driver that is written out."""
    small_files = PackSpec.small_files

    def swapping(self, orders=None):
        files = small_files(self, orders)
        if orders:
            driver = bytearray(files["qnn/llm.mnn"])
            inputs = Net(driver).of_kind(OpType.PLUGIN)[1].inputs
            inputs[1:3] = inputs[2], inputs[1]
            files["qnn/llm.mnn"] = bytes(driver)
        return files

    patch(PackSpec, "small_files", swapping)


def every_layer_is_large(patch):
    """No fault: a tiny model gets the check of a large one."""
    patch(passage, "LARGE_PART", 0)


def as_first_released(patch):
    """No fault: the compiler fuses SiLU, and K keeps its whole bias."""
    patch(Target.__init__, "__defaults__", (True,))
    patch(rotary, "key_centre", lambda *_: None)


def the_emulator_hangs(patch):
    patch(Context, "run", lambda *_: time.sleep(600))


def run(*arguments, faults, **environment):
    planted = {"PLANT": " ".join(fault.__name__ for fault in faults), **environment}
    command = [sys.executable, "-m", __name__, *arguments]
    return subprocess.run(command, env=os.environ | planted, capture_output=True, text=True)


def build(model, folder, *options, faults):
    """For v75, into `folder`/dist, with a cache of its own."""
    arguments = ("build", model, "--chip", "v75", "--out", folder / "dist", *options)
    return run(*arguments, faults=faults, NPUPACK_CACHE=str(folder / "cache"))


for fault in os.environ.get("PLANT", "").split():
    globals()[fault](setattr)
if __name__ == "__main__":
    main()
