"""What `import npupack` gives, and what the commands call. Each function loads only what it needs."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from pipeline.chips import find_chip, parse_chips
from pipeline.errors import BadInput, CouldNotFinish, suggest
from pipeline.files.atomic import write_file
from pipeline.files.paths import names_a_repository, user_path
from pipeline.hub import places, transfer
from pipeline.hub.places import Place
from pipeline.hub.transfer import DEFAULT_TIMEOUT
from pipeline.pack.audit import audit_tree
from pipeline.pack.diff import Diff
from pipeline.pack.discover import find_packs
from pipeline.pack.findings import AuditReport, unreachable
from pipeline.pack.manifest import Manifest
from pipeline.pack.receipt import RECEIPT, audit_pulled
from pipeline.pack.signature import PublicKey, SigningKey
from pipeline.pack.tree import LocalTree
from pipeline.settings import LAYOUTS, SCHEMES

if TYPE_CHECKING:
    from pipeline.hub.history import Log
    from pipeline.hub.pull import Pulled
    from pipeline.hub.release import Release, Store

Say = Callable[[str], None]
Names = str | Iterable[str]
Places = Place | Iterable[Place]


class ReleaseArguments(TypedDict, total=False):
    """The keywords of every function that changes a repository. Each is the command's option of that name."""

    branch: str
    dry_run: bool
    message: str | None
    sign: Place | None
    resign: bool
    unsign: bool
    attach: Places
    detach: Names
    raise_runtime: bool
    change_settings: bool
    replace_foreign: bool
    deep: bool
    timeout: float
    progress: Say


@dataclass(frozen=True)
class BuiltPack:
    folder: Path
    manifest: Manifest


def _quiet(message: str) -> None:
    """The default for `progress`."""


def build(
    models: Places,
    chips: Names,
    *,
    out: Place = "dist",
    source: Place | None = None,
    settings: Mapping[str, object] | None = None,
    sdk: Place | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    check: bool = True,
    replace_foreign: bool = False,
    progress: Say = _quiet,
) -> list[BuiltPack]:
    """Build, check and write one pack for each model. `settings` are those of a recipe's [settings]."""
    from pipeline.extras import require_extra
    from pipeline.recipe import load_recipe

    targets = parse_chips(",".join(_several(chips)))
    overrides = [
        f"{key}={list(value) if isinstance(value, tuple) else value}"
        for key, value in (settings or {}).items()
    ]
    if not (recipes := [load_recipe(model, overrides) for model in _several(models)]):
        raise BadInput("No model was named.")
    require_extra("cluster" if cluster else "build")
    from pipeline.build import run
    from pipeline.build.plan import Request
    from pipeline.qnn.compiler import find_compiler

    request = Request(targets, user_path(out), find_compiler(_path(sdk)), check, replace_foreign)
    manifests = run.build(recipes, request, progress, copy=_path(source), jobs=jobs, cluster=cluster)
    return [BuiltPack(request.out / manifest["pack"], manifest) for manifest in manifests]


def check(
    pack: Place,
    *,
    source: Place | None = None,
    chips: Names | None = None,
    parts: Collection[int] | None = None,
    tokens: int | None = None,
    text: Place | None = None,
    report: Place | None = None,
    sdk: Place | None = None,
    progress: Say = _quiet,
) -> dict[str, Any]:
    """Run a pack's real files on the emulator.

    A fault is not raised: see `passed` and `fault` in the result.
    """
    from pipeline.extras import require_extra

    if (page := _path(report)) and not page.absolute().parent.is_dir():
        raise BadInput(f"The folder of {page} does not exist. Create it, or choose another --report.")
    require_extra()
    from pipeline.check.command import Scope, check_pack
    from pipeline.check.report import describe_check
    from pipeline.files.documents import read_prompts
    from pipeline.qnn.compiler import find_compiler

    scope = Scope(
        None if chips is None else parse_chips(",".join(_several(chips))),
        parts,
        tokens,
        read_prompts(user_path(text)) if text else (),
    )
    result = check_pack(
        user_path(pack), os.fspath(source) if source else None, scope, find_compiler(_path(sdk)), progress
    )
    if page:
        from pipeline.check.page import render_page

        write_file(page, render_page(result, describe_check(result)))
    return result


def audit(
    target: Place,
    *,
    source: Place | None = None,
    expect: Place | None = None,
    key: Place | None = None,
    layout: str | None = None,
    scheme: str | None = None,
    deep: bool = False,
    strict: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> AuditReport:
    """Compare packs with their manifests.

    A fault is not raised: see `status` and `findings` in the result.
    """
    transfer.set_timeout(timeout)
    public, variant = PublicKey.read(key) if key is not None else None, _variant(layout, scheme)
    try:
        tree, trusted = (
            places.open_tree(target, deep=deep),
            places.open_tree(expect) if expect is not None else None,
        )
        packs = find_packs(tree)
    except CouldNotFinish as error:
        report = unreachable(places.shown(target), error)
    else:
        if not packs and isinstance(tree, LocalTree) and tree.size(RECEIPT) is not None:
            report = audit_pulled(tree.root, source=_path(source), expect=trusted, key=public)
        else:
            report = audit_tree(
                tree, packs, source=_path(source), expect=trusted, key=public, variant=variant
            )
        if tree.commit:
            from pipeline.hub.upstream import Upstream

            upstream, audited = Upstream(deep), {pack.name for pack in report.packs}
            found = (
                upstream.check(pack.manifest) for pack in packs if pack.manifest and pack.name in audited
            )
            report.findings += dict.fromkeys(finding for findings in found for finding in findings)
    report.strict = strict
    return report


def publish(folders: Places, repo: Place, **options: Unpack[ReleaseArguments]) -> "Release":
    """Add the packs of these folders to a Hub repository or a repository folder, in one step."""
    from pipeline.hub import publish as adding

    if not (paths := list(map(user_path, _several(folders)))):
        raise BadInput("No folder was named.")
    return adding.publish(_store(repo, options), paths, options.get("progress", _quiet))


def promote(
    repo: Place, origin: Place, *, packs: Names = (), **options: Unpack[ReleaseArguments]
) -> "Release":
    """Add what was published to the branch `origin`, or only these packs of it."""
    from pipeline.hub import publish as adding

    store = _store(repo, options)
    return adding.promote(store, os.fspath(origin), _several(packs), options.get("progress", _quiet))


def rollback(repo: Place, to: Place, *, packs: Names = (), **options: Unpack[ReleaseArguments]) -> "Release":
    """Restore these packs, or else all, as the revision `to` has them."""
    from pipeline.hub import rollback as undoing

    store = _store(repo, options)
    return undoing.rollback(store, os.fspath(to), _several(packs), options.get("progress", _quiet))


def unpublish(repo: Place, pack: str, *, chips: Names = (), **options: Unpack[ReleaseArguments]) -> "Release":
    """Remove a pack, or only these chips of it."""
    from pipeline.hub import rollback as undoing

    named = _several(chips)
    chosen = [chip.name for chip in parse_chips(",".join(named))] if named else []
    everything = "all" in ",".join(named).lower().split(",")
    return undoing.unpublish(
        _store(repo, options), pack, [] if everything else chosen, options.get("progress", _quiet)
    )


def pull(
    repo: Place,
    chip: str,
    *,
    source: Place | None = None,
    pack: str | None = None,
    layout: str | None = None,
    scheme: str | None = None,
    key: Place | None = None,
    out: Place | None = None,
    replace_foreign: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Say = _quiet,
) -> "Pulled":
    """Fetch and verify one chip of the pack that fits `source`."""
    from pipeline.hub import pull as pulling

    transfer.set_timeout(timeout)
    wish = pulling.Wish(find_chip(chip).name, _path(source), pack, _variant(layout, scheme))
    public = PublicKey.read(key) if key is not None else None
    # A folder that has the owner's name, as beside a download, does not turn owner/repo into a path.
    is_name = isinstance(repo, str) and not user_path(repo).exists() and names_a_repository(f"{repo}@main")
    tree = places.open_tree(f"{repo}@main" if is_name and "@" not in os.fspath(repo) else repo)
    return pulling.pull(tree, wish, progress, key=public, out=_path(out), replace_foreign=replace_foreign)


def diff(old: Place, new: Place, *, timeout: float = DEFAULT_TIMEOUT) -> Diff:
    """What changed for phones between two releases. No binary is read."""
    from pipeline.hub import history

    transfer.set_timeout(timeout)
    return history.diff_trees(places.open_tree(old), places.open_tree(new))


def log(repo: str, *, limit: int | None = None, timeout: float = DEFAULT_TIMEOUT) -> "Log":
    """The commits of a Hub repository's branch, newest first."""
    from pipeline.hub import history

    transfer.set_timeout(timeout)
    if places.is_address(repo) or places.spells_a_folder(places.repository_name(repo)):
        raise BadInput(
            f"{places.shown(repo)} keeps no history; only a Hub repository (owner/repo) does. "
            "`npupack diff` compares a folder or an address with an earlier copy."
        )
    return history.read_log(repo, limit)


def _store(repo: Place, given: ReleaseArguments) -> "Store":
    from pipeline.hub.plan import ReleaseOptions
    from pipeline.hub.seal import read_attachments

    if unknown := given.keys() - ReleaseArguments.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    transfer.set_timeout(given.get("timeout", DEFAULT_TIMEOUT))
    sign, message = given.get("sign"), given.get("message")
    if (sign is not None and given.get("unsign")) or (sign is None and given.get("resign")):
        raise BadInput("--resign goes with --sign, and --unsign does not.")
    if message is not None and not (message.strip() and "".join(message.split()).isprintable()):
        raise BadInput("--message is empty or holds control characters. Give a line of text.")
    passed: dict[str, Any] = {
        key: value for key, value in given.items() if key in ReleaseOptions.__annotations__
    }
    passed["attach"] = read_attachments(map(user_path, _several(given.get("attach", ()))))
    passed["detach"] = _several(given.get("detach", ()))
    key = SigningKey(sign) if sign is not None else None
    return places.open_store(ReleaseOptions(places.repository_name(repo), key=key, **passed))


def _variant(layout: str | None, scheme: str | None) -> dict[str, str]:
    named = {key: value for key, value in (("layout", layout), ("scheme", scheme)) if value is not None}
    for key, value in named.items():
        if value not in (known := LAYOUTS if key == "layout" else SCHEMES):
            raise BadInput(f"There is no {key} {value!r}. {suggest(value, known)}")
    return named


def _several(values: Places) -> list[str]:
    """One value or many, each once."""
    many = [values] if isinstance(values, str | os.PathLike) else values
    return list(dict.fromkeys(os.fspath(value) for value in many))


def _path(place: Place | None) -> Path | None:
    return None if place is None else user_path(place)
