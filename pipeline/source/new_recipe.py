"""Write a recipe for a source, with a line on each choice that its owner has."""

import os
import re
from pathlib import Path
from typing import Any

import tomli_w

from pipeline.errors import BadInput
from pipeline.files.atomic import locked, write_file
from pipeline.recipe import LOCAL_RECIPES, RECIPE_VERSION, Origin, default_pack_name, parse_origin
from pipeline.settings import DROPIN, EXACT, FP16, HANDOFF, INT16, OLDEST_RUNTIME, STANDALONE, Quantization
from pipeline.source.locate import Say
from pipeline.source.pin import Pinned, pin
from pipeline.source.selection import GGUF, MNN

NAME = re.compile(r"\w[\w.-]{0,99}(?<!\.toml)(?<!\.gguf)", re.IGNORECASE)
# The QAIRT release of the compiler that comes with npupack, so that a new recipe builds without an SDK.
RUNTIME = "2.47"
# The least loss for the size that 4 bits are chosen for. docs/converting.md has the measurements.
FOUR_BITS = Quantization(4, 64, symmetric=False, hqq=True, head_bits=8)
EXPLANATIONS = {
    "settings": {
        "layout": [
            "Who does what on the phone.",
            f"  {STANDALONE}: the NPU does everything, replies too, up to a fixed length of history.",
            f"  {DROPIN}: the NPU reads prompts and the CPU writes replies, in any MNN app, for any dense "
            "model.",
            f"  {HANDOFF}: as dropin, with attention on the NPU too. The app includes npupack's C++ header.",
        ],
        "scheme": [
            "How the NPU holds its numbers.",
            f"  {FP16}: 8-bit weights and float16 arithmetic.",
            f"  {EXACT}: the CPU model's own weights, so half the size for a 4-bit one. Needs QAIRT "
            f"{OLDEST_RUNTIME[EXACT]}.",
            f"  {INT16}: 8-bit weights and 16-bit integer arithmetic, which takes the NPU fewer cycles.",
        ],
        "runtime": [
            "The release of QAIRT, Qualcomm's runtime, that your app ships. A newer compiler is refused,",
            f"so for a release before {RUNTIME} you need that release's SDK.",
        ],
    },
    "cpu": {
        "bits": [
            "The bits of each weight in the model that the phone's CPU runs: 4, or 8 for far less loss."
        ],
        "block": ["How many weights share a scale: 32, 64, 128, or 0 for a whole row. Fewer lose less."],
        "symmetric": ["With false, each block has an offset as well as a scale."],
        "hqq": [
            "Search for the offsets that lose least. It costs time in the build, and nothing on the phone."
        ],
        "head_bits": [
            "The bits of lm_head, the last layer, which also holds the embeddings of most small models."
        ],
    },
}


def write_recipe(
    name: str,
    source: str,
    file: str | None,
    say: Say,
    *,
    layout: str | None = None,
    scheme: str = FP16,
    bits: int | None = None,
) -> dict[str, Any]:
    """Returns the report of `npupack new`. Writes nothing for a model that is not supported.

    Without a `layout`, it is standalone for a model that this can build, and dropin for any other.
    """
    if not NAME.fullmatch(name):
        raise BadInput(
            f"{name!r} cannot name a recipe. Use letters, digits, dots and dashes, with no folder or "
            "extension, as in qwen3-0.6b."
        )
    path = LOCAL_RECIPES / f"{name}.toml"
    _require_free(path)
    pinned = pin(parse_origin(source), file, say, layout)
    if bits and pinned.kind == MNN:
        raise BadInput(f"{source} is an MNN download, whose bits are settled. Leave out --bits.")
    tables: dict[str, Any] = {"settings": {"layout": pinned.layout, "scheme": scheme, "runtime": RUNTIME}}
    tables |= {"cpu": FOUR_BITS.as_table()} if bits == 4 else {}
    head, place = _heading(pinned), {"source": _place(pinned.origin)}
    try:
        text = "\n".join(
            [tomli_w.dumps(head), *map(_explained, tables.items()), tomli_w.dumps(place)]
        ).encode()
    except UnicodeEncodeError:
        raise BadInput(f"{source!r} has a name that is not UTF-8. Rename it.") from None
    LOCAL_RECIPES.mkdir(exist_ok=True)
    with locked(LOCAL_RECIPES):
        _require_free(path)
        write_file(path, text)
    return {
        "name": name,
        "file": str(path),
        "format": pinned.kind,
        "supported": True if pinned.judged else None,
        "recipe": head | tables | place,
    }


def _require_free(path: Path) -> None:
    if os.path.lexists(path):
        raise BadInput(f"{path} already exists. Choose another name, or remove that file first.")


def _heading(pinned: Pinned) -> dict[str, Any]:
    origin = pinned.origin
    # Each quantization in a GGUF repository is a download of its own, and so a pack of its own.
    named = Origin(path=Path(origin.files[0]["path"])) if pinned.kind == GGUF else origin
    return {
        "schema_version": RECIPE_VERSION,
        "pack": default_pack_name(named),
        **({"license": pinned.license} if pinned.license else {}),
        "credits": pinned.credits,
    }


def _place(origin: Origin) -> dict[str, Any]:
    if not origin.path:
        return {"repo": origin.repo, "revision": origin.revision, "files": origin.files}
    relative = os.path.relpath(origin.path.parent.resolve() / origin.path.name, LOCAL_RECIPES.resolve())
    return {"path": relative, "files": origin.files}


def _explained(table: tuple[str, dict[str, Any]]) -> str:
    name, values = table
    lines = [f"[{name}]\n"]
    for key, value in values.items():
        lines += [*(f"# {line}\n" for line in EXPLANATIONS[name][key]), tomli_w.dumps({key: value})]
    return "".join(lines)
