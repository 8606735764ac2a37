"""The last step of every plan: attached files, the index, the signatures, and what changes for phones."""

from collections.abc import Iterable
from pathlib import Path

from pipeline.errors import BadInput, suggest
from pipeline.files.hashing import describe_bytes, sha256_file
from pipeline.files.paths import is_clutter, is_safe_path
from pipeline.hub.plan import ReleaseOptions, ReleasePlan, attached_files
from pipeline.hub.served import NewFile
from pipeline.pack.diff import Diff, diff_packs, diff_repository
from pipeline.pack.discover import has_index
from pipeline.pack.index import dump_index
from pipeline.pack.manifest import MANIFEST
from pipeline.pack.notices import NOTICES
from pipeline.pack.signature import SIG, SigningKey
from pipeline.pack.tree import INDEX, label

RESERVED = {name.lower() for name in (INDEX, INDEX + SIG, *NOTICES)}


def read_attachments(paths: Iterable[Path]) -> dict[str, NewFile]:
    """The user's own files, by the names that they get at the repository's root."""
    files = {}
    for path in dict.fromkeys(paths):
        name = path.name
        if not path.is_file():
            raise BadInput(f"--attach {path} is not a file. Check the path.")
        if (
            name.lower() in RESERVED
            or name in files
            or name.startswith(".")
            or is_clutter(name)
            or not is_safe_path(name)
        ):
            raise BadInput(
                f"--attach {path}: the name {name!r} is taken, hidden or not portable. Rename the file."
            )
        with path.open("rb") as file:
            if b"PRIVATE KEY-----" in file.read(1 << 20):
                raise BadInput(f"--attach {path} holds a private key, which must never be published.")
        files[name] = NewFile(path, path.stat().st_size, sha256_file(path))
    return files


def seal(plan: ReleasePlan, options: ReleaseOptions) -> ReleasePlan:
    """Complete a plan whose packs are settled."""
    tree, old_key = plan.parent, plan.index["key"] if plan.index else None
    _attach(plan, options)
    documents = {pack.folder + MANIFEST: pack.data for pack in plan.after.values() if pack.manifest}
    offered_key = plan.offered[INDEX].key if INDEX in plan.offered else None
    key = (
        options.key.public.fingerprint if options.key else None if options.unsign else old_key or offered_key
    )
    if tree.size(INDEX) is not None and not has_index(tree) and not options.replace_foreign:
        way_out = (
            f"{tree.name} has an {INDEX} that is not npupack's. Move it away, or pass --replace-foreign."
        )
        if options.key or options.attach:
            raise BadInput(f"Signatures and attached files need npupack's index, but {way_out}")
        plan.warnings.append(f"No index is written: {way_out}")
        key = None
    elif plan.keeps_index or documents or plan.attached:
        documents[INDEX] = dump_index(plan.after.values(), plan.attached.values(), key)
        plan.write({INDEX: documents[INDEX]})
    elif has_index(tree):
        plan.deletions.add(INDEX)
    _sign(plan, documents, options)
    plan.diff = Diff(
        label(tree),
        "this release",
        diff_packs(plan.before, plan.after),
        diff_repository(
            (plan.index["files"] if plan.index else [], old_key), ([*plan.attached.values()], key)
        ),
    )
    return plan


def _attach(plan: ReleasePlan, options: ReleaseOptions) -> None:
    for name in options.detach:
        if name in plan.attached:
            del plan.attached[name]
            plan.copies.discard(name)
        else:
            known = suggest(name, plan.attached) if plan.attached else ""
            plan.warnings.append(f"--detach {name}: no such file is attached. {known}".strip())
    if clashes := [name for name in options.attach if name in plan.after or plan.parent.names(f"{name}/")]:
        raise BadInput(f"--attach: {clashes[0]} is a folder of {options.repo}. Rename the file.")
    plan.send(options.attach, [*plan.attached.values()])
    plan.attached |= {
        name: {"path": name, "sha256": file.sha256, "size": file.size}
        for name, file in options.attach.items()
    }
    gone = attached_files(plan.index).keys() - plan.attached.keys()
    plan.deletions |= {name for name in gone if plan.parent.size(name) is not None}


def _sign(plan: ReleasePlan, documents: dict[str, bytes], options: ReleaseOptions) -> None:
    """Give each document its signature. One that is still good stays, so a repeat changes nothing."""
    tree = plan.parent
    current = {pack.folder + MANIFEST: pack.data for pack in plan.before.values() if not pack.foreign}
    current |= {INDEX: tree.read(INDEX)} if has_index(tree) else {}
    signed = {
        path
        for path in (*current, INDEX)
        if tree.size(path + SIG) is not None and path in current | documents
    }
    unreadable = {pack.folder + MANIFEST for pack in plan.after.values() if pack.problem}
    dropped = signed if options.unsign else signed - documents.keys() - unreadable
    plan.deletions |= {path + SIG for path in dropped} - plan.copies
    if options.key:
        _sign_with(options.key, plan, documents, {path: current.get(path, b"") for path in signed}, options)
        return
    repository_key = plan.index["key"] if plan.index else None
    lacking = []
    for path, document in () if options.unsign else documents.items():
        offered = plan.offered.get(path)
        if offered and offered.document == document and repository_key in (None, offered.key):
            plan.write({path + SIG: offered.signature})
        elif current.get(path) == document:
            plan.deletions.discard(path + SIG)
        elif path in signed or INDEX in signed or repository_key or offered:
            lacking.append(path)
    if lacking:
        raise BadInput(
            f"{options.repo}: this would leave {', '.join(lacking)} unsigned in a signed release, and apps "
            "that verify would refuse it. Pass --sign KEY.pem, or --unsign to give up all signatures."
        )


def _sign_with(
    key: SigningKey,
    plan: ReleasePlan,
    documents: dict[str, bytes],
    signed: dict[str, bytes],
    options: ReleaseOptions,
) -> None:
    tree, public = plan.parent, key.public
    tree.prefetch([path + SIG for path in signed])
    valid = {path for path, document in signed.items() if public.verifies(document, tree.read(path + SIG))}
    if not options.resign and (doubted := _doubted(key, plan, signed, valid)):
        raise BadInput(
            f"{options.repo}: {', '.join(doubted)} did not get a signature from this key, or changed after "
            "it. Use the key that signed before. To change keys, or to vouch for these files as they are, "
            "audit them and pass --resign."
        )
    for path, document in documents.items():
        offered = plan.offered.get(path)
        if offered and public.verifies(document, offered.signature):
            plan.write({path + SIG: offered.signature})
        elif path in valid and signed[path] == document:
            plan.deletions.discard(path + SIG)
        else:
            plan.write({path + SIG: key.sign(document)})
    if not signed and (
        first := sorted(
            name for name, pack in plan.after.items() if pack.manifest and name not in plan.vouched
        )
    ):
        plan.warnings.append(f"This also signs what was published without a signature in {', '.join(first)}.")


def _doubted(key: SigningKey, plan: ReleasePlan, signed: dict[str, bytes], valid: set[str]) -> list[str]:
    """What a new signature would vouch for, although someone without the key may have written it."""
    offered = [
        path for path, each in plan.offered.items() if not key.public.verifies(each.document, each.signature)
    ]
    if not valid:
        return sorted({*signed, *offered})
    listed = [entry["manifest"] for entry in plan.index["packs"]] if plan.index and INDEX in valid else []
    carried = [
        pack.folder + MANIFEST
        for name, pack in plan.before.items()
        if name in plan.after and plan.after[name].manifest and name not in plan.vouched
        and describe_bytes(pack.folder + MANIFEST, pack.data) not in listed
    ]  # fmt: skip
    kept = [name for name, entry in attached_files(plan.index).items() if plan.attached.get(name) is entry]
    return sorted({*carried, *([INDEX] if kept else [])} - valid | set(offered))
