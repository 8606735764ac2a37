"""Read untrusted JSON, compare it with a schema, and write JSON the same way every time."""

import json
import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

from pipeline.errors import BadInput, suggest
from pipeline.files.paths import DATA

MAX_BYTES = 4 << 20
MAX_DEPTH = 32
MAX_PROMPT_BYTES = 1 << 20
BETWEEN_PROMPTS = re.compile(r"^---[ \t]*$", re.MULTILINE)


def parse_json(data: bytes, name: str) -> dict[str, Any]:
    """The JSON object in `data`. `name` is what errors call the file."""
    value = parse_value(data, name)
    if not isinstance(value, dict):
        raise BadInput(f"{name}: expected a JSON object. Restore the original file.")
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise BadInput(
            f"{name}: it holds NaN, an infinite number or text that is not Unicode, which JSON does not "
            "allow. Correct that value."
        ) from None
    return value


def parse_value(data: bytes, name: str) -> object:
    """The JSON value in `data`, of any type."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise BadInput(f"{name}: the key {key!r:.100} appears twice. Keep one of them.")
        return result

    too_deep = BadInput(f"{name}: nested more than {MAX_DEPTH} levels deep. Restore the original file.")
    if len(data) > MAX_BYTES:
        raise BadInput(f"{name}: larger than the limit of {MAX_BYTES >> 20} MiB. Restore the original file.")
    try:
        value = json.loads(data, object_pairs_hook=unique)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadInput(f"{name}: not valid JSON ({error}). Correct it or restore the original.") from None
    level: list[Any] = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        containers = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in containers for child in items if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return value


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    with path.open("rb") as file:
        return parse_json(file.read(MAX_BYTES + 1), str(path))


def dump_json(value: object) -> bytes:
    """The bytes of every JSON file that npupack writes."""
    return (json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n").encode()


@cache
def load_schema(name: str) -> dict[str, Any]:
    """A schema that ships with npupack, by its path in the checkout."""
    return json.loads((DATA / name).read_bytes())


def schema_problems(value: object, schema: str) -> list[str]:
    """Every way in which `value` breaks the schema, each with its place."""
    from jsonschema import Draft202012Validator

    problems = []
    for error in Draft202012Validator(load_schema(schema)).iter_errors(value):
        place = ".".join(str(step) for step in error.absolute_path)
        rule: Any = error.schema
        instance: Any = error.instance
        if error.validator == "additionalProperties":
            known = rule["properties"]
            messages = [f"unknown key {key!r}. {suggest(key, known)}" for key in instance if key not in known]
        elif "description" in rule and error.validator != "required":
            messages = [f"found {instance!r:.100}, expected {rule['description']}."]
        else:
            messages = [f"{error.message:.200}."]
        problems += [f"{place}: {message}" if place else message for message in messages]
    return list(dict.fromkeys(problems))


def read_prompts(path: Path, most: int = 16) -> list[str]:
    """A text file's prompts, which lines of three dashes separate."""
    if path.stat().st_size > MAX_PROMPT_BYTES:
        raise BadInput(f"{path} is larger than the limit of 1 MiB for prompts. Shorten it.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text. Save it as UTF-8.")
    prompts = [prompt.strip() for prompt in BETWEEN_PROMPTS.split(text) if prompt.strip()]
    if not 0 < len(prompts) <= most:
        raise BadInput(
            f"{path} holds {len(prompts)} prompts. Give from 1 to {most}, with a line of three "
            "dashes between two."
        )
    return prompts
