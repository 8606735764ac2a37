"""A converted model's tokenizer, chat template and stop ids, in MNN's own runtime against Transformers."""

import io
import json
import random
import shutil
from pathlib import Path
from tempfile import mkdtemp

import pytest
import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, LlamaTokenizer

from pipeline.check.text import settle_text
from pipeline.errors import BadInput
from pipeline.mnn.configs import Configs
from pipeline.mnn.tokenizer import with_tokenizer
from pipeline.source.convert.template import Rewriting
from pipeline.source.convert.text import read_text
from pipeline.source.convert.tokenizer import write_tokenizer
from tests.cli import npupack
from tests.models import CHECKPOINT, FIXTURES, SMALL, build, copy_of, edit_json

CHAT = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "one two  three"},
    {"role": "assistant", "content": "<think>a</think>b</think>c"},
    {"role": "user", "content": "again"},
]
CHATML = json.loads((CHECKPOINT / "tokenizer_config.json").read_text())["chat_template"]


@pytest.fixture
def source(tmp_path):
    """A checkpoint whose tokenizer.json Transformers takes as it is."""
    folder = copy_of(CHECKPOINT, tmp_path)
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return folder


def edit_tokenizer(folder, *added, **steps):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(added))
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    tokenizer.save(str(folder / "tokenizer.json"))


def converted(source):
    """The text half of a conversion, put into a download whose weights nothing here reads."""
    work = Path(mkdtemp(dir=source.parent))
    folder, text = copy_of(FIXTURES / "qwen3-v361-default", work), read_text(source, source)
    edit_json(folder / "llm_config.json", jinja={})
    write_tokenizer(text, folder)
    return folder, settle_text(text, folder, source, work)


def in_mnn(folder, ask):
    return with_tokenizer(Configs.read(folder), 512, folder.parent, lambda tokenizer: ask(tokenizer.llm))


def require_same_ids(source, pieces):
    """On seeded random texts, which the comparison's own probes do not hold."""
    folder, report = converted(source)
    chance = random.Random(0)
    texts = ["".join(chance.choices(pieces, k=chance.randint(1, 9))) for _ in range(150)]
    wanted = AutoTokenizer.from_pretrained(source)(texts, add_special_tokens=False)["input_ids"]
    found = in_mnn(folder, lambda llm: [llm.tokenizer_encode(text) for text in texts])
    assert dict(zip(texts, found, strict=True)) == dict(zip(texts, wanted, strict=True))
    assert report["other_ids"] == []
    return folder


def stop_ids(folder):
    _, counts, ids, _ = (folder / "tokenizer.mtok").read_bytes().split(b"\n", 3)
    special, stops, _ = map(int, counts.split())
    return [int(each) for each in ids.split()[special : special + stops]]


BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
CUTTERS = {
    "a leading space": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "runs of digits": pre_tokenizers.Digits(individual_digits=False),
    "a literal": pre_tokenizers.Split(".", "merged_with_next"),
    "contiguous": pre_tokenizers.Split(Regex("[eh]"), "contiguous"),
    "possessive": pre_tokenizers.Split(Regex(r"[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+|\s+"), "isolated"),
    "by case": pre_tokenizers.Split(Regex(r"[\p{Lu}]*[\p{Ll}]+|[\p{Lu}]+"), "isolated"),
    "punctuation": pre_tokenizers.Punctuation(),
}


@pytest.mark.parametrize("name", CUTTERS)
def test_each_way_of_cutting_words_gives_the_ids_of_transformers(name, source):
    steps = [CUTTERS[name]] if name == "a leading space" else [CUTTERS[name], BYTES]
    edit_tokenizer(source, pre_tokenizer=pre_tokenizers.Sequence(steps), normalizer=None)
    require_same_ids(source, ["the", "The", "he", "in", " ", ".", "+", "12", "\u0663", "\n", "<|im_end|>"])


@pytest.mark.parametrize("form", [normalizers.NFC, normalizers.NFKC])
def test_joiners_survive_and_accents_are_joined(form, source):
    edit_tokenizer(source, normalizer=form())
    require_same_ids(
        source, ["e", "e\u0301", "u\u0308\u0304", "\u212b", "\ufb01", "\u200c", "\u200d", "😀", " "]
    )


def test_a_checkpoint_with_only_vocab_and_merges_works(tmp_path):
    source = copy_of(CHECKPOINT, tmp_path)
    (source / "tokenizer.json").unlink()
    require_same_ids(source, ["the", " ", "é", "12", "<|im_start|>"])


@pytest.mark.parametrize(("legacy", "keep_json"), [(False, True), (False, False), (True, True)])
def test_sentencepiece_gains_a_space_only_where_transformers_has_one(legacy, keep_json, tmp_path):
    source, model = tmp_path / "source", io.BytesIO()
    source.mkdir()
    shutil.copy(CHECKPOINT / "config.json", source)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a ferry crossed the river", "the user and the assistant"]),
        model_writer=model, model_type="bpe", vocab_size=300, byte_fallback=True, minloglevel=2,
        normalization_rule_name="identity", num_threads=1,
    )  # fmt: skip
    (source / "tokenizer.model").write_bytes(model.getvalue())
    tokenizer = LlamaTokenizer.from_pretrained(source, legacy=legacy)
    tokenizer.add_tokens([AddedToken("<|end|>", rstrip=True, normalized=False, special=True)])
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
    tokenizer.save_pretrained(source)
    if not keep_json:
        (source / "tokenizer.json").unlink()
    require_same_ids(source, ["the", "a", " ", "\n", "</s>", "<s>", "<|end|>", "é"])


def test_a_reply_shows_added_tokens_that_are_not_special(source):
    edit_tokenizer(source, "<think>", "<\uff5ctool▁call\uff5c>")
    folder = require_same_ids(source, ["<think>", "<", "a"])
    words = in_mnn(folder, lambda llm: [llm.tokenizer_decode(number) for number in (502, 503, 504)])
    assert words == ["", "<think>", "<\uff5ctool▁call\uff5c>"]


@pytest.mark.parametrize(
    ("template", "starts"),
    [("{{ bos_token }}" + CHATML, 1), (CHATML, 0), (None, 1)],
    ids=["written", "not", "none"],
)
def test_a_prompt_has_as_many_start_tokens_as_in_transformers(template, starts, source):
    start = processors.TemplateProcessing(single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 500)])
    edit_tokenizer(source, post_processor=start)
    edit_json(source / "tokenizer_config.json", bos_token="<|endoftext|>", chat_template=template)
    folder, _ = converted(source)
    assert (
        in_mnn(folder, lambda llm: llm.tokenizer_encode(llm.apply_chat_template("Hi"))).count(500) == starts
    )


@pytest.mark.parametrize(
    ("generation", "config", "wanted"),
    [
        ({"eos_token_id": [501, 500]}, 7, [500, 501, 502]),
        ({"eos_token_id": 500, "stop_strings": ["<|im_start|>"]}, 7, [500, 501, 502]),
        ({}, [7, 500], [7, 500, 502]),
    ],
)
def test_stop_ids_come_from_wherever_transformers_finds_them(generation, config, wanted, source):
    (source / "generation_config.json").write_text(json.dumps(generation))
    edit_json(source / "config.json", eos_token_id=config)
    assert stop_ids(converted(source)[0]) == wanted


@pytest.mark.parametrize("place", ["named", "file", "processor"])
def test_a_template_is_found_in_each_of_its_places(place, source):
    own = "{{ messages[-1].content }}!"
    named = [{"name": "a_tool", "template": "no"}, {"name": "default", "template": own}]
    edit_json(source / "tokenizer_config.json", chat_template=named if place == "named" else None)
    if place == "file":
        (source / "chat_template.jinja").write_text(own + "\n")
    if place == "processor":
        (source / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    assert in_mnn(converted(source)[0], lambda llm: llm.apply_chat_template("Hi")) == "Hi!"


EXPRESSIONS = [
    "m.content.split('</think>') | last",
    "(m.content.split(' ') | first).upper()",
    "m.role | title",
    "m.content.split('</think>', 1)[-1]",
    "m.content.rsplit('</think>', 1)[0]",
    "m.content.split() | join('_')",
    "m.name or m.role",
    "m.get('name', 'nobody')",
    "m.get('name') is none",
    "m['name'] is defined",
    "m.name | default('x')",
    "'!' if loop.last",
    "loop.index0 % 2",
    "loop.index * 3 // 2",
    "'-' * loop.revindex",
    "loop.previtem.role if not loop.first else None",
    "loop.nextitem is defined",
    "m.name ~ 1 ~ True",
    "messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | list",
    "messages | rejectattr('role', 'in', ['user']) | list | count",
    "', '.join(m.keys() | list | reverse | unique) | length",
    "m.content | replace('e', 'E') | trim",
    "m.content.replace('e', 'E', 1)",
    "m.role.startswith(('u', 's'))",
    "m.name is mapping",
    "loop.index is even",
    "'\\u00e9\\'\\\\'",
    "pad_token",
    "tools is none",
    "0 < loop.index0 < 3",
    "[2, loop.index] | max",
    "messages[9] is defined",
]
STATEMENTS = [
    "{% if m.role == 'system' %}{% continue %}{% elif loop.last %}{% break %}{% endif %}{{ m.role }}",
    "{% set said %} {{ m.role }} {% endset %}{{ said | trim }}{% filter upper %}{{ said }}{% endfilter %}",
    "{% set a, b = m.role, 1 %}{{ b }}{{ a }}{% with a = 2 %}{{ a }}{% endwith %}{{ a }}",
    "{% for x in [1, 2, 3] if x > loop.index %}{{ x }}{% else %}none{% endfor %}",
    "{% macro tag(m, end='>') %}<{{ m }}{{ end }}{% endmacro %}{{ tag(m.role) }}",
    "{%- generation %}\n  {# a note #}\n  {{ m.role }}\n  {%+ endgeneration %}\n",
]


def test_what_mnns_jinja_lacks_is_written_out_in_what_it_has(tmp_path):
    bodies = [f"{{{{ {each} }}}}" for each in EXPRESSIONS] + STATEMENTS
    templates = [f"{{% for m in messages %}}{body}|{{% endfor %}}" for body in bodies]
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    rewritten = [Rewriting(each, {"pad_token": tokenizer.pad_token, "tools": None}) for each in templates]

    def render(llm):
        for each in rewritten:
            llm.set_config({"jinja": {"chat_template": each.text}})
            yield llm.apply_chat_template(CHAT)

    found = in_mnn(copy_of(FIXTURES / "qwen3-v361-default", tmp_path), lambda llm: list(render(llm)))
    wanted = [tokenizer.apply_chat_template(CHAT, chat_template=each, tokenize=False) for each in templates]
    assert dict(zip(bodies, found, strict=True)) == dict(zip(bodies, wanted, strict=True))
    assert not any(each.lacking for each in rewritten)


@pytest.mark.parametrize(
    ("template", "form", "lacks"),
    [
        (CHATML, "kept", []),
        (
            CHATML + "{% if messages | length > 9 %}{{ (messages | last).content }}{% endif %}",
            "rewritten",
            [],
        ),
        (CHATML + "{% if tools %}{{ tools | dictsort }}{% endif %}", "rewritten", ["the filter dictsort"]),
    ],
)
def test_a_template_is_rewritten_only_where_that_helps(template, form, lacks, source):
    edit_json(source / "tokenizer_config.json", chat_template=template)
    report = converted(source)[1]
    assert (report["template"], report["template_lacks"]) == (form, lacks)


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        (
            "tokenizer_config.json",
            {"chat_template": "{{ messages[0].content[:3] }}"},
            "in MNN and 'Wha' in Transformers",
        ),
        (
            "tokenizer_config.json",
            {"chat_template": CHATML + "{{ 'a' | center(9) }}"},
            "lacks the filter center",
        ),
        ("tokenizer_config.json", {"chat_template": "{% if %}"}, "not valid Jinja"),
        ("tokenizer_config.json", {"chat_template": "{{ raise_exception('no') }}"}, "fails in Transformers"),
        (
            "tokenizer.json",
            {"normalizer": {"type": "Replace", "pattern": {"Regex": "o+"}, "content": "0"}},
            "tokenizer gives",
        ),
        ("generation_config.json", {"stop_strings": ["User says:"]}, "stops only at single tokens"),
        ("generation_config.json", {"eos_token_id": "end"}, "no token's id"),
        ("generation_config.json", {"eos_token_id": [502, 512]}, "token id 512.*vocab_size is 512"),
    ],
)
def test_a_difference_that_cannot_be_mended_is_refused(file, changes, words, source):
    edit_json(source / file, **changes)
    with pytest.raises(BadInput, match=words):
        converted(source)


def test_a_template_that_keeps_mnn_busy_is_stopped(source, monkeypatch):
    monkeypatch.setenv("NPUPACK_TIME_LIMIT", "1")
    # Transformers takes the other branch: MNN counts a text's bytes, and not its characters.
    loops = "{% for a in range(9999) %}" * 3 + "{% endfor %}" * 3
    edit_json(
        source / "tokenizer_config.json", chat_template=f"{{% if 'é' | length > 1 %}}{loops}{{% endif %}}"
    )
    with pytest.raises(BadInput, match="hung, and was stopped after 1 s"):
        converted(source)


def test_tokens_without_an_embedding_are_refused_with_both_sizes(source):
    edit_tokenizer(source, *(f"<x{number}>" for number in range(10)))
    said = npupack("export", source, "--out", source.parent / "out", status=2).stderr
    assert "has 513 tokens, and its vocab_size is 512" in said


def test_other_ids_for_the_same_text_are_named_in_the_output_and_the_manifest(source, tmp_path):
    model = json.loads((source / "tokenizer.json").read_text())["model"]
    model["vocab"]["Ġferry"] = model["vocab"].pop("".join(model["merges"].pop()))
    edit_json(source / "tokenizer.json", model=model | {"ignore_merges": True})
    pack = build(source, tmp_path / "dist", "--no-check")
    report = json.loads((pack / "MANIFEST.json").read_text())["cpu"]["build"]["check"]["text"]
    assert report["other_ids"] == ["words that no merge leads to"]
    again = ("build", source, "--chip", "v75", "--out", tmp_path / "dist", "--no-check", *SMALL)
    assert "These probes differ: words that no merge leads to." in npupack(*again).stdout
