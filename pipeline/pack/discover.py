"""Find the packs of a tree, and tell npupack's from other tools' and from damaged ones."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache

from pipeline.errors import BadInput, CouldNotFinish
from pipeline.files.documents import MAX_BYTES, parse_value
from pipeline.files.hashing import LFS_POINTER, FileEntry
from pipeline.files.paths import is_clutter
from pipeline.pack.findings import Finding
from pipeline.pack.manifest import MANIFEST, Manifest, folders, is_foreign, validate
from pipeline.pack.runtime_config import CONFIG_QNN
from pipeline.pack.tree import INDEX, POINTER_FOUND, Tree

WANTED = "a valid manifest"
CHIP_NAME = re.compile(r"v[0-9]{2,3}")


@dataclass(frozen=True)
class Pack:
    """A pack folder, with one of: our `manifest`, another tool's as `foreign` text, or a `problem`.

    `data` is the manifest's file, which is what signatures and the index refer to.
    """

    folder: str
    manifest: Manifest | None = None
    foreign: str | None = None
    problem: Finding | None = None
    data: bytes = b""

    @property
    def name(self) -> str:
        """Its folder in a repository. A pack at the top of a tree may lie under any name."""
        return self.folder.rstrip("/") or (self.manifest["pack"] if self.manifest else ".")

    def entries(self) -> list[FileEntry]:
        """The files that our manifest lists, by their paths in the tree."""
        listed = folders(self.manifest).values() if self.manifest else []
        return [
            {**entry, "path": self.folder + entry["path"]}
            for files in listed
            for entry in files
            if not any(map(is_clutter, entry["path"].split("/")))
        ]

    def foreign_hashes(self) -> set[str]:
        """Everything in another tool's manifest that could be a sha256."""
        return set(re.findall(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])", (self.foreign or "").lower()))


def chip_folders(tree: Tree, folder: str) -> list[str]:
    """The chips that a pack folder holds files for."""
    return [
        name for name in tree.names(folder) if CHIP_NAME.fullmatch(name) and tree.names(f"{folder}{name}/")
    ]


def find_packs(tree: Tree) -> list[Pack]:
    """The tree itself if it is a pack, or else the packs directly in it."""
    at_top = MANIFEST in tree.names("")
    if at_top and chip_folders(tree, ""):
        return [read_pack(tree, "")]
    inner = [f"{name}/" for name in pack_names(tree)]
    tree.prefetch([folder + MANIFEST for folder in inner])
    return [read_pack(tree, folder) for folder in inner or ([""] if at_top and not has_index(tree) else [])]


def pack_names(tree: Tree) -> list[str]:
    """The folders of a repository that are packs, found without reading a manifest."""
    return [name for name in tree.names("") if not name.startswith(".") and _is_pack(tree, f"{name}/")]


def has_index(tree: Tree) -> bool:
    """Whether npupack wrote the tree's index.json, whole or damaged. A repository may have another's."""
    if not 0 < (tree.size(INDEX) or 0) <= MAX_BYTES:
        return False
    return bool(re.search(rb'"generator"\s*:\s*"npupack"', tree.read(INDEX)))


def _is_pack(tree: Tree, folder: str) -> bool:
    contents = {name for chip in chip_folders(tree, folder) for name in tree.names(f"{folder}{chip}/")}
    return MANIFEST in tree.names(folder) or bool(contents & {"qnn", CONFIG_QNN})


def read_pack(tree: Tree, folder: str) -> Pack:
    """The pack in a folder. Whatever is wrong with its manifest becomes its `problem`."""
    path = folder + MANIFEST
    try:
        if tree.size(path) is None:
            return Pack(folder, problem=Finding("fault", "missing", path, WANTED, "no such file"))
        return parse_pack(tree.read(path), folder)
    except BadInput as error:
        return Pack(folder, problem=Finding("fault", "manifest", path, WANTED, str(error)))
    except (CouldNotFinish, OSError) as error:
        return Pack(folder, problem=Finding("unchecked", "manifest", path, WANTED, str(error)))


@lru_cache(maxsize=1024)
def parse_pack(data: bytes, folder: str) -> Pack:
    """A release reads each manifest several times, and validating one is slow. Never change the result."""
    path = folder + MANIFEST
    if data.startswith(LFS_POINTER):
        return Pack(folder, problem=Finding("fault", "lfs-pointer", path, WANTED, POINTER_FOUND))
    try:
        document = parse_value(data, path)
        if isinstance(document, dict) and not is_foreign(document):
            return Pack(folder, manifest=validate(document, path), data=data)
        pack = Pack(folder, foreign=json.dumps(document), data=data)
        if not pack.foreign_hashes():
            raise BadInput(f"{path} is not npupack's and holds no sha256. Restore the original file.")
        return pack
    except BadInput as error:
        return Pack(folder, problem=Finding("fault", "manifest", path, WANTED, " ".join(str(error).split())))
