"""Write a recipe for a source into ./packs."""

import os
import re
from pathlib import Path
from typing import Any

import tomli_w

from pipeline.atomic import locked, write_file
from pipeline.errors import BadInput
from pipeline.recipe import LOCAL_RECIPES, RECIPE_VERSION, Origin, default_pack_name, parse_origin
from pipeline.source.locate import Say
from pipeline.source.pin import Pinned, pin
from pipeline.source.selection import GGUF

NAME = re.compile(r"\w[\w.-]{0,99}(?<!\.toml)(?<!\.gguf)", re.IGNORECASE)


def write_recipe(name: str, source: str, file: str | None, say: Say) -> dict[str, Any]:
    """Returns the report of `npupack new`. Writes nothing for a model that is not supported."""
    if not NAME.fullmatch(name):
        raise BadInput(
            f"{name!r} cannot name a recipe. Use letters, digits, dots and dashes, with no folder or "
            "extension, as in qwen3-0.6b."
        )
    path = LOCAL_RECIPES / f"{name}.toml"
    _require_free(path)
    pinned = pin(parse_origin(source), file, say)
    document = _document(pinned)
    try:
        text = tomli_w.dumps(document).encode()
    except UnicodeEncodeError:
        raise BadInput(f"{source!r} has a name that is not UTF-8. Rename it.") from None
    LOCAL_RECIPES.mkdir(exist_ok=True)
    with locked(LOCAL_RECIPES):
        _require_free(path)
        write_file(path, text)
    supported = True if pinned.judged else None
    return {
        "name": name,
        "file": str(path),
        "format": pinned.kind,
        "supported": supported,
        "recipe": document,
    }


def _require_free(path: Path) -> None:
    if os.path.lexists(path):
        raise BadInput(f"{path} already exists. Choose another name, or remove that file first.")


def _document(pinned: Pinned) -> dict[str, Any]:
    origin = pinned.origin
    if origin.path:
        relative = os.path.relpath(origin.path.parent.resolve() / origin.path.name, LOCAL_RECIPES.resolve())
        place: dict[str, Any] = {"path": relative}
    else:
        place = {"repo": origin.repo, "revision": origin.revision}
    # Each quantization in a GGUF repository is a download of its own, and so a pack of its own.
    named = Origin(path=Path(origin.files[0]["path"])) if pinned.kind == GGUF else origin
    return {
        "schema_version": RECIPE_VERSION,
        "pack": default_pack_name(named),
        **({"license": pinned.license} if pinned.license else {}),
        "credits": pinned.credits,
        "source": place | {"files": origin.files},
    }
