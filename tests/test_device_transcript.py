"""Reading llm_demo's output."""

import random

import pytest

from pipeline.device.report import agreement
from pipeline.device.transcript import NO_NPU, Transcript, logged_faults, parse_run
from tests.standins.adb import summary

HEAD = "config path is m/config.json\nPrepare for tuning opt End\nprompt file is /a b/prompt.txt\n"
PIECES = ["word", " ", "\n", "é", "\ufffd", "#" * 33, "prompt file is x\n", "Error", summary(1, 2, 3.0)]


def test_any_reply_and_its_figures_are_read_back_even_when_the_reply_imitates_the_log():
    rng = random.Random(7)
    for _ in range(500):
        reply = "".join(rng.choices(PIECES, k=rng.randrange(8)))
        figures = rng.randint(1, 9999), rng.randint(1, 99), rng.randint(1, 10**7) / 100
        output = HEAD + reply + summary(*figures)
        assert parse_run(output) == Transcript(reply, *figures)
        assert logged_faults(output) == []


def test_output_cut_off_anywhere_gives_the_true_run_or_none():
    output = HEAD + "hello" + summary(937, 10, 1234.56)
    assert {parse_run(output[:end]) for end in range(len(output))} == {
        None,
        Transcript("hello", 937, 10, 1234.56),
    }


@pytest.mark.parametrize(
    "figures", [(0, 0, float("nan")), (900, 10, float("inf")), (900, 0, 5.0), (900, 10, 0.0), (0, 10, 5.0)]
)
def test_a_summary_of_no_work_is_no_run(figures):
    assert parse_run(HEAD + summary(*figures)) is None


@pytest.mark.parametrize(
    "line",
    [
        "Error in file QNNBackend.cpp, line 1290: error code 6004",
        "QNN: Failed to validate binary: 1000",
        "MNN_QNN: Failed to create the device, error:14001",
        "[Error]: tokenizer file not found: m/tokenizer.txt",
        "Can't find mask from qnn model",
        "Can't open file:m/embeddings_bf16.bin",
    ],
)
def test_an_error_logged_in_the_middle_of_a_reply_is_found_once(line):
    assert logged_faults(f"{HEAD}one{line}\n two{line}\n{summary(9, 2, 1.0)}") == [line]


@pytest.mark.parametrize(
    ("line", "is_the_npu"),
    [
        ("MNN_QNN: Failed to create the device, error:14001", True),
        ("MNN_QNN: Failed to create the backend.", True),
        ("MNN_QNN: Failed to initialize logging in the backend.", True),
        ("MNN_QNN: Failed to find a valid interface.", True),
        ("MNN_QNN: Failed to get interface providers: 0 interface providers.", True),
        ("MNN_QNN: Failed to call 'QnnInterface_getProviders'.", True),
        ("MNN_QNN: Failed to load symbol <QnnSystemInterface_getProviders>.", True),
        ("MNN_QNN: Failed to open QNN libs.", True),
        ("MNN_QNN: Not supporting device API.", True),
        ("Could not create system context handle.", True),
        ("unable to load libcdsprpc.so", True),
        ("Error in file QNNPerf.cpp, line 19: error code 14001", True),
        ("Error in file QNNBackend.cpp, line 1290: error code 1007", True),
        ("Error in file QNNBackend.cpp, line 1007: error code 6004", False),
        ("QNN: Failed to validate binary: 5000", False),
        ("MNN_QNN: Failed to find raw shape o_0_0.", False),
        ("MNN_QNN: Failed to compute shape for Plugin Op.", False),
        ("MNN_QNN: Failed while copying graphs Info.", False),
    ],
)
def test_an_error_is_put_down_to_the_npu_or_to_the_pack(line, is_the_npu):
    (fault,) = logged_faults(f"{line}\n")
    assert bool(NO_NPU.search(fault)) == is_the_npu


@pytest.mark.parametrize(
    ("first", "second", "share"),
    [("abcd", "abcd", 1), ("abcd", "abxd", 0.5), ("abcd", "a", 0.25), ("abcd", "", 0), ("", "", 0)],
)
def test_agreement_ends_at_the_first_difference_whichever_reply_is_longer(first, second, share):
    assert agreement(first, second) == agreement(second, first) == share
