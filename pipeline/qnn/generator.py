"""Run the SDK's qnn-context-binary-generator."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import CouldNotFinish
from pipeline.files.atomic import scratch
from pipeline.files.documents import dump_json
from pipeline.jobs.workers import describe_exit
from pipeline.qnn.compiler import DLC_MODEL, EXTENSIONS, FUSION, HVX_THREADS, OPTIMIZATION, Compiler, Target
from pipeline.qnn.library import HTP

LOADER_FAILED = 127


def generate(compiler: Compiler, dlcs: Sequence[Path], target: Target, binary: Path) -> None:
    """Compile the DLCs, which are named after their graphs, into one binary. Its success proves nothing."""
    assert compiler.generator is not None
    libraries, chip = compiler.libraries, target.chip
    graph_settings = {
        "graph_names": [dlc.stem for dlc in dlcs],
        "vtcm_mb": chip.vtcm_mb,
        "O": OPTIMIZATION,
        "fp16_relaxed_precision": 1,
        "hvx_threads": HVX_THREADS,
        FUSION: target.fuse_activations,
    }
    htp_config = {
        "graphs": [graph_settings],
        "devices": [{"soc_id": chip.soc_model, "dsp_arch": chip.name}],
        "context": {"weight_sharing_enabled": target.share_weights},
    }
    extensions = {"shared_library_path": f"lib/{EXTENSIONS}", "config_file_path": "htp.json"}
    with scratch(dlcs[0].parent) as work:
        # Only short relative paths reach the program, whose lists are split at commas and colons.
        (work / "lib").symlink_to(libraries)
        for dlc in dlcs:
            (work / dlc.name).symlink_to(dlc)
        (work / "htp.json").write_bytes(dump_json(htp_config))
        (work / "config.json").write_bytes(dump_json({"backend_extensions": extensions}))
        command = [
            str(compiler.generator),
            *("--backend", f"lib/{HTP}", "--model", f"lib/{DLC_MODEL}"),
            *("--dlc_path", ",".join(dlc.name for dlc in dlcs)),
            *("--binary_file", "graph", "--output_dir", "out", "--config_file", "config.json"),
        ]
        print(shlex.join(command), htp_config, sep="\n")
        search_path = os.pathsep.join(filter(None, ["lib", os.environ.get("LD_LIBRARY_PATH")]))
        environment = {**os.environ, "LD_LIBRARY_PATH": search_path}
        try:
            status = subprocess.run(command, cwd=work, env=environment, stdin=subprocess.DEVNULL).returncode
        except OSError as error:
            raise CouldNotFinish(
                f"{compiler.generator} cannot start: {error.strerror}. Unpack the SDK again."
            ) from None
        if status == LOADER_FAILED:
            raise CouldNotFinish(
                f"{compiler.generator} cannot start: a shared library is missing. Install the one that "
                "the log names (the SDK needs Debian's libc++1)."
            )
        if status:
            raise CouldNotFinish(f"{compiler.generator.name} {describe_exit(status)}")
        if not (work / "out/graph.bin").is_file():
            raise CouldNotFinish(f"{compiler.generator.name} reported success but wrote no binary.")
        shutil.move(work / "out/graph.bin", binary)
