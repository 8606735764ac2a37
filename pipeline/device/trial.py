"""Put a pack on a phone, run its self-test, and run one prompt on the CPU and on the NPU."""

import re
import tempfile
from collections.abc import Callable, Container
from dataclasses import dataclass
from pathlib import Path

from pipeline.device.adb import HOME, Phone, Upload, connect, sync
from pipeline.device.model import CPU_CONFIG, NPU_CONFIG, choose_folder, model_files, trial_configs
from pipeline.device.prompt import SHORTEST, passage_words, read_prompt, recall_prompt
from pipeline.device.report import Report
from pipeline.device.runner import OUR_PROGRAM, PROGRAM, RUNNER_FOLDER, RunFailed, run_program, runner_files
from pipeline.device.transcript import NO_NPU, SELF_TEST_FAILED, Transcript, self_test_error
from pipeline.errors import BadInput, CouldNotFinish
from pipeline.files.documents import dump_json
from pipeline.files.hashing import sha256_file
from pipeline.pack.manifest import ChipEntry, read_manifest
from pipeline.pack.selftest import SELF_TEST

PROMPT = f"{HOME}/prompt.txt"
BUILD_FLAGS = "-DMNN_BUILD_LLM=ON -DMNN_QNN=ON -DMNN_WITH_PLUGIN=ON -DMNN_USE_LOGCAT=OFF"
BUILD_OUR_PROGRAM = f"Compile the output of `npupack header` into {OUR_PROGRAM}, as docs/device.md shows."


@dataclass(frozen=True)
class Options:
    """What the user chose. docs/device.md describes each."""

    runner: Path
    source: Path | None
    serial: str | None
    chip: str | None
    prompt: Path | None
    tokens: int
    min_agreement: float
    timeout: float


def try_pack(pack: Path, options: Options, say: Callable[[str], None]) -> Report:
    """Nothing is written to the phone until every local file has been checked."""
    manifest = read_manifest(pack)
    text = read_prompt(options.prompt) if options.prompt else None
    phone = connect(options.serial)
    soc = phone.property("ro.soc.model")
    chip = choose_folder(manifest, soc, options.chip)
    entry = manifest["chips"][chip]
    runner = runner_files(options.runner, chip)
    say(f"Checking {pack} for {phone.serial} ({chip})")
    model = model_files(pack, manifest, chip, options.source)
    folder = f"{HOME}/packs/{manifest['pack']}"
    command = _npu_command(_layout(entry), folder, runner, model, options)

    with tempfile.TemporaryDirectory() as work:
        for name, config in trial_configs(model).items():
            path = Path(work, name)
            path.write_bytes(dump_json(config))
            model[name] = Upload(path, sha256_file(path))
        say("Comparing with the files on the phone")
        pushed = sync(phone, RUNNER_FOLDER, runner, say) + sync(phone, folder, model, say)

    cpu = _run_cpu(phone, folder, text, _history(entry), options, say)
    say(f"Running {cpu.prompt_tokens} tokens on the NPU")
    npu = failure = None
    try:
        npu, output = run_program(phone, command, options.timeout)
    except RunFailed as failed:
        failure, output = _blame_pack(str(failed), entry), failed.output
    error = self_test_error(output)
    self_test = "failed" if SELF_TEST_FAILED in output else "not run" if error is None else "passed"
    if _layout(entry) != "standalone" and command[0] == PROGRAM:
        say(f"The self-test did not run, since {options.runner} has no {OUR_PROGRAM}. {BUILD_OUR_PROGRAM}")
    return Report(
        manifest["pack"], chip, phone.serial, soc, pushed, len(runner) + len(model) - len(pushed),
        options.min_agreement, cpu, npu, failure, self_test if SELF_TEST in model else None, error,
    )  # fmt: skip


def _npu_command(
    layout: str, folder: str, runner: Container[str], model: Container[str], options: Options
) -> list[str]:
    """A dropin pack runs in MNN's own program too, but without its self-test."""
    arguments = [f"{folder}/{NPU_CONFIG}", PROMPT, str(options.tokens)]
    if layout == "standalone" or (layout == "dropin" and OUR_PROGRAM not in runner):
        return [PROGRAM, *arguments]
    if OUR_PROGRAM not in runner:
        raise BadInput(
            f"{options.runner} has no {OUR_PROGRAM}, and {PROGRAM} cannot run a {layout} pack. "
            f"{BUILD_OUR_PROGRAM}"
        )
    if SELF_TEST not in model:
        raise BadInput(f"The manifest lacks {SELF_TEST}, which a {layout} pack has. Build the pack again.")
    cpu_model = [f"{folder}/{CPU_CONFIG}"] if layout == "handoff" else []
    return [OUR_PROGRAM, *arguments, f"{folder}/{SELF_TEST}", *cpu_model]


def _layout(entry: ChipEntry) -> str:
    match entry["build"]:
        case {"settings": {"layout": str(layout)}}:
            return layout
    return "standalone"


def _history(entry: ChipEntry) -> int | None:
    """The limit on prompt plus reply, which only a standalone pack has, and may not record."""
    match entry["build"]:
        case {"settings": {"history": int(history)}} if history > 0 and _layout(entry) == "standalone":
            return history
    return None


def _run_cpu(
    phone: Phone, folder: str, text: str | None, history: int | None, options: Options,
    say: Callable[[str], None],
) -> Transcript:  # fmt: skip
    """Leaves a prompt that fits the history on the phone. Only the runner can count its tokens."""
    words = passage_words()[:history]
    command = [PROGRAM, f"{folder}/{CPU_CONFIG}", PROMPT, str(options.tokens)]
    while True:
        phone.write(PROMPT, f"{text or recall_prompt(words)}\n")
        say("Running on the CPU")
        try:
            run, _ = run_program(phone, command, options.timeout)
        except RunFailed as error:
            raise _blame_runner(str(error)) from None
        if history is None or run.prompt_tokens + options.tokens <= history:
            break
        words = words[: int(0.9 * len(words) * max(history - options.tokens, 0) / run.prompt_tokens)]
        if text or len(words) < SHORTEST:
            raise BadInput(
                f"{options.prompt or 'The passage'}: {run.prompt_tokens} tokens and a reply of "
                f"{options.tokens} exceed the pack's history of {history}. "
                "Give a shorter --prompt or fewer --tokens."
            )
        say(f"Cutting the passage to fit the pack's history of {history} tokens")
    if not run.reply.strip():
        raise BadInput(
            f"{options.prompt or 'The passage'}: the CPU model adds nothing to it, so there is nothing to "
            "compare. Give a --prompt that stops in the middle of a sentence."
        )
    return run


def _blame_runner(evidence: str) -> CouldNotFinish:
    return CouldNotFinish(
        f"The pack was not tried: {evidence}\n"
        f"The runner must be built for arm64 Android with {BUILD_FLAGS}, and Qualcomm's libraries must load."
    )


def _blame_pack(evidence: str, entry: ChipEntry) -> str:
    """Why the NPU run failed, unless the cause lies outside the pack."""
    if NO_NPU.search(evidence):
        raise CouldNotFinish(
            f"The NPU cannot be reached, so the pack was not tried: {evidence}\n"
            f"The runner must be built with {BUILD_FLAGS}. Qualcomm's four libraries must come from one "
            "QAIRT release that knows this phone's SoC and is no older than the headers that MNN was built "
            "with. Some phones keep the NPU from adb's shell. `adb logcat` has Qualcomm's own log."
        )
    limit = re.search(r"KV length \d+ larger than max size = (\d+)", evidence)
    if limit and _history(entry) is None:
        raise BadInput(
            f"Prompt and reply exceed the pack's history of {limit[1]} tokens. Give a shorter --prompt."
        )
    return (
        f"On the NPU, {evidence}\nThe pack needs an {entry['soc']}, QAIRT {entry['min_runtime']} or newer "
        f"and MNN {entry['min_mnn']} or newer. `adb logcat` has Qualcomm's own log."
    )
