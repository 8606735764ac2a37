"""The stand-in's qnn-context-binary-generator. It refuses any flag or config key that is not documented."""

import argparse
import ctypes
import json
import os
import signal
import subprocess
import sys
from ctypes import POINTER, byref, c_uint32, c_void_p
from pathlib import Path

from pipeline.chips import Chip
from pipeline.qnn import abi
from pipeline.qnn.compiler import Target
from pipeline.qnn.htp import Context
from pipeline.qnn.library import SYSTEM, Library
from tests.standins.sdk import CALLS, FAULT

GRAPH_KEYS = {
    "graph_names": list,
    "vtcm_mb": int,
    "O": int,
    "fp16_relaxed_precision": int,
    "hvx_threads": int,
    "advanced_activation_fusion": bool,
}
DEVICE_KEYS = {"soc_id": int, "soc_model": int, "dsp_arch": str}
ARCHITECTURES = {0: "v68", 43: "v73", 57: "v75", 69: "v79", 87: "v81"}
# What a graph gets when no `graph_names` list has its name.
FALLBACK = {"O": 0, "vtcm_mb": 4, "fp16_relaxed_precision": 1, "hvx_threads": 4}
DLC_FUNCTIONS = {"systemDlcCreateFromFile": 8, "systemDlcComposeGraphs": 10}
HANGING_CHILD = "import time; time.sleep(600)"


def interface_of(backend):
    """The backend's provider and functions. They are passed by value, so their number matters."""
    functions = 72 if backend.provider.core.minor < 39 else 75

    class Interface(ctypes.Structure):
        _fields_ = (("provider", abi.BackendProvider), ("functions", c_void_p * functions))

    return Interface.from_address(ctypes.addressof(backend.provider))


def require(condition, message):
    if not condition:
        sys.exit(f"[ ERROR ] {message}")


def known(section, types):
    for key, value in section.items():
        require(type(value) is types.get(key), f"unknown key or wrong type: {key}")
    return section


def parse_arguments():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("backend", "model", "dlc_path", "binary_file", "output_dir", "config_file"):
        parser.add_argument(f"--{flag}", required=True)
    arguments = parser.parse_args()
    require(Path(arguments.model).name == "libQnnModelDlc.so", "--dlc_path needs libQnnModelDlc.so")
    require(Path(arguments.model).is_file(), "cannot open --model")
    first = Path(os.environ["LD_LIBRARY_PATH"].split(":")[0])
    require((first / SYSTEM).is_file(), f"{SYSTEM} is not on the library path")
    return arguments


def read_config(path):
    outer = known(json.loads(Path(path).read_text()), {"backend_extensions": dict})
    paths = known(outer["backend_extensions"], {"shared_library_path": str, "config_file_path": str})
    require(Path(paths["shared_library_path"]).is_file(), "cannot open the extensions library")
    config = json.loads(Path(paths["config_file_path"]).read_text())
    known(config, {"graphs": list, "devices": list, "context": dict})
    (device,) = (known(each, DEVICE_KEYS) for each in config["devices"])
    soc_model = device.get("soc_model", device.get("soc_id", 0))
    require(ARCHITECTURES[soc_model] == device["dsp_arch"], "dsp_arch does not fit the SoC")
    shared = known(config["context"], {"weight_sharing_enabled": bool}).get("weight_sharing_enabled", False)
    return [known(each, GRAPH_KEYS) for each in config["graphs"]], soc_model, shared


def compile_dlc(context, system, dlc, settings_of):
    backend, graphs, count = context.backend, POINTER(abi.GraphInfoStruct)(), c_uint32()
    backend.places["graphSetConfig"] = 17
    handle = system.create("systemDlcCreateFromFile", None, os.fsencode(dlc))
    interface = interface_of(backend)
    system.call(
        "systemDlcComposeGraphs", handle, None, 0, backend.handle, context.handle, interface, 1,
        byref(graphs), byref(count),
    )  # fmt: skip
    # Its settings are looked up by the name inside the DLC, not by the file's.
    name = graphs[0].info.name
    settings, graph = settings_of(name.decode()), backend.create("graphRetrieve", context.handle, name)
    options = backend.options(
        ("<I4xIf", 1, 3, settings["O"]),
        ("<I4xI", 2, settings["fp16_relaxed_precision"]),
        ("<I4xI", 3, settings["vtcm_mb"]),
        ("<I4xQ", 6, settings["hvx_threads"]),
        ("<I4x?", 15, settings.get("advanced_activation_fusion", True)),
    )
    backend.call("graphSetConfig", graph, options)
    backend.call("graphFinalize", graph, None, None)


def record(dlcs, *children):
    call = {
        "dlcs": [[dlc, Path(dlc).stat().st_ino, Path(dlc).stat().st_mtime_ns] for dlc in dlcs],
        "pids": [os.getpid(), *children],
        "configs": [json.loads(path.read_text()) for path in Path().glob("*.json")],
    }
    with Path(os.environ.get(CALLS, os.devnull)).open("a") as calls:
        calls.write(json.dumps(call) + "\n")


def main():
    arguments, fault = parse_arguments(), os.environ.get(FAULT)
    listed, soc_model, shared = read_config(arguments.config_file)
    dlcs = arguments.dlc_path.split(",")
    print("stand-in generator started", flush=True)
    if fault == "hang":
        child = subprocess.Popen([sys.executable, "-c", HANGING_CHILD])
        record(dlcs, child.pid)
        child.wait()
    record(dlcs)
    require(fault != "error status", "could not finalize the graph")
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "no output":
        return

    def settings_of(name):
        given = next((each for each in listed if name in each["graph_names"]), {})
        overrides = {"graph names ignored": FALLBACK, "less VTCM": {"vtcm_mb": 2}}
        return FALLBACK | given | overrides.get(fault, {})

    soc_model = 43 if fault == "wrong architecture" else soc_model
    target = Target(Chip(ARCHITECTURES[soc_model], "", soc_model, ""), shared and fault != "sharing ignored")
    libraries = Path(arguments.backend).parent
    context, system = Context(libraries, target), Library(libraries / SYSTEM)
    system.places |= DLC_FUNCTIONS
    context.create()
    for dlc in {"another order": dlcs[::-1], "a graph dropped": dlcs[:1]}.get(fault, dlcs):
        compile_dlc(context, system, dlc, settings_of)
    binary = Path(arguments.output_dir, f"{arguments.binary_file}.bin")
    binary.parent.mkdir(exist_ok=True)
    context.save(binary)
    size = binary.stat().st_size
    os.truncate(binary, {"empty": 0, "cut in half": size // 2, "cut by 3 bytes": size - 3}.get(fault, size))


if __name__ == "__main__":
    main()
