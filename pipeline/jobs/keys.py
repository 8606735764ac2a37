"""A job's cache key: a hash of its arguments, of the pinned tools, and of the code that it can reach.

That code is the module of its function, the modules of its arguments' classes, and all that they import.
So an edit to a model card's wording leaves every binary in the cache, and an edit to a graph leaves none.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pipeline import __version__
from pipeline.files import paths
from pipeline.jobs.cache import digest

TOOLS = ("llmexport", "mnn", "torch", "transformers", "tokenizers", "numpy", "onnx", "gguf", "flatbuffers")
IMPORT = re.compile(r"^ *from (pipeline[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def tool_versions() -> dict[str, str]:
    """Without local suffixes, since a CPU and a CUDA build of torch quantize alike."""
    return {"npupack": __version__, **{tool: version(tool).partition("+")[0] for tool in TOOLS}}


def job_key(kind: str, function: Callable[..., Any], *args: Any) -> str:
    """An argument is plain data, a dataclass, or an object whose `key()` gives what decides a result."""
    modules = {function.__module__}

    def plain(value: Any) -> Any:
        modules.add(type(value).__module__)
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        if hasattr(value, "key"):
            return plain(value.key())
        if is_dataclass(value):
            return [type(value).__name__, *(plain(getattr(value, each.name)) for each in fields(value))]
        if value is None or isinstance(value, str | int | float):
            return value
        raise TypeError(f"A {type(value).__name__} cannot be part of a job's key.")

    facts = plain(args)
    return f"{kind}-{digest(fingerprint(frozenset(modules)), function.__name__, facts)}"


@cache
def fingerprint(modules: frozenset[str]) -> str:
    """Of the tools' versions, and of these modules of npupack with all that they import."""
    return digest(tool_versions(), sorted(_scan(path)[0] for path in reachable_files(modules)))


def reachable_files(modules: Iterable[str]) -> set[Path]:
    """Imports inside functions count, and so does a data file that a module imports the path of."""
    waiting, found = [path for module in modules for path in _files_of(module)], set()
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting += _scan(path)[1]
    return found


@cache
def _scan(path: Path) -> tuple[str, list[Path]]:
    """A file's hash, and the files that it imports."""
    content, imported = path.read_bytes(), list[Path]()
    for module, names in IMPORT.findall(content.decode()) if path.suffix == ".py" else ():
        imported += _files_of(module)
        for name in re.findall(r"\w+", names):
            data = getattr(paths, name, None) if module == paths.__name__ else None
            imported += [data] if isinstance(data, Path) and data.is_file() else _files_of(f"{module}.{name}")
    return hashlib.sha256(content).hexdigest(), imported


def _files_of(module: str) -> Iterator[Path]:
    top, *steps = module.split(".")
    place = paths.PACKAGE.joinpath(*steps)
    if top == paths.PACKAGE.name:
        yield from (path for path in (place.with_suffix(".py"), place / "__init__.py") if path.is_file())
