"""A Hub repository as a store: a release is one commit, guarded by its parent."""

import random
from time import sleep

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    HfApi,
)

from pipeline.errors import BadInput, CouldNotFinish, NpupackError
from pipeline.hub.client import (
    NotOnHub,
    Refused,
    ask,
    hub_errors,
    list_commits,
    require_valid_card,
    resolve_revision,
    split_ref,
)
from pipeline.hub.plan import ReleaseOptions, ReleasePlan, Say
from pipeline.hub.release import MakePlan
from pipeline.hub.served import Stored
from pipeline.hub.tree import HubTree
from pipeline.pack.notices import CARD
from pipeline.wording import format_size

MAX_RACES = 20
MAX_FAILURES = 5
MAX_DESCRIPTION = 4000


class HubStore:
    def __init__(self, options: ReleaseOptions) -> None:
        self.options, self.address = options, options.repo
        self._blobs: dict[str, bytes] = {}

    def open(self, revision: str | None) -> HubTree:
        name = self.options.branch if revision is None else revision
        return self._at(resolve_revision(*split_ref(f"{self.options.repo}@{name}")))

    def _at(self, commit: str) -> HubTree:
        return HubTree(self.options.repo, commit, deep=self.options.deep, blobs=self._blobs)

    def branch_point(self, head: Stored, branch: Stored) -> HubTree | None:
        ours, theirs = (
            [each.commit_id for each in list_commits(self.options.repo, tree.commit)]
            for tree in (head, branch)
        )
        shared = set(ours)
        return next((self._at(commit) for commit in theirs if commit in shared), None)

    def apply(self, make_plan: MakePlan, say: Say) -> tuple[ReleasePlan, str | None]:
        """After any failed commit, look again before trying again."""
        options = self.options
        head, exists = self._head()
        plan = self._validated(make_plan(self._at(head)))
        if options.dry_run:
            return plan, None
        if not exists:
            ask(
                options.repo,
                lambda: HfApi().create_branch(
                    options.repo, branch=options.branch, revision=head, exist_ok=True
                ),
            )
        races = failures = 0
        while not plan.is_empty:
            operations = self._upload(plan, say)
            try:
                return plan, self._commit(plan, operations)
            except Refused:
                raise
            except (CouldNotFinish, NotOnHub) as error:
                failure = error
            sleep(random.uniform(0.5, 1) * 2**failures)
            tree = self._look_again(failure)
            head = tree.commit
            if head == plan.parent.commit:
                failures += 1
                say(f"The commit did not go through. {failure}")
            else:
                races += 1
                replanned = self._validated(make_plan(tree))
                if replanned.is_empty:
                    say("The commit's reply was lost or refused, and the branch holds the release.")
                    break
                say(f"Someone else committed to {options.branch} first; merging again.")
                plan = replanned
            if failures == MAX_FAILURES or races == MAX_RACES:
                raise CouldNotFinish(
                    f"{failure} The release is not on {options.branch}; running again is safe."
                )
        return plan, head

    def _head(self) -> tuple[str, bool]:
        """The commit to build on, and whether the branch exists. A new branch starts from main."""
        repo = self.options.repo
        try:
            return resolve_revision(repo, self.options.branch), True
        except NotOnHub:
            try:
                return resolve_revision(repo, None), False
            except NotOnHub as error:
                raise NotOnHub(
                    f"{error} If it is new, first run `hf repos create {repo}`. For a folder, write ./{repo}."
                ) from None

    def _validated(self, plan: ReleasePlan) -> ReleasePlan:
        if CARD in plan.uploads and isinstance(card := plan.uploads[CARD].content, bytes):
            require_valid_card(self.options.repo, card.decode())
        return plan

    def _look_again(self, failure: NpupackError) -> HubTree:
        try:
            return self.open(None)
        except NpupackError:
            raise CouldNotFinish(
                f"{failure} Whether the commit went through is unknown: {self.options.branch} holds the old "
                "release or the new one, whole, and running again is safe."
            ) from None

    def _upload(self, plan: ReleasePlan, say: Say) -> list[CommitOperation]:
        """Send the large files, which nobody sees until a commit names them."""
        repo = self.options.repo
        if plan.uploads:
            size = format_size(sum(upload.size for upload in plan.uploads.values()))
            say(f"Sending {len(plan.uploads)} files ({size}) to {repo}.")
        with hub_errors(repo):
            additions = [CommitOperationAdd(path, upload.content) for path, upload in plan.uploads.items()]
            HfApi().preupload_lfs_files(repo, additions, revision=self.options.branch, free_memory=False)
        # The client has no public way to tell this.
        if ignored := [addition.path_in_repo for addition in additions if addition._should_ignore]:
            raise BadInput(
                f"The .gitignore of {repo} would drop {', '.join(ignored)} from the commit. "
                "Nothing was committed. Remove that rule and run again."
            )
        for addition, upload in zip(additions, plan.uploads.values(), strict=True):
            if addition.upload_info.sha256.hex() != upload.sha256:
                raise BadInput(
                    f"{upload.content!s} changed after its audit. Let the build finish and run again."
                )
        origin = plan.origin.commit if plan.origin else None
        return [
            *additions,
            *(CommitOperationCopy(path, path, src_revision=origin) for path in sorted(plan.copies)),
            *(CommitOperationDelete(path, is_folder=False) for path in sorted(plan.deletions)),
        ]

    def _commit(self, plan: ReleasePlan, operations: list[CommitOperation]) -> str:
        title, _, rest = (self.options.message or plan.title).strip().partition("\n")
        paragraphs = (
            rest.strip(),
            plan.title if self.options.message else "",
            plan.diff.as_text()[:MAX_DESCRIPTION],
        )
        with hub_errors(self.options.repo):
            commit = HfApi().create_commit(
                self.options.repo,
                operations,
                commit_message=title.strip(),
                commit_description="\n\n".join(filter(None, paragraphs)),
                revision=self.options.branch,
                parent_commit=plan.parent.commit,
            )
        return commit.oid
