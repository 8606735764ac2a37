"""What tests run in a process of its own. It lies apart from them so that the process imports no torch."""

import os
import signal

import numpy as np

from pipeline.chips import CHIPS
from pipeline.errors import BadInput
from pipeline.jobs.workers import Crashed, Workers
from pipeline.qnn.compiler import Target
from pipeline.qnn.htp import Context
from pipeline.qnn.readback import read_binary


def random_feed(tensor):
    """The same for a tensor of one name. Integers lie about the middle of their range."""
    values = np.random.default_rng(list(tensor.name.encode())).normal(size=tensor.shape)
    if np.issubdtype(tensor.dtype, np.unsignedinteger):
        values = (0.5 + values / 16) * np.iinfo(tensor.dtype).max
    return values.astype(tensor.dtype)


def emulate(libraries, binaries):
    """Every output of every graph, for seeded random inputs."""
    results = {}
    for binary in binaries:
        context = Context(libraries, Target(CHIPS["v75"], False)).load(binary)
        for graph in read_binary(libraries, binary).graphs:
            feeds = {tensor.name: random_feed(tensor) for tensor in graph.inputs}
            results |= {(graph.name, name): value for name, value in context.run(graph.name, feeds).items()}
    return results


def outcomes(libraries, paths):
    """How reading each file ends. A fork for each costs far less than a command for each."""
    results = {}
    for path in paths:
        try:
            Workers("fork").run("Reading", read_binary, libraries, path, time_limit=30)
            results[path] = "read"
        except (BadInput, Crashed) as error:
            results[path] = str(error).replace(str(path), "").partition("The log")[0]
    return results


def read_or_crash(libraries, paths):
    """A system library that crashes on one file."""
    if any(path.match("v81/qnn/graph0.bin") for path in paths):
        os.kill(os.getpid(), signal.SIGSEGV)
    return {path: read_binary(libraries, path) for path in paths}
