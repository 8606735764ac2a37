"""`npupack device`, against a stand-in adb whose phone is a folder."""

import json
import shutil
import socket
import subprocess
import time

import pytest

from pipeline.device.prompt import passage_words
from tests.cli import npupack
from tests.packs import PACK, chip_files, edit_manifest, entries, make_pack, noise, read_files, write_files
from tests.standins.adb import Bench

QNN = ["libQnnHtp.so", "libQnnSystem.so", "libQnnHtpV75Stub.so", "libQnnHtpV75Skel.so"]
MODEL = {
    "config.json": b'{"backend_type": "opencl", "thread_num": 6}',
    "llm_config.json": b'{"sampler_type": "mixed"}',
    "llm.mnn": noise("graph"),
    "llm.mnn.weight": noise("weights"),
    "it's $(touch hit) é.txt": b"a name for the shell to trip on",
}


class Setup:
    """A pack, its download, a runner and a phone that all fit together."""

    def __init__(self, root):
        self.phone = Bench(root / "phone")
        self.root = root / "my földer's"
        self.source = write_files(self.root / "download", MODEL)
        self.pack = make_pack(self.root / "dist", chips=("v75", "v81"))
        self.edit(lambda manifest: manifest["pairs_with"].update(files=entries(MODEL)))
        self.runner = write_files(self.root / "runner", {name: name for name in [*QNN, "sub/libMNN.so"]})
        self.phone.install(self.runner, "llm_demo")
        self.on_phone = self.phone.home / "packs" / PACK

    def edit(self, change):
        edit_manifest(self.pack, change)

    def history(self, tokens):
        self.edit(lambda manifest: manifest["chips"]["v75"]["build"]["settings"].update(history=tokens))
        self.phone.set(history=tokens)

    def layout(self, name, program=True):
        config = json.dumps({"llm_model": "qnn/llm.mnn", "npupack_layout": name}).encode()
        files = chip_files("v75") | {"v75/config_qnn.json": config, "v75/qnn/selftest.txt": b"made up"}
        write_files(self.pack, files)
        build = {"settings": {"layout": name, "history": 128}}
        self.edit(lambda manifest: manifest["chips"]["v75"].update(files=entries(files), build=build))
        if program:
            self.phone.install(self.runner, "npupack_demo")

    def prompt(self, data):
        return "--prompt", write_files(self.root, {"prompt.txt": data}) / "prompt.txt"

    def run(self, *args, status=0, source=True, **env):
        given = ["--source", self.source] if source else []
        command = ["device", self.pack, "--runner", self.runner, *given, *args]
        return npupack(*command, status=status, env=self.phone.env | env)

    def report(self, *args, **kwargs):
        return json.loads(self.run("--json", *args, **kwargs).stdout)

    def error(self, status, *args, **kwargs):
        return self.run(*args, status=status, **kwargs).stderr


@pytest.fixture
def setup(tmp_path):
    return Setup(tmp_path)


def test_a_good_pack_reports_agreement_and_both_speeds(setup):
    report = setup.report()
    assert (report["passed"], report["chip"], report["agreement"]) == (True, "v75", 1)
    assert report["self_test"] is None
    assert [report[side]["prefill_tokens_per_second"] for side in ("cpu", "npu")] == [100, 850]
    assert report["prefill_speedup"] == 8.5
    assert report["npu"]["prompt_tokens"] > len(passage_words()) > 512
    text = setup.run().stdout
    assert all(part in text for part in ("850.0 tok/s", "8.50x", "100%", "0 pushed"))


def test_both_runs_are_greedy_on_one_prompt_whatever_the_model_configures(setup):
    setup.run()
    cpu, npu = setup.phone.runs()
    assert (cpu["side"], npu["side"], cpu["config"]["thread_num"]) == ("cpu", "npu", 6)
    assert cpu["prompts"] == npu["prompts"] and len(cpu["prompts"]) == 1
    for run in (cpu, npu):
        assert (run["config"]["sampler_type"], run["config"]["backend_type"]) == ("greedy", "cpu")


def test_the_phone_holds_the_download_and_only_its_own_chip(setup):
    setup.run()
    found = {name: data for name, data in read_files(setup.on_phone).items() if "npupack-" not in name}
    assert found == MODEL | {name.removeprefix("v75/"): data for name, data in chip_files("v75").items()}
    assert set(read_files(setup.phone.home / "runner")) == {*QNN, "libMNN.so", "llm_demo"}


def test_a_second_run_pushes_only_what_changed_and_deletes_what_is_stale(setup):
    setup.run()
    write_files(setup.on_phone, {"qnn/graph1.bin": noise("same size"), "old; touch hit": b""})
    write_files(setup.phone.home, {"../other.txt": b"kept"})
    assert setup.report()["pushed"] == ["qnn/graph1.bin"]
    assert not (setup.on_phone / "old; touch hit").exists()
    assert (setup.phone.home / "../other.txt").exists()
    assert not list(setup.phone.root.rglob("hit"))


def test_a_pack_with_its_own_cpu_model_needs_no_source(setup):
    files = {f"cpu/{name}": data for name, data in MODEL.items()}
    write_files(setup.pack, files)
    setup.edit(lambda manifest: manifest.update(cpu={"files": entries(files)}))
    assert setup.report(source=False)["passed"]
    assert "Leave out --source" in setup.error(2)


@pytest.mark.parametrize(
    ("config", "words"), [(b"{}", "the NPU would not run"), (b'{"llm_config": "x.json"}', "needs x.json")]
)
def test_a_config_that_would_not_run_the_pack_is_refused(setup, config, words):
    files = chip_files("v75") | {"v75/config_qnn.json": config}
    write_files(setup.pack, files)
    setup.edit(lambda manifest: manifest["chips"]["v75"].update(files=entries(files)))
    assert words in setup.error(2)


def test_a_missing_source_is_asked_for_by_name(setup):
    assert "maker/Tiny-MNN" in setup.error(2, source=False)


@pytest.mark.parametrize(("folder", "name"), [("source", "llm.mnn.weight"), ("pack", "v75/qnn/graph0.bin")])
def test_a_file_that_differs_from_the_manifest_stops_all_before_the_phone_is_written(setup, folder, name):
    write_files(getattr(setup, folder), {name: noise("other")})
    assert name in setup.error(1)
    assert not setup.phone.home.exists()


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"damage": "graph0.bin"}, "sha256 of qnn/graph0.bin"),
        ({"full": True}, "No space left on device"),
        ({"cpu": {"logcat": True}}, "-DMNN_USE_LOGCAT=OFF"),
        ({"cpu": {"log": "LLM init error\n"}}, "LLM init error"),
        ({"npu": {"log": "Plugin is not supported.\n"}}, "-DMNN_WITH_PLUGIN=ON"),
        ({"npu": {"unplug": True}}, "not found"),
    ],
)
def test_trouble_with_the_cable_or_the_runner_is_not_blamed_on_the_pack(setup, state, words):
    setup.phone.set(**state)
    assert words in setup.error(3)


def test_an_npu_that_cannot_be_reached_is_not_blamed_on_the_pack_whatever_follows(setup):
    setup.layout("dropin")
    noise = "".join(f"Error in file QNNPerf.cpp, line {line}: error code 1004\n" for line in range(9))
    log = f"{noise}MNN_QNN: Failed to create the device, error:14001\n"
    setup.phone.set(npu={"log": log, "garbage": True})
    error = setup.error(3)
    assert "The NPU cannot be reached" in error and "Failed to create the device" in error


@pytest.mark.parametrize("layout", ["dropin", "handoff"])
def test_a_new_layout_runs_its_self_test_and_a_prompt_beyond_its_history(setup, layout):
    setup.layout(layout)
    report = setup.report()
    assert (report["passed"], report["self_test"], report["self_test_error"]) == (True, "passed", 0.0312)
    assert report["npu"]["prompt_tokens"] > len(passage_words())
    setup.phone.set(npu={"garbage": True})
    result = setup.run(status=1)
    assert "self-test  failed" in result.stdout and "off by 97%" in result.stderr


def test_without_our_program_a_dropin_pack_runs_in_mnns_and_a_handoff_pack_is_refused(setup):
    setup.layout("handoff", program=False)
    assert "npupack header" in setup.error(2)
    assert not setup.phone.home.exists()
    setup.layout("dropin", program=False)
    result = setup.run()
    assert "self-test  not run" in result.stdout and "npupack header" in result.stderr


def test_a_runner_that_hangs_is_given_up_on(setup):
    setup.phone.set(cpu={"hang": True})
    assert "--timeout" in setup.error(3, "--timeout", 1)


@pytest.mark.parametrize(
    ("npu", "words"),
    [
        ({"reply": "The tower"}, "agree for"),
        ({"extra": 1}, "tokenizer"),
        ({"log": "Error in file QNNBackend.cpp, line 9: error code 6004\n"}, "error code 6004"),
        ({"log": "QNN: Failed to validate binary: 1000\n", "crash": True}, "Failed to validate binary"),
        ({"crash": True}, "QAIRT 2.40.0 or newer"),
    ],
)
def test_a_pack_that_fails_or_disagrees_is_a_fault_with_a_report(setup, npu, words):
    setup.phone.set(npu=npu)
    report = setup.report(status=1)
    assert not report["passed"] and words in report["fault"]
    assert report["cpu"]["prefill_tokens_per_second"] == 100


def test_the_bar_for_agreement_can_be_moved(setup):
    setup.phone.set(npu={"reply": "abcx"}, cpu={"reply": "abcd"})
    assert setup.report()["agreement"] == 0.75
    assert "75%" in setup.error(1, "--min-agreement", 1)


def test_two_empty_replies_are_not_agreement(setup):
    setup.phone.set(npu={"reply": "\n"}, cpu={"reply": "\n"})
    assert "nothing to compare" in setup.error(2)


def test_a_users_prompt_arrives_as_one_line_of_text(setup):
    setup.run(*setup.prompt("\ufeff# Título\r\n\r\n'$(touch hit)' and\n"))
    assert [run["prompts"] for run in setup.phone.runs()] == [[" # Título '$(touch hit)' and"]] * 2
    assert not list(setup.phone.root.rglob("hit"))


@pytest.mark.parametrize(("data", "words"), [(b" \n", "is empty"), (b"\xff\xfe", "not UTF-8")])
def test_an_unusable_prompt_is_refused(setup, data, words):
    assert words in setup.error(2, *setup.prompt(data))


def test_the_passage_is_cut_to_the_history_and_a_users_prompt_never_is(setup):
    setup.history(128)
    assert 64 < setup.report()["npu"]["prompt_tokens"] <= 118
    setup.run(*setup.prompt("word " * 118))
    assert "history of 128" in setup.error(2, *setup.prompt("word " * 119))
    assert "history of 128" in setup.error(2, "--tokens", 128)


def test_a_history_that_the_manifest_lacks_is_learnt_from_the_runner(setup):
    setup.edit(lambda manifest: manifest["chips"]["v75"].update(build={}))
    setup.phone.set(history=128)
    assert "history of 128" in setup.error(2)


@pytest.mark.parametrize(
    ("soc", "words"),
    [
        ("SM8750", "npupack build --chip v79"),
        ("SM8845", "rejects binaries compiled for SM8850"),
        ("Tensor G4", "no SoC named 'Tensor G4'"),
        ("", "does not report its SoC"),
    ],
)
def test_a_phone_that_no_folder_fits_is_told_why(setup, soc, words):
    setup.phone.set(soc=soc)
    error = setup.error(2)
    assert words in error and "v75 (SM8650), v81 (SM8850)" in error


@pytest.mark.parametrize(("soc", "args"), [("SM8650-AC", []), ("QCS8650", ["--chip", "v75"])])
def test_a_variant_of_an_soc_gets_its_folder(setup, soc, args):
    setup.phone.set(soc=soc)
    assert setup.report(*args)["chip"] == "v75"


def test_qualcomms_libraries_come_whole_from_the_runner_or_whole_from_the_sdk(setup):
    places = {name: "hexagon-v75/unsigned" if "Skel" in name else "aarch64-android" for name in QNN}
    sdk = write_files(setup.root / "sdk", {f"lib/{place}/{name}": "sdk" for name, place in places.items()})
    (setup.runner / QNN[0]).unlink()
    assert QNN[0] in setup.error(2, QNN_SDK_ROOT=str(sdk))
    for name in QNN[1:]:
        (setup.runner / name).unlink()
    assert "QNN_SDK_ROOT" in setup.error(2)
    setup.run(QNN_SDK_ROOT=str(sdk))
    assert {(setup.phone.home / "runner" / name).read_text() for name in QNN} == {"sdk"}


def test_a_runner_folder_without_llm_demo_is_refused(setup):
    (setup.runner / "llm_demo").unlink()
    assert "has no llm_demo" in setup.error(2)


@pytest.mark.parametrize(
    ("devices", "args", "words"),
    [
        ({}, [], "No phone is connected"),
        ({"A1": "device", "B2": "device"}, [], "A1, B2. Choose one with --serial"),
        ({"A1": "unauthorized"}, [], "accept the USB debugging prompt"),
        ({"A1": "offline"}, [], "adb reconnect"),
        ({"A1": "no permissions (user in plugdev group)"}, [], "udev"),
        ({"A1": "recovery"}, [], "'recovery'"),
        ({"R5CX10": "device"}, ["--serial", "R5CX1"], "Did you mean R5CX10?"),
    ],
)
def test_anything_but_one_ready_phone_is_a_clear_error(setup, devices, args, words):
    setup.phone.set(devices=devices)
    assert words in setup.error(2, *args)


def test_android_serial_chooses_among_several_phones(setup):
    setup.phone.set(devices={"A1": "unauthorized", "B2": "device"})
    assert setup.report(ANDROID_SERIAL="B2")["serial"] == "B2"


def test_a_missing_adb_is_named(setup):
    assert "adb is not on PATH" in setup.error(2, PATH=str(setup.root))


@pytest.mark.skipif(not (ADB := shutil.which("adb")), reason="adb is not installed")
def test_the_real_adb_with_no_device_gives_a_clear_error(setup, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The server is the test's own, and looks for no USB device, emulator or mDNS service.
    env = dict.fromkeys(["ADB_USB", "ADB_EMU", "ADB_MDNS", "ADB_LOCAL_TRANSPORT_MAX_PORT"], "0") | {
        "ADB_SERVER_SOCKET": f"tcp:{port}",
        "HOME": str(tmp_path),
        "TMPDIR": str(tmp_path),
        "PATH": ADB.removesuffix("/adb"),
    }
    with subprocess.Popen([ADB, "-L", f"tcp:{port}", "server", "nodaemon"], env=env) as server:
        try:
            while not listening(port):
                assert server.poll() is None
                time.sleep(0.02)
            assert "No phone is connected" in setup.error(2, **env)
        finally:
            server.kill()


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
