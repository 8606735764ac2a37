"""A recipe: which download a pack is made from, and with which settings."""

import re
import tomllib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.chips import CHIPS, UNSUPPORTED_SOCS
from pipeline.errors import BadInput, suggest
from pipeline.files.documents import schema_problems
from pipeline.files.hashing import FileEntry
from pipeline.files.paths import DATA, names_a_repository, user_path
from pipeline.settings import STANDALONE, Quantization, Settings

RECIPE_VERSION = 1
MAX_BYTES = 1 << 20
LOCAL_RECIPES = Path("packs")
SETTINGS = ("runtime", "history", "chunks", "share_weights", "layout", "scheme", "calibration")


@dataclass(frozen=True)
class Origin:
    """A Hub repository, or a local `path`. `files` holds the hashes that are known beforehand."""

    repo: str | None = None
    revision: str | None = None
    path: Path | None = None
    files: list[FileEntry] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision or 'main'}" if self.repo else str(self.path)


@dataclass(frozen=True)
class Recipe:
    """`name` is what the user typed.

    With no `runtime`, any compiler will do. `limits` tighten the check's.
    """

    name: str
    pack: str
    origin: Origin
    runtime: str | None = None
    settings: Settings = field(default_factory=Settings)
    quantization: Quantization = field(default_factory=Quantization)
    license: str | None = None
    credits: list[str] = field(default_factory=list)
    limits: dict[str, float] = field(default_factory=dict)
    calibration: Path | None = None


def named_recipes() -> dict[str, Path]:
    """The recipes that ship with npupack, and those in ./packs, which win."""
    return {
        path.stem: path
        for folder in (DATA / "packs", LOCAL_RECIPES)
        for path in sorted(folder.glob("*.toml"))
    }


def parse_origin(text: str) -> Origin:
    """A SOURCE argument: a folder, a .gguf file or owner/repo[@revision]."""
    path = user_path(text)
    if text and path.exists():
        return Origin(path=path.absolute())
    if not names_a_repository(text):
        raise BadInput(f"{text!r} does not exist. Name a folder, a .gguf file or owner/repo@revision.")
    from pipeline.hub.client import split_ref

    return Origin(*split_ref(text))


def default_pack_name(origin: Origin) -> str:
    """The pack folder of a source that has no recipe."""
    name = (
        origin.path.resolve().name
        if origin.path and origin.path.is_dir()
        else Path(origin.repo or str(origin.path)).name
    )
    plain = unicodedata.normalize("NFKD", re.sub(r"(?i)\.gguf$", "", name)).encode("ascii", "ignore").decode()
    return (re.sub(r"[^\w.-]+", "-", plain).strip("._-")[:100] or "model") + "-catalogpair"


def load_recipe(model: str, overrides: Sequence[str] = ()) -> Recipe:
    """A MODEL argument (a recipe's name, a recipe file or a SOURCE), with KEY=VALUE settings applied."""
    named = named_recipes()
    if model in named or model.lower().endswith(".toml"):
        path = named.get(model, user_path(model))
        document = read_recipe(path)
        source = document["source"]
        local = (path.parent / source["path"]).absolute() if "path" in source else None
        origin = Origin(source.get("repo"), source.get("revision"), local, source.get("files", []))
        if "calibration" in (own := document.get("settings", {})):
            own["calibration"] = str(path.parent / user_path(own["calibration"]))
    elif "/" in model or model.lower().endswith(".gguf") or (model and Path(model).exists()):
        origin = parse_origin(model)
        document = {"pack": default_pack_name(origin)}
    else:
        raise BadInput(f"There is no recipe, file or folder named {model!r}. {suggest(model, named)}")
    given = _parse_overrides(overrides)
    values = document.get("settings", {}) | given
    settings = Settings.of(values)
    if max(settings.chunks, default=1) == 1 or (settings.layout == STANDALONE and 1 not in settings.chunks):
        place = "--set " if "chunks" in given else f"{model}: settings."
        sizes = (
            "two to four different sizes, one of them 1"
            if settings.layout == STANDALONE
            else "a size above 1"
        )
        raise BadInput(f"{place}chunks: found {values['chunks']}, expected {sizes}, such as [128, 1].")
    if sum(settings.chunks) > settings.history:
        raise BadInput(
            f"{model}: the chunks {list(settings.chunks)} do not fit a history of {settings.history}. "
            "Raise history or choose smaller chunks."
        )
    # The schema takes 4.0 for a whole number.
    cpu: Any = {key: int(v) if type(v) is float else v for key, v in document.get("cpu", {}).items()}
    quantization = Quantization(**cpu)
    pack = "-".join([document["pack"], *settings.variant])
    return Recipe(
        model, pack, origin, values.get("runtime"), settings, quantization,
        document.get("license"), document.get("credits", []), document.get("check", {}),
        user_path(values["calibration"]).absolute() if "calibration" in values else None,
    )  # fmt: skip


def read_recipe(path: Path) -> dict[str, Any]:
    """The valid content of a recipe file."""
    if path.stat().st_size > MAX_BYTES:
        raise BadInput(f"{path} is larger than the limit of 1 MiB for a recipe. Check the path.")
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{path} is not valid TOML in UTF-8 ({error}). Correct it and save it again."
        ) from None
    if type(version := document.get("schema_version")) is int and version > RECIPE_VERSION:
        raise BadInput(
            f"{path}: recipe version {version!r} is unknown; this npupack reads version 1. Upgrade npupack."
        )
    problems = schema_problems(document, "schemas/recipe.schema.json")
    if not problems and document["source"].keys() - {"files"} not in ({"repo", "revision"}, {"path"}):
        problems.append("source: give either repo and revision, or path.")
    if problems:
        raise BadInput(
            f"{path} is not a valid recipe. Correct it:" + "".join(f"\n  {each}" for each in problems)
        )
    return document


def recorded_problems(table: str, values: object) -> list[str]:
    """What would be wrong with these values as that table of a recipe."""
    document = {"schema_version": RECIPE_VERSION, "pack": "any", "source": {}, table: values}
    return schema_problems(document, "schemas/recipe.schema.json")


def _parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for override in overrides:
        key, _, text = (piece.strip() for piece in override.partition("="))
        if key not in SETTINGS:
            raise BadInput(f"--set {override}: there is no setting {key!r}. {suggest(key, SETTINGS)}")
        if key == "calibration":
            values[key] = text
            continue
        spelled = {"runtime": repr(text.strip("\"'")), "chunks": f"[{text.strip('[]')}]"}.get(
            key, text.lower()
        )
        try:
            values[key] = tomllib.loads(f"value = {spelled}")["value"]
        except (ValueError, RecursionError):
            values[key] = text.lower()
    if problems := recorded_problems("settings", values):
        raise BadInput(" ".join(f"--set {problem.removeprefix('settings.')}" for problem in problems))
    return values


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
