"""What a trial on a phone found."""

from dataclasses import asdict, dataclass
from itertools import takewhile
from typing import Any

from pipeline.device.transcript import Transcript


def agreement(first: str, second: str) -> float:
    """The share of the longer reply that comes before the first difference."""
    same = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return len(list(same)) / max(len(first), len(second), 1)


@dataclass(frozen=True)
class Report:
    """`npu` is None, and `failure` says why, when the pack did not run.

    `self_test` is "passed", "failed" or "not run", and None for a pack that has none.
    """

    pack: str
    chip: str
    serial: str
    soc: str
    pushed: list[str]
    unchanged: int
    min_agreement: float
    cpu: Transcript
    npu: Transcript | None
    failure: str | None
    self_test: str | None
    self_test_error: float | None

    @property
    def fault(self) -> str | None:
        """What is wrong with the pack on this phone, if anything."""
        if not self.npu:
            return self.failure
        if self.npu.prompt_tokens != self.cpu.prompt_tokens:
            return (
                f"The pack reads the prompt as {self.npu.prompt_tokens} tokens and the CPU model as "
                f"{self.cpu.prompt_tokens}. Check the tokenizer that config_qnn.json names."
            )
        if (share := agreement(self.cpu.reply, self.npu.reply)) < self.min_agreement:
            return (
                f"The replies agree for {share:.0%} of their length, less than {self.min_agreement:.0%}. "
                "`npupack check` tells whether the pack itself computes the wrong thing."
            )
        return None

    def as_json(self) -> dict[str, Any]:
        """The report for a program."""
        fields = {key: value for key, value in asdict(self).items() if key != "failure"}
        share = speedup = None
        if self.npu:
            share = agreement(self.cpu.reply, self.npu.reply)
            speedup = self.npu.prefill_tokens_per_second / self.cpu.prefill_tokens_per_second
        verdict = {"passed": self.fault is None, "fault": self.fault}
        return {**verdict, **fields, "agreement": share, "prefill_speedup": speedup}

    def as_text(self) -> str:
        """The report for a person."""
        lines = [
            f"{self.pack} {self.chip} on {self.serial} ({self.soc or 'SoC not reported'})",
            f"files      {len(self.pushed)} pushed, {self.unchanged} unchanged, sha256 verified on the phone",
            f"prompt     {self.cpu.prompt_tokens} tokens",
        ]
        if self.self_test:
            error = "" if self.self_test_error is None else f", with an error of {self.self_test_error:.1%}"
            lines.append(f"self-test  {self.self_test}{error}")
        for name, run in (("CPU", self.cpu), ("NPU", self.npu)):
            if run:
                lines.append(
                    f"{name}        prefill {run.prefill_tokens_per_second:.1f} tok/s  {run.reply!r}"
                )
        if self.npu:
            figures = self.as_json()
            lines.append(f"speed-up   {figures['prefill_speedup']:.2f}x")
            lines.append(f"agreement  {figures['agreement']:.0%}")
        return "\n".join(lines)
