"""Two compilers, one contract: graphs in, a binary out that has been read back. For worker processes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.graph.ir import Graph, PerBlock
from pipeline.jobs.workers import Workers, time_limit
from pipeline.qnn.compiler import Compiler, Target
from pipeline.qnn.dlc import write_dlcs
from pipeline.qnn.generator import generate
from pipeline.qnn.htp import Context
from pipeline.qnn.readback import BinaryInfo, read_binary
from pipeline.qnn.verify import differences


class Compilation:
    """The graphs of one binary. What does not depend on the chip is done once, in `folder`."""

    def __init__(self, compiler: Compiler, graphs: Sequence[Graph], folder: Path, label: str) -> None:
        self.compiler, self.graphs, self.folder, self.label = compiler, graphs, folder, label
        # The DLC writer of QAIRT 2.47 to 2.51 drops block scales, and the generator then crashes. Such graphs
        # go straight to the SDK's compiler library, which is what its generator calls.
        in_blocks = any(isinstance(tensor.encoding, PerBlock) for tensor in graphs[0].constants)
        self.by_generator = bool(compiler.generator) and not in_blocks
        self.dlcs = write_dlcs(compiler.libraries, graphs, folder) if self.by_generator else []

    def write(self, target: Target, binary: Path) -> BinaryInfo:
        """Compile in a fresh process, so that one chip's bytes never depend on the chip before it."""
        what = f"Compiling {self.label} for {target.chip.name}"
        return Workers("fork").run(what, self._write, target, binary, time_limit=time_limit())

    def runnable(self, target: Target, binary: Path) -> Context:
        """A context for the emulator, which runs a weight-shared one only in the process that compiled it.

        The generator is another process, so it compiles the same graphs without sharing.
        """
        if self.by_generator:
            self.write(replace(target, share_weights=False), binary)
            return Context(self.compiler.libraries, target).load(binary)
        return self._compile_here(target, binary)

    def _compile_here(self, target: Target, binary: Path) -> Context:
        context = Context(self.compiler.libraries, target).compile(self.graphs)
        context.save(binary)
        return context

    def _write(self, target: Target, binary: Path) -> BinaryInfo:
        made = f"{self.label} for {target.chip.name}"
        try:
            if self.by_generator:
                generate(self.compiler, self.dlcs, target, binary)
            else:
                self._compile_here(target, binary)
            found = read_binary(self.compiler.libraries, binary)
        except (BadInput, CouldNotFinish) as error:
            raise CouldNotFinish(
                f"Compiling {made} failed. {str(error).replace(str(binary), 'Its output')}"
            ) from None
        if wrong := list(differences(found, self.graphs, target, self.compiler.build_id)):
            raise CouldNotFinish(
                f"The compiler reported success, but its binary of {made} is wrong: {'; '.join(wrong)}. "
                "Check that its QAIRT release supports this chip."
            )
        return found
