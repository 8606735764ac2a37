"""A stand-in for adb, and for llm_demo and npupack_demo on the phone. Each is a program of its own.

The phone is a folder. Shell commands really run in it, with /data/local/tmp moved there.
"""

import json
import os
import pty
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

PHONE_TMP = "/data/local/tmp"


def summary(prompt_tokens, reply_tokens, speed):
    """The figures with which llm_demo ends."""
    return (
        f"\n{'#' * 33}\nprompt tokens num = {prompt_tokens}\ndecode tokens num = {reply_tokens}\n"
        f"prefill time = 1.00 s\nprefill speed = {speed:.2f} tok/s\n decode speed = 9.00 tok/s\n"
        f" audio RTF = -nan \n{'#' * 34}\n"
    )


class Bench:
    """A phone on a cable. `set` changes how it behaves, and `env` puts its adb on PATH."""

    def __init__(self, root):
        self.root = root
        self.home = root / "tmp" / "npupack"
        self.env = {
            "PATH": f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "ANDROID_SERIAL": None,
            "QNN_SDK_ROOT": None,
        }
        self.state = {"devices": {"PHONE1": "device"}, "soc": "SM8650", "history": None, "cpu": {}, "npu": {}}
        for name in ("bin", "tmp"):
            (root / name).mkdir(parents=True)
        self.install(root / "bin", "adb")
        self.set()

    def install(self, folder, name):
        call = shlex.join([sys.executable, "-IS", __file__, name, str(self.root)])
        script(folder / name, f'exec {call} "$@"')

    def set(self, **state):
        self.state |= state
        (self.root / "state.json").write_text(json.dumps(self.state))
        script(
            self.root / "bin" / "getprop", f'[ "$1" = ro.soc.model ] && echo {shlex.quote(self.state["soc"])}'
        )

    def runs(self):
        """What llm_demo was given each time."""
        return [json.loads(line) for line in (self.root / "runs").read_text().splitlines()]


def script(path, line):
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def adb(root, state, args):
    if args == ["devices"]:
        print("List of devices attached", *map("\t".join, state["devices"].items()), "", sep="\n")
        return 0
    flag, serial, verb, *rest = args
    if flag != "-s" or state["devices"].get(serial) != "device" or (root / "unplugged").exists():
        print(f"adb: device '{serial}' not found", file=sys.stderr)
        return 1
    if verb == "push":
        local, remote = rest
        if state.get("full"):
            print(f"adb: error: failed to copy '{local}' to '{remote}': remote No space left on device")
            return 1
        target = root / "tmp" / Path(remote).relative_to(PHONE_TMP)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(local, target)
        if target.name == state.get("damage"):
            target.write_bytes(target.read_bytes()[:-1])
        return 0
    assert verb == "shell"
    os.chdir(root)
    shell = ["sh", "-c", rest[-1].replace(PHONE_TMP, str(root / "tmp"))]
    status = os.waitstatus_to_exitcode(pty.spawn(shell)) if "-tt" in rest else subprocess.call(shell)
    return status if status >= 0 else 128 - status


def llm_demo(root, state, args):
    """A token is a word, and the model copies the start of its prompt, unless its sampler is not greedy."""
    config_path, prompt_path, limit = Path(args[0]), Path(args[1]), int(args[2])
    print(f"config path is {config_path}")
    config = json.loads(config_path.read_text())
    config |= json.loads((config_path.parent / config.get("llm_config", "llm_config.json")).read_text())
    model = config.get("llm_model", "llm.mnn")
    side = "npu" if model.startswith("qnn/") else "cpu"
    if not all((config_path.parent / name).exists() for name in (model, "llm.mnn.weight")):
        print("LLM init error")
        return 0
    for variable, separator, library in (("LD", ":", "libQnnHtp.so"), ("ADSP", ";", "libQnnHtpV*Skel.so")):
        if not any(
            any(Path(p).glob(library)) for p in os.environ[f"{variable}_LIBRARY_PATH"].split(separator)[:1]
        ):
            print("MNN_QNN: Failed to open QNN libs.")
    lines = prompt_path.read_text(encoding="utf-8").split("\n")
    prompts = [line for line in lines if line and not line.startswith("#")]
    with (root / "runs").open("a") as runs:
        print(json.dumps({"side": side, "config": config, "prompts": prompts}), file=runs)
    words, quirks = " ".join(prompts).split(), state[side]
    print(f"prompt file is {prompt_path}")
    print(quirks.get("log", ""), end="")
    if quirks.get("unplug"):
        (root / "unplugged").touch()
        return 255
    if quirks.get("crash"):
        os.kill(os.getpid(), 9)
    if quirks.get("hang"):
        sys.stdin.read()
    if side == "npu" and state["history"] and len(words) + limit > state["history"]:
        print(f"QNN: Error: KV length {state['history'] + 1} larger than max size = {state['history']}")
        return 255
    reply = " ".join(words[:limit]) if config.get("sampler_type") == "greedy" else os.urandom(8).hex()
    print(quirks.get("reply", reply), end="")
    if not quirks.get("logcat"):
        print(summary(len(words) + quirks.get("extra", 0), limit, {"cpu": 100, "npu": 850}[side]), end="")
    return 0


def npupack_demo(root, state, args):
    """The self-test, then llm_demo's work. Only a handoff pack takes the CPU model's config, and needs it."""
    config, _, _, self_test, *cpu_config = map(Path, args)
    assert all(path.is_file() for path in (self_test, *cpu_config))
    assert bool(cpu_config) == (json.loads(config.read_text()).get("npupack_layout") == "handoff")
    if state["npu"].get("garbage"):
        print(state["npu"].get("log", ""), "npupack: The self-test failed. The pack is off by 97%.", sep="")
        return 1
    print("self-test error = 0.0312")
    return llm_demo(root, state, args)


if __name__ == "__main__":
    program, folder, *arguments = sys.argv[1:]
    settings = json.loads(Path(folder, "state.json").read_text())
    programs = {"adb": adb, "llm_demo": llm_demo, "npupack_demo": npupack_demo}
    sys.exit(programs[program](Path(folder), settings, arguments))
