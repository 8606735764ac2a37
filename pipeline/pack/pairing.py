"""Which packs fit a download on disk, and how the others differ from it."""

from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files.hashing import FileEntry
from pipeline.pack.discover import Pack
from pipeline.pack.findings import Finding
from pipeline.pack.tree import LocalTree, compare

WEIGHTS = "llm.mnn.weight"


class Download:
    """A model's folder, or a single GGUF file."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise BadInput(f"{path} does not exist. Give --source the download's folder or its .gguf file.")
        self.file = None if path.is_dir() else path.name
        self.tree = LocalTree(path.parent if self.file else path)

    def differences(self, packs: list[Pack]) -> dict[str, list[Finding]]:
        """How the download differs from each readable pack's, the nearest pack first."""
        ranked = []
        for pack in packs:
            if pack.manifest:
                entries = self._entries(pack.manifest["pairs_with"]["files"])
                findings = compare(self.tree, entries, f"{self.tree.root}/")
                wrong = {finding.path.removeprefix(f"{self.tree.root}/") for finding in findings}
                shared = sum(entry["size"] for entry in entries if entry["path"] not in wrong)
                ranked.append(((bool(findings), 0, -shared, len(findings)), pack.name, findings))
            elif pack.foreign:
                findings = self._against_foreign(pack)
                ranked.append(((bool(findings), 1, 0, 0), pack.name, findings))
        return {name: findings for _, name, findings in sorted(ranked, key=lambda item: item[:2])}

    def _entries(self, files: list[FileEntry]) -> list[FileEntry]:
        """A single file is known by its hash, under any name."""
        return [{**files[0], "path": self.file}] if self.file and len(files) == 1 else files

    def _against_foreign(self, pack: Pack) -> list[Finding]:
        """Such a manifest may not record its download at all, so a miss proves nothing."""
        shown, wanted = str(self.tree.root / WEIGHTS), f"a sha256 that the manifest of {pack.name} holds"
        if self.tree.size(WEIGHTS) is None:
            return [Finding("fault", "missing", shown, wanted, "no such file")]
        found = self.tree.hashes([WEIGHTS])[WEIGHTS]
        if found in pack.foreign_hashes():
            return []
        reason = (
            f"{found}: another download, or that manifest records none"
            if isinstance(found, str)
            else found.reason
        )
        return [Finding("unchecked", "sha256", shown, wanted, reason)]
