"""Put a pack on a phone, and run one prompt on the CPU and on the NPU."""

import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pipeline.device.adb import Phone, connect
from pipeline.device.configs import CPU_CONFIG, NPU_CONFIG, trial_configs
from pipeline.device.model import model_files
from pipeline.device.prompt import SHORTEST, passage_words, read_prompt, recall_prompt
from pipeline.device.report import Report
from pipeline.device.runner import RUNNER_FOLDER, RunFailed, run_prompt, runner_files
from pipeline.device.soc import choose_folder
from pipeline.device.sync import HOME, Upload, sync
from pipeline.device.transcript import Run
from pipeline.errors import BadInput, CouldNotFinish
from pipeline.files.documents import dump_json
from pipeline.files.hashing import sha256_file
from pipeline.pack.manifest import ChipEntry, read_manifest

PROMPT = f"{HOME}/prompt.txt"
BUILD_FLAGS = "-DMNN_BUILD_LLM=ON -DMNN_QNN=ON -DMNN_WITH_PLUGIN=ON -DMNN_USE_LOGCAT=OFF"

# Errors that say nothing about the pack.
NO_NPU = re.compile(r"Plugin is not supported|not been registered for plugin|open QNN libs|libcdsprpc")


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
        npu = run_prompt(phone, f"{folder}/{NPU_CONFIG}", PROMPT, options.tokens, options.timeout)
    except RunFailed as error:
        failure = _blame_pack(str(error), entry)
    unchanged = len(runner) + len(model) - len(pushed)
    return Report(
        manifest["pack"], chip, phone.serial, soc, pushed, unchanged, options.min_agreement, cpu, npu, failure
    )


def _history(entry: ChipEntry) -> int | None:
    """The limit on prompt plus reply. A pack built elsewhere may not record one."""
    match entry["build"]:
        case {"settings": {"history": int(history)}} if history > 0:
            return history
    return None


def _run_cpu(
    phone: Phone, folder: str, text: str | None, history: int | None, options: Options,
    say: Callable[[str], None],
) -> Run:  # fmt: skip
    """Leaves a prompt that fits the history on the phone. Only the runner can count its tokens."""
    words = passage_words()[:history]
    while True:
        phone.write(PROMPT, f"{text or recall_prompt(words)}\n")
        say("Running on the CPU")
        try:
            run = run_prompt(phone, f"{folder}/{CPU_CONFIG}", PROMPT, options.tokens, options.timeout)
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
        raise _blame_runner(evidence)
    limit = re.search(r"KV length \d+ larger than max size = (\d+)", evidence)
    if limit and _history(entry) is None:
        raise BadInput(
            f"Prompt and reply exceed the pack's history of {limit[1]} tokens. Give a shorter --prompt."
        )
    return (
        f"On the NPU, {evidence}\nThe pack needs an {entry['soc']}, QAIRT {entry['min_runtime']} or newer "
        f"and MNN {entry['min_mnn']} or newer. `adb logcat` has Qualcomm's own log."
    )
