"""Read what MNN's llm_demo printed. Its log and the model's reply share one stream."""

import re
from dataclasses import dataclass

REPLY = re.compile(r"^prompt file is [^\n]*\n(.*)\n#{33}\n(prompt tokens num = .*)", re.DOTALL | re.MULTILINE)

# MNN logs these and often carries on, to a summary and exit status 0.
FAULT = re.compile(
    r"(?:MNN_QNN: (?:Failed|Incorrect|Unrecognized|binaryInfo)|QNN: (?:Error|Failed)|\[Error\]: "
    r"|Error in file \S+, line \d+: error code|Error: (?:Response g|G)eneration failed|LLM init error"
    r"|memRegister fail|unable to load libcdsprpc|Could not (?:create|free) system context"
    r"|Plugin (?:is not supported|kernel compute failed|op infer shape failed)|Check failed: .* ==> "
    r"|\S+, can't find \d+ (?:in|out)put: |Can't find (?:mask from qnn|\d+ (?:in|out)put tensor of state)"
    r"|Can't open file:|Unable to open (?:llm_)?config file|size_limit must be array).*"
)


@dataclass(frozen=True)
class Run:
    """One prompt and its reply."""

    reply: str
    prompt_tokens: int
    reply_tokens: int
    prefill_tokens_per_second: float


def logged_faults(output: str) -> list[str]:
    """The errors in the output, once each, in order."""
    return list(dict.fromkeys(line.strip() for line in FAULT.findall(output)))


def parse_run(output: str) -> Run | None:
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
    run = Run(reply, int(figures[1]), int(figures[2]), float(figures[3]))
    return run if run.prompt_tokens and run.reply_tokens and run.prefill_tokens_per_second > 0 else None
