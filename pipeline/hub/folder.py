"""A repository that is a folder on disk, to be served as it is or mirrored by any sync tool.

The folder itself is never replaced, since a web server or a container may have it open. A release is
written out in full beside the old one, and then moves in by renames: each pack in one, and the index last.
"""

import hashlib
import os
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files import atomic
from pipeline.files.paths import user_path
from pipeline.hub.plan import ReleaseOptions, ReleasePlan, Say, attached_files
from pipeline.hub.release import MakePlan, sync_rank
from pipeline.hub.served import FolderTree, NewFile, Stored, read_chunks
from pipeline.hub.transfer import Stoppable, on_connections
from pipeline.pack.discover import chip_folders, has_index
from pipeline.pack.manifest import MANIFEST
from pipeline.pack.notices import NOTICES
from pipeline.pack.signature import SIG
from pipeline.pack.tree import INDEX
from pipeline.wording import format_size


class FolderStore:
    """A folder has no history, so another state of it is another folder, such as a backup."""

    address = "URL_OF_THIS_FOLDER"

    def __init__(self, options: ReleaseOptions) -> None:
        self.options, self.root = options, user_path(options.repo)
        if options.branch != "main":
            raise BadInput(
                f"{self.root} is a folder, which has no branches. Stage a release in another folder."
            )
        if options.key and options.key.path.resolve().is_relative_to(self.root.resolve()):
            raise BadInput(f"The signing key lies in {self.root}, from where it would be published. Move it.")

    def open(self, revision: str | None) -> FolderTree:
        if revision is not None and not user_path(revision).is_dir():
            raise BadInput(
                f"{self.root} is a folder, which keeps no history, and {revision} is not a folder. "
                "Name a folder that holds the wanted release."
            )
        tree = FolderTree(user_path(revision or self.root), may_be_new=True)
        if chip_folders(tree, ""):
            raise BadInput(
                f"{tree.root} is one pack, not a repository. Name the folder that holds the packs."
            )
        return tree

    def branch_point(self, head: Stored, branch: Stored) -> None:
        return None

    def apply(self, make_plan: MakePlan, say: Say) -> tuple[ReleasePlan, None]:
        if self.options.dry_run:
            return make_plan(self.open(None)), None
        with atomic.own_folder(self.root):
            plan = make_plan(self.open(None))
            if self.options.message:
                plan.warnings.append(
                    f"{self.root} is a folder, which keeps no history, so --message is not recorded."
                )
            if not plan.is_empty:
                self._write(plan, say)
        return plan, None

    def _write(self, plan: ReleasePlan, say: Say) -> None:
        files = dict(plan.uploads)
        if isinstance(plan.origin, FolderTree):
            for path, digest in plan.origin.hashes(plan.copies).items():
                files[path] = NewFile(plan.origin.root / path, plan.origin.size(path) or 0, str(digest))
        leaving = {*files, *plan.deletions}
        tops = {path.partition("/")[0] for path in leaving}
        say(
            f"Writing {len(files)} files ({format_size(sum(each.size for each in files.values()))}) to "
            f"{self.root}."
        )
        with atomic.scratch(self.root) as work:
            draft = work / "draft"
            draft.mkdir()
            on_connections(lambda path, stoppable: _save(files[path], draft / path, stoppable), files)
            for top in (top for top in tops if (self.root / top).is_dir()):
                if (self.root / top).is_symlink():
                    raise BadInput(
                        f"{self.root / top} is a link. Publish to the folder that really holds it."
                    )
                # What is left of a removed pack is clutter and empty folders.
                for path in atomic.leaves(self.root, f"{top}/") if top in plan.after else ():
                    if path not in leaving and not os.path.lexists(draft / path):
                        atomic.link_or_copy(self.root / path, draft / path)
            self._keep_aside(plan, leaving)
            # Packs come first, then the index, and then what the old index still named may go.
            order = sorted(tops, key=lambda top: (not (draft / top).exists(), sync_rank(top)))
            atomic.swap_all(draft, self.root, order)

    def _keep_aside(self, plan: ReleasePlan, leaving: set[str]) -> None:
        """No history would bring back a file that npupack did not write."""
        ours = {*attached_files(plan.index), *([INDEX, INDEX + SIG] if has_index(plan.parent) else [])}
        ours |= set() if self.options.replace_foreign else set(NOTICES)
        for pack in (pack for pack in plan.before.values() if pack.manifest):
            ours |= {
                pack.folder + MANIFEST,
                pack.folder + MANIFEST + SIG,
                *(e["path"] for e in pack.entries()),
            }
        if theirs := sorted(path for path in leaving - ours if os.path.lexists(self.root / path)):
            kept = atomic.kept_folder(self.root / "replaced")
            for path in theirs:
                atomic.link_or_copy(self.root / path, kept / path)
            plan.warnings.append(f"npupack did not write {', '.join(theirs)}. The old content is in {kept}.")


def _save(new: NewFile, target: Path, stoppable: Stoppable) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with target.open("wb") as file:
        for chunk in stoppable([new.content] if isinstance(new.content, bytes) else read_chunks(new.content)):
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
    if digest.hexdigest() != new.sha256:
        raise BadInput(f"{new.content!s} changed after its audit. Let the build finish and run again.")
