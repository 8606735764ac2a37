"""The repositories behind the Hub stand-in: commits, branches and how each file is stored."""

import hashlib
from fnmatch import fnmatch
from pathlib import PurePosixPath

LARGE_SUFFIXES = (".bin", ".mnn", ".weight", ".safetensors", ".gguf")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def is_large(path, size):
    return size > 0 and (path.endswith(LARGE_SUFFIXES) or size > 10 << 20)


class Repo:
    """`commits` maps an id to its files, {path: bytes}; `refs` maps branches and tags to ids."""

    def __init__(self, name):
        self.name = name
        self.commits, self.parents, self.titles, self.refs = {}, {}, {}, {}
        self.uploads, self.messages = {}, {}
        self.lists_sha256 = True  # False: large files have only a Xet hash, as in a Xet V2 repository.
        self.git_hash = "sha1"

    def commit(self, changes, branch="main", *, commit_id=None, title="Seed"):
        """Applies {path: bytes, text or None to delete} and returns the new commit's id."""
        parent = self.refs.get(branch)
        files = {**self.commits.get(parent, {}), **changes}
        commit_id = (
            commit_id or hashlib.new(self.git_hash, f"{self.name} {len(self.commits)}".encode()).hexdigest()
        )
        self.commits[commit_id] = {
            path: data.encode() if isinstance(data, str) else data
            for path, data in files.items()
            if data is not None
        }
        self.uploads |= {sha256(data): data for data in self.commits[commit_id].values()}
        self.parents[commit_id], self.titles[commit_id], self.refs[branch] = parent, title, commit_id
        return commit_id

    def files(self, revision="main"):
        return self.commits[self.refs.get(revision, revision)]

    def history(self, revision="main"):
        """Commit ids, newest first."""
        commit, found = self.refs.get(revision, revision), []
        while commit:
            found.append(commit)
            commit = self.parents[commit]
        return found

    def blob_id(self, data):
        return hashlib.new(self.git_hash, b"blob %d\0" % len(data) + data).hexdigest()

    def describe(self, path, data):
        """A file as the tree listing shows it."""
        entry = {"type": "file", "path": path, "size": len(data), "oid": self.blob_id(data)}
        if is_large(path, len(data)):
            pointer = (
                f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256(data)}\nsize {len(data)}\n"
            )
            entry |= {"oid": self.blob_id(pointer.encode()), "xetHash": sha256(b"xet" + data)}
            if self.lists_sha256:
                entry["lfs"] = {"oid": sha256(data), "size": len(data), "pointerSize": len(pointer)}
        return entry

    def ignores(self, path, commit, rules=None):
        """Whether the top .gitignore drops the path. Knows plain globs only."""
        rules = self.commits[commit].get(".gitignore", b"").decode() if rules is None else rules
        names = [path, *PurePosixPath(path).parts]
        return any(fnmatch(name, rule.strip("/")) for rule in rules.split() for name in names)
