"""Compare how MNN reads and writes text with how Transformers does, for a model that was just converted."""

import resource
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from unicodedata import normalize

import jinja2
import psutil

from pipeline.errors import BadInput
from pipeline.files.documents import dump_json
from pipeline.jobs.workers import Crashed, Workers, time_limit
from pipeline.mnn.configs import Configs
from pipeline.mnn.runtime import NO_GRAPH, open_llm
from pipeline.source.convert.text import SourceText

PROBES = {
    "English": "Hello, world! It's 9:30, and I'M sure they've read O'Neill's book... Haven't they?",
    "accents": "Déjà vu in Zürich, smörgåsbord, İstanbul, Việt Nam",
    "decomposed accents": "cafe\u0301 A\u030angstro\u0308m Vie\u0323\u0302t",
    "Chinese and Japanese": "今天的天气很好\uff0c我们去公园吧。東京タワーへ行きましょう。",
    "Korean": "안녕하세요, 오늘 날씨가 좋네요.",
    "Cyrillic and Greek": "Привет, как дела? Καλημέρα κόσμε.",
    "Arabic and Persian": "مرحبا بالعالم \u0661\u0662\u0663 می\u200cروم",
    "Hindi and Thai": "नमस्ते दुनिया, สวัสดีครับ",
    "emoji": "ok 😀 👩\u200d💻 🇫🇷 ❤\ufe0f",
    "numbers": "In 2024, 1234567 x 3.14 = ½ of -0.5e10 m²",
    "code": 'def parseJSON(x):\n\tif x["a_b"] >= 10:\n        return f"{x!r}"  # HTTPServer\n',
    "spaces": "  two  spaces\u00a0and\ttabs \n\n\r\n end   ",
}
SYSTEM, QUESTION = ("system", "You are terse."), ("user", "What is 2 + 3?")
EARLIER = [
    ("user", " Name a colour.\n"),
    ("assistant", "<think>\nAny will do.\n</think>\n\nBlue."),
    ("user", "And another?"),
    ("assistant", "Red. "),
]
CHATS = {
    "a one-turn chat": [QUESTION],
    "a chat with a system prompt": [SYSTEM, QUESTION],
    "a chat with earlier reasoning": [*EARLIER, QUESTION],
    "a chat with a system prompt and earlier reasoning": [SYSTEM, *EARLIER, QUESTION],
}
SECONDS = 60
# Some templates make MNN's parser fill a list without end.
SPARE_BYTES = 2 << 30
SAMPLED_TOKENS = 200
Chat = list[dict[str, str]]


@dataclass
class Reading:
    """What one side makes of the probes and the chats. `words` holds what each token is written as."""

    probes: dict[str, list[int]] = field(default_factory=dict)
    chats: dict[str, list[int]] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)
    words: dict[int, str] = field(default_factory=dict)
    stop_ids: list[int] = field(default_factory=list)


def settle_text(text: SourceText, folder: Path, shown_as: Path, work: Path) -> dict[str, Any]:
    """Gives the MNN model in `folder` the first form of the chat template with which MNN agrees.

    Refuses a model whose chats, stop ids or text would differ. Reports the probes that only get other ids.
    """
    probes, configs, faults = PROBES | _own_probes(text), Configs.read(folder), []
    forms, lacking = text.templates()
    for form, template in forms.items():
        if template:
            with_template = configs.llm_config | {"jinja": text.jinja(template)}
            configs.path("llm_config").write_bytes(dump_json(with_template))
        fault, differing = _compare(text, probes, Configs.read(folder), shown_as, work)
        if not fault:
            return {
                "probes": len(probes),
                "other_ids": differing,
                "template": form,
                "template_lacks": lacking,
            }
        faults.append(fault + (f" (MNN lacks {', '.join(lacking)})" if lacking else ""))
    raise BadInput(
        f"{shown_as} is not supported: a phone would not read and write text as Transformers does. "
        f"{faults[0]}. Change the checkpoint's chat template or tokenizer, or choose another model."
    )


def _own_probes(text: SourceText) -> dict[str, str]:
    """Texts made of the tokenizer's own added tokens, and of the words that it takes whole."""
    backend = text.tokenizer.backend_tokenizer
    added = [
        token.content
        for number, token in sorted(backend.get_added_tokens_decoder().items())
        if number < text.vocabulary
    ]
    added = added[:SAMPLED_TOKENS] + added[SAMPLED_TOKENS:][-SAMPLED_TOKENS:]
    probes = {"special tokens": "".join(f"a{token}\nb {token} c{token}{token}" for token in added)}
    if getattr(backend.model, "ignore_merges", False):
        model, vocabulary = backend.model, backend.get_vocab(with_added_tokens=False)
        model.ignore_merges = False
        whole = sorted(number for token, number in vocabulary.items() if len(model.tokenize(token)) > 1)
        model.ignore_merges = True
        probes["words that no merge leads to"] = "\n".join(
            backend.decode([each]) for each in whole[:SAMPLED_TOKENS]
        )
    return {name: probe for name, probe in probes.items() if probe}


def _compare(
    text: SourceText, probes: dict[str, str], configs: Configs, shown_as: Path, work: Path
) -> tuple[str | None, list[str]]:
    """What rules the model out, if anything, and the probes whose text survives with other ids."""

    def run(what: str, side: Callable[..., Reading], *args: Any) -> Reading:
        return Workers("fork").run(what, side, *args, time_limit=time_limit(SECONDS))

    source = (f"The chat template of {shown_as}", _in_transformers, text, probes, shown_as)
    expected = run(*source)
    try:
        found = run(
            "MNN's tokenizer or chat template", _in_mnn, configs, probes, expected, text.vocabulary, work
        )
    except Crashed as error:
        return str(error).rstrip("."), []
    if found.prompts != expected.prompts:
        # A template may write the date, which may have changed since.
        expected = run(*source)
    differing = [name for name in probes if found.probes[name] != expected.probes[name]]
    return next(_faults(text, probes, found, expected), None), differing


def _faults(text: SourceText, probes: dict[str, str], found: Reading, expected: Reading) -> Iterator[str]:
    for name, prompt in expected.prompts.items():
        if found.prompts[name] != prompt:
            yield f"For {name}, the chat template gives {_parting(found.prompts[name], prompt)}"
        if found.chats[name] != expected.chats[name]:
            yield f"For {name}, the tokenizer gives {_parting(found.chats[name], expected.chats[name])}"
    if found.stop_ids != text.stop_ids:
        yield f"MNN stops at the ids {found.stop_ids}, and Transformers at {text.stop_ids}"
    for number, word in expected.words.items():
        if found.words[number] != word:
            yield f"The token {number} is written as {_parting(found.words[number], word)}"
    for name, probe in probes.items():
        ours, theirs = (_decoded(text, side.probes[name]) for side in (found, expected))
        if ours not in (theirs, normalize("NFC", probe).strip(" ")):
            yield f'The text of the probe "{name}" becomes {_parting(ours, theirs)}'


def _decoded(text: SourceText, ids: list[int]) -> str:
    """The text that a model reads. Where Transformers has the unknown token, MNN has nothing."""
    known = [each for each in ids[len(text.start_ids) :] if each != text.tokenizer.unk_token_id]
    return normalize("NFC", text.tokenizer.backend_tokenizer.decode(known, False)).strip(" ")


def _parting(found: Any, expected: Any) -> str:
    """The two sequences around the first place where they differ."""
    same = sum(1 for _ in takewhile(bool, map(eq, found, expected)))
    reach = 20 if isinstance(found, str) else 3
    around = slice(max(same - reach, 0), same + 2 * reach)
    return f"{found[around]!r} in MNN and {expected[around]!r} in Transformers"


def _messages(name: str) -> Chat:
    return [{"role": role, "content": content} for role, content in CHATS[name]]


def _in_transformers(text: SourceText, probes: dict[str, str], shown_as: Path) -> Reading:
    tokenizer, reading = text.tokenizer, Reading()
    for name, probe in probes.items():
        reading.probes[name] = text.start_ids + tokenizer.encode(probe, add_special_tokens=False)
    refusals = []
    for name in CHATS if text.template else ():
        try:
            reading.prompts[name] = _rendered(text, _messages(name))
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
            # A template may turn a system prompt away.
            refusals.append(error)
            continue
        reading.chats[name] = tokenizer.encode(reading.prompts[name], add_special_tokens=False)
    if refusals and not reading.chats:
        raise BadInput(f"The chat template of {shown_as} fails in Transformers ({refusals[0]}). Correct it.")
    backend, first = tokenizer.backend_tokenizer, tokenizer.encode("a", add_special_tokens=False)
    special = {number for number, token in backend.get_added_tokens_decoder().items() if token.special}
    for number in {each for ids in reading.probes.values() for each in ids} - special:
        word = backend.decode([*first, number]).removeprefix(backend.decode(first))
        # Part of a character cannot be handed over from MNN.
        if "\N{REPLACEMENT CHARACTER}" not in word:
            reading.words[number] = word
    return reading


def _rendered(text: SourceText, chat: Chat) -> str:
    """Like MNN, it gives each message as a list of parts to a template that takes nothing else."""
    options = {"chat_template": text.template, "tokenize": False, "add_generation_prompt": True}
    plain = text.tokenizer.apply_chat_template(chat, **options)
    if QUESTION[1] in plain or "'type'" not in str(text.template).replace('"', "'"):
        return plain
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat]
    return text.tokenizer.apply_chat_template(parts, **options)


def _in_mnn(
    configs: Configs, probes: dict[str, str], expected: Reading, vocabulary: int, work: Path
) -> Reading:
    most = psutil.Process().memory_info().data + SPARE_BYTES
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    llm, reading = open_llm(configs, NO_GRAPH, Path(mkdtemp(dir=work))), Reading()
    reading.probes = {name: llm.tokenizer_encode(probe) for name, probe in probes.items()}
    reading.prompts = {name: llm.apply_chat_template(_messages(name)) for name in expected.prompts}
    reading.chats = {name: llm.tokenizer_encode(prompt) for name, prompt in reading.prompts.items()}
    reading.words = {number: llm.tokenizer_decode(number) for number in expected.words}
    for number in range(vocabulary):
        llm._c_obj.set_context({"current_token": number, "status": 0})
        if llm.stoped():
            reading.stop_ids.append(number)
    return reading
