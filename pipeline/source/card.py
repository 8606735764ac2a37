"""The licence and the credits that a model card gives in its front matter."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.files.documents import MAX_BYTES
from pipeline.recipe import Recipe
from pipeline.source.locate import Source
from pipeline.source.selection import CARD

MAX_LENGTH, MAX_ITEMS = 200, 8


def with_card(recipe: Recipe, source: Source) -> Recipe:
    """The recipe, with the card's licence and credits if it has none of its own. Needs no network."""
    if recipe.license or recipe.credits:
        return recipe
    license_id, credits = read_card(local_card(recipe.origin.path or source.folder), source.repo)
    return replace(recipe, license=license_id, credits=credits)


def local_card(path: Path) -> Path | None:
    """A folder's card. A lone .gguf file has none: the README beside it may be about anything."""
    return path / CARD if (path / CARD).is_file() else None


def read_card(card: Path | None, repo: str | None) -> tuple[str | None, list[str]]:
    """The licence id and the credits. A card that is absent or unreadable gives no licence."""
    data = _front_matter(card) if card else {}
    licenses = _texts(data.get("license"))
    credits = [f"{repo}, published by {repo.partition('/')[0]}"] if repo else []
    credits += [f"Derived from {base}" for base in _texts(data.get("base_model"))]
    terms = licenses if len(licenses) > 1 else []
    if terms := terms + _texts(data.get("license_name")) + _texts(data.get("license_link")):
        credits.append(f"Licence terms: {', '.join(terms[:MAX_ITEMS])}")
    return ("other" if len(licenses) > 1 else next(iter(licenses), None)), credits


def _front_matter(card: Path) -> dict[str, Any]:
    from huggingface_hub.repocard import metadata_load

    try:
        return (card.stat().st_size <= MAX_BYTES and metadata_load(card)) or {}
    except Exception:  # A card is free text, and no reason to stop a build.
        return {}


def _texts(value: object) -> list[str]:
    """The short, one-line strings of a field that holds one string or a list of them."""
    items = value[:MAX_ITEMS] if isinstance(value, list) else [value]
    texts = (item.strip() for item in items if isinstance(item, str))
    return [text for text in texts if 0 < len(text) <= MAX_LENGTH and text.isprintable()]
