"""Write MNN's tokenizer.mtok, from the steps of Transformers' tokenizer put in terms that MNN has.

llmexport writes the file from a tokenizer.json. It takes each step for the one of the same name in MNN,
and some of those do something else. Only steps that MNN 3.5.0 has are used.
"""

import itertools
import json
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from pipeline.files.documents import dump_json
from pipeline.source.convert import llmexport
from pipeline.source.convert.text import SourceText

Step = dict[str, Any]
UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD", "Precompiled", "Nmt")
# MNN's patterns see every letter outside ASCII as \x01, and take \p{Lu} for any letter.
LETTER_CLASSES = {"Lu": r"A-Z\x01", "Ll": r"a-z\x01", "Lt": r"\x01", "Lm": r"\x01", "Lo": r"\x01"}
# Characters that text has no use for: NUL, and the last plane of private ones.
LEAD, START, EATS_RIGHT, EATS_LEFT, FIRST_MARK = "\0", "\U00100000", "\U00100001", "\U00100002", 0x100003
LONGEST_STRIPPED = 32


def write_tokenizer(text: SourceText, folder: Path) -> None:
    spec = json.loads(text.tokenizer.backend_tokenizer.to_str())
    added = spec["added_tokens"] = [each for each in spec["added_tokens"] if each["id"] < text.vocabulary]
    normalizers = [new for step in _flat(spec["normalizer"], "normalizers") for new in _normalizer(step)]
    cutters = _flat(spec["pre_tokenizer"], "pretokenizers")
    marks_first = any(step.get("prepend_scheme") == "first" for step in cutters)
    cutters = [new for step in cutters for new in _pre_tokenizer(step)]
    byte_level = any(step["type"] == "ByteLevel" for step in cutters + _flat(spec["decoder"], "decoders"))
    if spec["model"]["type"] == "BPE":
        _spell_added_tokens(spec, byte_level)
        if marks_first:
            before, after = _mark_first_word(spec)
            normalizers = before + normalizers + after
            cutters.insert(0, _split(r"\x00."))
        _fill_gaps(spec["model"]["vocab"])
    spec["normalizer"] = _sequence(normalizers, "normalizers")
    spec["pre_tokenizer"] = _sequence(cutters, "pretokenizers")
    # A reply is decoded a token at a time, for which MNN only looks at the kind of decoder.
    if (spec["decoder"] or {}).get("type") != "WordPiece":
        spec["decoder"] = {"type": "ByteLevel" if byte_level else "ByteFallback"}
    # MNN looks for the special ones first, by the shortest match and without stripping spaces.
    contents = "\n".join(each["content"] for each in added)
    for each in spec["added_tokens"]:
        each["special"] &= not (each["lstrip"] or each["rstrip"]) and contents.count(each["content"]) == 1

    writer = llmexport.load("utils.tokenizer").LlmTokenizer
    stand_in = SimpleNamespace(
        stop_ids=text.stop_ids,
        tokenizer=SimpleNamespace(get_prefix_tokens=lambda: text.start_ids),
        _write_norm_table=writer._write_norm_table,
        _generate_nfd_table=writer._generate_nfd_table,
    )
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        marks = {"bos_token": text.tokenizer.bos_token, "eos_token": text.tokenizer.eos_token}
        Path(scratch, "tokenizer_config.json").write_bytes(dump_json(marks))
        Path(scratch, "tokenizer.json").write_text(json.dumps(spec))
        writer.export_mtok(stand_in, str(folder), f"{scratch}/tokenizer.json")


def _flat(step: Step | None, key: str) -> list[Step]:
    if step is None:
        return []
    return [inner for each in step[key] for inner in _flat(each, key)] if key in step else [step]


def _sequence(steps: list[Step], key: str) -> Step | None:
    return {"type": "Sequence", key: steps} if steps else None


def _replace(old: str, new: str) -> Step:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _split(pattern: str, behavior: str = "Isolated", invert: bool = False) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}


def _normalizer(step: Step) -> list[Step]:
    """A step that MNN lacks is left out, and the comparison shows what that costs."""
    if step["type"] in UNICODE_FORMS:
        return list(_as_replacements(step))
    if step["type"] == "Replace" and step["pattern"] == {"Regex": " {2,}"}:
        return [_replace("   ", "  ")] * 12 + [_replace("  ", step["content"])]
    known = step["type"] in ("Prepend", "Lowercase", "BertNormalizer") or "String" in step.get("pattern", ())
    return [step] if known else []


def _as_replacements(step: Step) -> Iterator[Step]:
    """MNN's own Unicode normalizer turns joiners into spaces, and never joins a letter with its accent."""
    model = {"type": "BPE", "vocab": {}, "merges": []}
    normalize = Tokenizer.from_str(json.dumps({"normalizer": step, "model": model})).normalizer.normalize_str
    invisible = [
        char
        for char in map(chr, range(1, 0x10000))
        if unicodedata.category(char) in ("Cc", "Cf", "Zs", "Zl", "Zp")
    ]
    composed = [char for char in map(chr, range(0x30000)) if unicodedata.decomposition(char)]
    for char in sorted({*invisible, *composed, "\N{REPLACEMENT CHARACTER}"}):
        if (normal := normalize(char)) != char:
            yield _replace(char, normal)
    for char in sorted(composed, key=lambda char: len(unicodedata.normalize("NFD", char))):
        pieces = unicodedata.normalize("NFD", char)
        pair = unicodedata.normalize("NFC", pieces[:-1]) + pieces[-1]
        if pair != char and normalize(pair) == char:
            yield _replace(pair, char)


def _pre_tokenizer(step: Step) -> list[Step]:
    match step["type"]:
        case "ByteLevel":
            spacer = {"type": "Metaspace", "replacement": " ", "add_prefix_space": True}
            return [spacer, step] if step["add_prefix_space"] else [step]
        case "Metaspace":
            own = step | {"add_prefix_space": step["prepend_scheme"] == "always"}
            return [_split(" [^ ]*"), own] if step["split"] else [own]
        case "Digits":
            return [_split(r"\p{N}" if step["individual_digits"] else r"\p{N}+")]
        case "Whitespace":
            return [_split(r"\w+|[^\w\s]+", "Removed", invert=True)]
        case "Punctuation":
            return [_splitting(r"[\p{P}$+<=>^`|~]", step["behavior"], invert=False)]
        case "Split":
            pattern = step["pattern"].get("Regex") or re.escape(step["pattern"]["String"])
            return [_splitting(pattern, step["behavior"], step["invert"])]
    return [step] if step["type"] in ("BertPreTokenizer", "WhitespaceSplit") else []


def _splitting(pattern: str, behavior: str, invert: bool) -> Step:
    def by_case(found: re.Match[str]) -> str:
        return re.sub(r"\\p\{(L[ultmo])\}", lambda name: LETTER_CLASSES[name[1]], found[0])

    pattern = re.sub(r"\[(?:\\.|[^\]\\])*\]", by_case, pattern)
    # MNN takes the second sign of a possessive quantifier for a plus.
    pattern = re.sub(r"(\\p\{\w+\}|\\.|\[(?:\\.|[^\]\\])*\])|([?+*}])\+", r"\1\2", pattern)
    # llmexport would write these two as "Removed".
    if behavior == "Contiguous":
        return _split(f"(?:{pattern})+")
    if behavior == "MergedWithNext":
        return _split(rf"(?:{pattern})(?:(?!{pattern})[\s\S])*")
    return _split(pattern, behavior, invert)


def _spell_added_tokens(spec: Step, byte_level: bool) -> None:
    """MNN writes nothing for a token that is not in the model's own vocabulary, such as Qwen3's <think>."""
    vocabulary = spec["model"]["vocab"]
    known, to_bytes = (
        set(vocabulary.values()),
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
    )
    for each in spec["added_tokens"]:
        if each["id"] not in known and not each["special"]:
            spelling = to_bytes.pre_tokenize_str(each["content"])[0][0] if byte_level else each["content"]
            vocabulary.setdefault(spelling, each["id"])


def _fill_gaps(vocabulary: dict[str, int]) -> None:
    """MNN makes room for as many ids as there are entries. Of two with one id, it writes the later."""
    last = vocabulary[max(vocabulary)]
    vocabulary |= {
        f"{LEAD}{LEAD}{gap}": last for gap in range(max(vocabulary.values()) + 1 - len(vocabulary))
    }


def _mark_first_word(spec: Step) -> tuple[list[Step], list[Step]]:
    """The normalizers that go before and after the others, where only a text's first word gains a space.

    MNN cuts a text at its added tokens, and cannot tell the first piece from the others. So the text stays
    whole: each added token becomes a pair of marks, which the first of all merges turns into its id.
    """
    model, added = spec["model"], sorted(spec["added_tokens"], key=lambda each: -len(each["content"]))
    vocabulary, spec["added_tokens"] = model["vocab"], []
    vocabulary |= {each["content"]: each["id"] for each in added}
    # The marks' own ids have no embedding, so marks that a text brings along are dropped.
    unused = itertools.count(max(vocabulary.values()) + 1)
    marks = [chr(FIRST_MARK + number) for number in range(len(added))]
    before = [_replace(mark, "") for mark in (LEAD, *marks)]
    vocabulary.setdefault(LEAD, next(unused))
    for mark, each in zip(marks, added, strict=True):
        vocabulary |= {mark: next(unused), LEAD + mark: each["id"]}
        spelled = EATS_LEFT * each["lstrip"] + LEAD + mark + EATS_RIGHT * each["rstrip"]
        before.append(_replace(each["content"], spelled))
    model["merges"][:0] = [[LEAD, mark] for mark in marks]
    if any(each["lstrip"] or each["rstrip"] for each in added):
        for space in " \n\t\r" * LONGEST_STRIPPED:
            before += [_replace(EATS_RIGHT + space, EATS_RIGHT), _replace(space + EATS_LEFT, EATS_LEFT)]
        before += [_replace(EATS_RIGHT, ""), _replace(EATS_LEFT, "")]
    unmarked = [_replace(START + first, first) for first in (LEAD, " ", "▁")]
    return before, [{"type": "Prepend", "prepend": START}, *unmarked, _replace(START, " ")]
