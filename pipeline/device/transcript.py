"""Read what llm_demo or npupack_demo printed. MNN's log and the model's reply share one stream."""

import re
from dataclasses import dataclass

REPLY = re.compile(r"^prompt file is [^\n]*\n(.*)\n#{33}\n(prompt tokens num = .*)", re.DOTALL | re.MULTILINE)

# MNN logs these and often carries on, to a summary and exit status 0.
FAULT = re.compile(
    r"(?:MNN_QNN: (?:Failed|Incorrect|Unrecognized|binaryInfo|Not supporting)|QNN: (?:Error|Failed)"
    r"|\[Error\]: |npupack: The (?:self-test|hand-off) failed"
    r"|Error in file \S+, line \d+: error code|Error: (?:Response g|G)eneration failed|LLM init error"
    r"|memRegister fail|unable to load libcdsprpc|Could not (?:create|free) system context"
    r"|Plugin (?:is not supported|kernel compute failed|op infer shape failed)|Check failed: .* ==> "
    r"|\S+, can't find \d+ (?:in|out)put: |Can't find (?:mask from qnn|\d+ (?:in|out)put tensor of state)"
    r"|Can't open file:|Unable to open (?:llm_)?config file|size_limit must be array).*"
)

# Errors that come before MNN opens any file of the pack, or that QNN gives for the device, its
# libraries or the link to it (1003, 1006 to 1009, 1011 and 14000 to 14999).
NO_NPU = re.compile(
    r"Plugin is not supported|not been registered for plugin|libcdsprpc|Could not create system context"
    r"|MNN_QNN: (?:Not supporting device|Failed to (?:open QNN|load symbol|call 'Qnn|get interface"
    r"|find a valid interface|initialize logging|create the (?:backend|device)))"
    r"|(?:error code|validate binary:) (?:100[36-9]|1011|14\d{3})\b"
)
SELF_TEST_ERROR = re.compile(r"^self-test error = (\d+\.\d+)$", re.MULTILINE)
SELF_TEST_FAILED = "npupack: The self-test failed"


@dataclass(frozen=True)
class Transcript:
    """One prompt and its reply."""

    reply: str
    prompt_tokens: int
    reply_tokens: int
    prefill_tokens_per_second: float


def logged_faults(output: str) -> list[str]:
    """The errors in the output, once each, in order."""
    return list(dict.fromkeys(line.strip() for line in FAULT.findall(output)))


def self_test_error(output: str) -> float | None:
    """The error with which the self-test passed, before the prompt was read. None unless it did."""
    found = SELF_TEST_ERROR.search(output.partition("prompt file is ")[0])
    return float(found[1]) if found else None


def parse_run(output: str) -> Transcript | None:
    """The run, or None unless the output has a whole summary of a prompt that was really read."""
    if not (found := REPLY.search(output)):
        return None
    reply, summary = found.groups()
    figures = re.match(
        r"prompt tokens num = (\d+)\ndecode tokens num = (\d+)\n.*^prefill speed = (\d+\.\d+) tok/s$",
        summary,
        re.DOTALL | re.MULTILINE,
    )
    if not figures:
        return None
    run = Transcript(reply, int(figures[1]), int(figures[2]), float(figures[3]))
    return run if run.prompt_tokens and run.reply_tokens and run.prefill_tokens_per_second > 0 else None
