"""The check of one chip's files as they ship: the one path for a build's draft and for `npupack check`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pipeline import costs
from pipeline.check import verdict
from pipeline.check.decoder import DecoderCheck
from pipeline.check.dropin import DropinCheck
from pipeline.check.emulator import RECOMPILED, emulate_sample, sample_name
from pipeline.check.layout import HOST, LayoutCheck
from pipeline.check.selftest import ANSWER, require_self_test
from pipeline.chips import Chip
from pipeline.errors import BadInput
from pipeline.files.documents import MAX_BYTES, parse_json
from pipeline.inspect.agreement import disagreements
from pipeline.inspect.contents import read_contents
from pipeline.jobs.cache import Entry
from pipeline.jobs.graph import File, Job, Later
from pipeline.jobs.workers import time_limit
from pipeline.layouts.calibrated import calibrated_spec
from pipeline.layouts.choose import plan_spec, settings_of
from pipeline.mnn.configs import require_file
from pipeline.mnn.driver import Driver
from pipeline.pack.manifest import ChipEntry
from pipeline.pack.runtime_config import CALIBRATION, CONFIG_QNN, DRIVER, LLM_CONFIG
from pipeline.pack.selftest import SELF_TEST
from pipeline.qnn.compiler import FUSION, Compiler, Target
from pipeline.recipe import recorded_problems
from pipeline.settings import DROPIN, HANDOFF, STANDALONE, Limits, Settings
from pipeline.spec import CpuModel, PackSpec, Part

CHECKS: dict[str, LayoutCheck] = {STANDALONE: DecoderCheck(), DROPIN: DropinCheck(), HANDOFF: DecoderCheck()}

# What an app may set as it likes. Any other key can give garbage on the phone, and no error.
APP_KEYS = frozenset((
    "thread_num", "precision", "memory", "power", "async", "timeout_ms", "max_new_tokens", "max_all_tokens",
    "reuse_kv", "use_mmap", "use_cached_mmap", "mmap_size", "tmp_path", "system_prompt", "hidden_states",
    "mllm", "sampler_type", "mixed_samplers", "temperature", "topK", "top_k", "topP", "top_p", "minP",
    "min_p", "tfsZ", "tfs_z", "typical", "penalty", "penalty_sampler", "penalty_window",
    "repetition_penalty", "presence_penalty", "frequency_penalty", "n_gram", "ngram_factor",
))  # fmt: skip


@dataclass(frozen=True)
class Shipped:
    """A chip's files. `binary` gives a part's `File`, or what will become it once the part is compiled."""

    spec: PackSpec
    target: Target
    limits: Limits
    driver: Driver
    binary: Callable[[Part], File | Later]
    self_test: File | Later | None

    @property
    def check(self) -> LayoutCheck:
        return CHECKS[self.spec.settings.layout]


def read_small_files(spec: PackSpec, files: dict[str, bytes], folder: str) -> Driver:
    """The driver, once it and the configs are known to be those of a pack of this spec."""
    check, driver = CHECKS[spec.settings.layout], Driver.parse(files[DRIVER])
    shipped = parse_json(files[CONFIG_QNN], f"{folder}/{CONFIG_QNN}") | parse_json(
        files[LLM_CONFIG], f"{folder}/{LLM_CONFIG}"
    )
    own: dict[str, Any] = {
        "llm_model": DRIVER,
        "llm_config": LLM_CONFIG,
        "backend_type": "cpu",
        "attention_mask": "float",
    }
    own |= {"base_dir": None, "npu_model_dir": None, **check.config(spec, shipped)}
    wanted = spec.configs.config | spec.configs.llm_config | own
    for key in sorted(({*wanted, *shipped} - APP_KEYS) | own.keys()):
        if shipped.get(key) != wanted.get(key):
            finding = f"{key:.100} is {shipped.get(key)!s:.100}, and the pack needs {wanted.get(key)!s:.100}"
            raise verdict.failure(f"{folder}/{CONFIG_QNN}", finding, "an edited config", verdict.AGAIN)
    asked = [(part.path, sorted(graph.name for graph in part.graphs)) for part in spec.parts]
    if not driver or [(plugin.path, sorted(plugin.graphs)) for plugin in driver.plugins] != asked:
        finding = "it does not call the graphs that a pack with these settings has"
        raise verdict.failure(f"{folder}/{DRIVER}", finding, "another pack's llm.mnn", verdict.AGAIN)
    check.require_driver(spec, driver, f"{folder}/{DRIVER}")
    return driver


def open_chip(
    folder: Path,
    chip: Chip,
    entry: ChipEntry,
    cpu: CpuModel | PackSpec,
    compiler: Compiler,
    limits: dict[str, float],
) -> Shipped:
    """A folder whose files match `entry`. A build knows its spec; otherwise the manifest or the driver tells.

    `limits` tighten the scheme's.
    """
    files = {name: require_file(folder / name).read_bytes() for name in (CONFIG_QNN, LLM_CONFIG, DRIVER)}
    contents, build = read_contents(compiler.libraries, [folder])[folder], entry["build"]
    shared = any(
        graph.shared_weight_bytes != 0 for binary in contents.binaries.values() for graph in binary.graphs
    )
    spec = cpu if isinstance(cpu, PackSpec) else _recover_spec(folder, build, cpu, contents.driver, shared)
    if spec.scheme.calibrates:
        with require_file(folder / CALIBRATION).open("rb") as file:
            spec = calibrated_spec(spec, file.read(MAX_BYTES + 1), file.name)
    driver = read_small_files(spec, files, str(folder))
    if problem := next(disagreements(contents), None):
        raise verdict.failure(str(folder), problem, "files of two packs", verdict.AGAIN)
    options, hashes = build.get("compiler_options"), {file["path"]: file["sha256"] for file in entry["files"]}
    # The first manifests do not record this option, and their packs were compiled with it.
    fused = not isinstance(options, dict) or options.get(FUSION, True) is not False
    self_test = None
    if CHECKS[spec.settings.layout].self_test(spec):
        if f"{chip.name}/{SELF_TEST}" not in hashes:
            raise verdict.failure(str(folder), f"it lacks {SELF_TEST}", "a deleted file", verdict.AGAIN)
        self_test = File(folder / SELF_TEST, hashes[f"{chip.name}/{SELF_TEST}"])
    return Shipped(
        spec,
        Target(chip, spec.settings.share_weights, fused),
        spec.scheme.limits.tightened(limits),
        driver,
        lambda part: File(folder / part.path, hashes[f"{chip.name}/{part.path}"]),
        self_test,
    )


def _recover_spec(
    folder: Path, build: dict[str, Any], cpu: CpuModel, driver: Driver | None, shared: bool
) -> PackSpec:
    foreign = BadInput(
        f"{folder / DRIVER} is not laid out as npupack lays out a pack of this CPU model, so it cannot be "
        "driven. `npupack inspect` shows what it holds."
    )
    if not driver or (shown := settings_of(driver)) is None:
        raise foreign
    recorded = build.get("settings")
    if isinstance(recorded, dict) and not recorded_problems(
        "settings", {k: v for k, v in recorded.items() if k != "tiers"}
    ):
        return plan_spec(cpu, Settings.of(recorded | {"tiers": shown.get("tiers", [])}), driver)
    spec = plan_spec(cpu, Settings.of({**shown, "share_weights": shared}), driver)
    if [sorted(plugin.graphs) for plugin in driver.plugins] != [
        sorted(g.name for g in p.graphs) for p in spec.parts
    ]:
        raise foreign
    return spec


def host_figures(shipped: Shipped) -> Later:
    """The figures that hold for every chip, and the detail behind them."""

    def gather(entries: dict[str, Entry], test: File | None) -> tuple[dict[str, Any], dict[str, Any]]:
        summary = shipped.check.summary({name: entry.result for name, entry in entries.items()})
        if test:
            summary["self_test"] = require_self_test(test.path, entries[HOST].folder / ANSWER)
        return {"passed": True, **summary, "limits": asdict(shipped.limits)}, entries[HOST].result

    return Later(
        gather, (shipped.check.jobs(shipped.spec, shipped.driver, shipped.limits), shipped.self_test)
    )


def emulator_figures(shipped: Shipped, compiler: Compiler) -> Later:
    """The parts that the host chose as samples, each tied to its shipped binary where the compiler allows."""
    spec, target = shipped.spec, shipped.target

    def emulate(host: Entry) -> Later:
        parts, jobs = [spec.parts[index] for index in host.result["samples"]], []
        for part in parts:
            binary = None if target.share_weights else shipped.binary(part)
            args = (
                part,
                target,
                compiler,
                binary,
                File.of(host, sample_name(part)),
                shipped.limits.emulator_error,
            )
            job = Job(
                "check", f"emulating {part.label} for {target}", emulate_sample, args, costs.emulation(part)
            )
            jobs.append(replace(job, travels=True, time_limit=time_limit() * (1 + len(part.graphs))))
        return Later(gather, (parts, jobs, [shipped.binary(part) for part in parts]))

    def gather(parts: list[Part], entries: list[Entry], binaries: list[File]) -> dict[str, Any]:
        other = [
            part
            for part, ran, file in zip(parts, entries, binaries, strict=True)
            if ran.result["sha256"] != file.sha256
        ]
        # Nobody has seen whether the SDK's generator writes the same bytes twice.
        if other and not compiler.generator:
            finding = "it is not the binary that ran on the emulator"
            raise verdict.failure(
                f"{target}/{other[0].path}", finding, "a compile with other graphs or options"
            )
        runs = [run for entry in entries for run in entry.result["runs"]]
        by_chunk = {str(run["rows"]): [each for each in runs if each["rows"] == run["rows"]] for run in runs}
        return {
            "layer": parts[0].index,
            "parts": [part.label for part in parts],
            "weights_shared": all(entry.result["how"] == RECOMPILED for entry in entries),
            "same_bytes": not other,
            "tokens_by_chunk": {rows: min(run["tokens"] for run in own) for rows, own in by_chunk.items()},
            "error_by_chunk": {rows: max(run["error"] for run in own) for rows, own in by_chunk.items()},
        }

    sampling = shipped.check.sampling(spec, shipped.driver, shipped.limits)
    return Later(emulate, (sampling,), costs.emulation(spec.parts[len(spec.parts) // 2 - 1]).seconds)
