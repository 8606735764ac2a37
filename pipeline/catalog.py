"""The recipes that can be built by name, and the chips that they can be built for."""

from pathlib import Path
from typing import Any

from pipeline.chips import CHIPS, UNSUPPORTED_SOCS
from pipeline.errors import BadInput
from pipeline.recipe import load_recipe, named_recipes


def catalog() -> dict[str, Any]:
    """The report of `npupack list`. A recipe that cannot be read has an `error` and hides no other."""
    return {
        "recipes": [_describe(name, path) for name, path in sorted(named_recipes().items())],
        "chips": [{"name": chip.name, "soc": chip.soc, "product": chip.product} for chip in CHIPS.values()],
        "unsupported_socs": [{"soc": soc, "reason": reason} for soc, reason in UNSUPPORTED_SOCS.items()],
    }


def _describe(name: str, path: Path) -> dict[str, Any]:
    entry = {"name": name, "file": str(path)}
    try:
        recipe = load_recipe(name)
    except BadInput as error:
        return entry | {"error": str(error)}
    except OSError as error:
        return entry | {"error": f"{path}: {error.strerror}. Put that right or remove it."}
    origin = recipe.origin
    return {
        **entry,
        "pack": recipe.pack,
        "repo": origin.repo,
        "revision": origin.revision,
        "path": str(origin.path.resolve()) if origin.path else None,
        "runtime": recipe.runtime,
        "license": recipe.license,
        "error": None,
    }
