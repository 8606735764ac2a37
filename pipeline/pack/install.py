"""Move a chip's verified files into a model's folder, without touching what someone else put there."""

import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files import atomic
from pipeline.pack.receipt import RECEIPT, Receipt
from pipeline.pack.runtime_config import CONFIG_QNN
from pipeline.pack.tree import LocalTree


def install(
    folder: Path,
    new: Receipt,
    fetch: Callable[[dict[str, Path]], None],
    *,
    protected: Collection[Path],
    replace_foreign: bool,
) -> None:
    """Make `folder` hold the files of `new` in place of those of an earlier pull.

    `fetch` writes and verifies the files that are not there yet. `protected` files are never replaced.
    """
    with atomic.own_folder(folder):
        _install(LocalTree(folder), new, fetch, {_place(path) for path in protected}, replace_foreign)


def _install(
    tree: LocalTree,
    new: Receipt,
    fetch: Callable[[dict[str, Path]], None],
    protected: set[Path],
    replace_foreign: bool,
) -> None:
    folder = tree.root
    old = Receipt.read(folder)
    wanted, receipt = new.files, old.files
    tops = set(map(_top, [*wanted, *receipt])) & set(tree.names(""))
    paths = [path for top in tops for path in (tree.files(f"{top}/") if (folder / top).is_dir() else [top])]
    present = dict.fromkeys(paths) | dict(
        tree.hashes([path for path in paths if tree.size(path) is not None])
    )
    differing = {path for path in wanted | present if path not in wanted or wanted[path] != present.get(path)}
    changed = set(map(_top, differing))
    going = sorted(differing & present.keys())
    if clashes := [path for path in going if _place(folder / path) in protected]:
        raise BadInput(f"{folder}: the pack would replace {', '.join(clashes)} of the download. Use --out.")
    if (
        foreign := [path for path in going if receipt.get(path, "") != present[path]]
    ) and not replace_foreign:
        raise BadInput(
            f"{folder} already has {', '.join(foreign)}, not as `npupack pull` left it. Move that away, "
            "name another folder with --out, or pass --replace-foreign."
        )
    if not changed and old == new:
        return
    with atomic.scratch(folder) as work:
        draft = work / "draft"
        staged = {path: draft / path for path in wanted if _top(path) in changed}
        if missing := {path: target for path, target in staged.items() if path in differing}:
            fetch(missing)
        for path in staged.keys() - differing:
            staged[path].parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / path, staged[path])
        # The runtime starts from the config. While two things change it is absent, so no mixture can load.
        if len(changed) > 1 and CONFIG_QNN in present:
            (folder / CONFIG_QNN).rename(work / CONFIG_QNN)
            if CONFIG_QNN in wanted and CONFIG_QNN not in changed:
                (work / CONFIG_QNN).rename(draft / CONFIG_QNN)
                changed.add(CONFIG_QNN)
        for top in sorted(changed, key=lambda top: (top == CONFIG_QNN, top)):
            if (draft / top).exists():
                atomic.swap_in(draft / top, folder / top)
            elif (folder / top).exists():
                (folder / top).rename(work / f"stale-{top}")
        atomic.write_file(folder / RECEIPT, new.dump())


def _top(path: str) -> str:
    return path.partition("/")[0]


def _place(path: Path) -> Path:
    """Where a name lies, even if the name itself is a link, as in a Hub cache snapshot."""
    return path.parent.resolve() / path.name
