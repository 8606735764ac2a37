"""The model card, licence and notices of a repository folder, merged with what people wrote there."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.files import atomic
from pipeline.files.paths import DATA
from pipeline.pack import card
from pipeline.pack.manifest import MANIFEST, Manifest, read_manifest
from pipeline.pack.sections import Marks
from pipeline.wording import one_line

CARD, LICENSE, ATTRIBUTION, MODIFICATIONS = "README.md", "LICENSE", "ATTRIBUTION.txt", "MODIFICATIONS.txt"
NOTICES = (CARD, LICENSE, ATTRIBUTION, MODIFICATIONS)
APACHE = "apache-2.0"
OUR_LICENSE = f"npupack wrote {LICENSE}, and rewrites it when the packs' licences change.\n\n"
MARKS = Marks("[npupack:begin", "]", "[npupack:end]")


def write_notices(root: Path) -> None:
    """Bring the notices of a dist folder up to date. A file with no generated section stays as it is."""
    folders = [path.parent for path in root.glob(f"[!.]*/{MANIFEST}")]
    manifests = []
    for folder in folders:
        with suppress(BadInput):  # Foreign or damaged: the audit reports on those.
            manifests.append(read_manifest(folder))
    if not manifests:
        return
    old = read_notices(root)
    new = render_notices(manifests, old, other_packs=len(manifests) < len(folders))
    if CARD in old and not card.MARKS.found_in(_text(old[CARD])):
        new.pop(CARD, None)
    for name, data in new.items():
        if data != old.get(name):
            atomic.write_file((root / name).resolve(), data)


def refresh_notices(root: Path) -> None:
    """Update the notices of a folder that has generated ones. Any other folder gets none."""
    if MARKS.found_in(_text(read_notices(root).get(ATTRIBUTION, b""))):
        write_notices(root)


def read_notices(root: Path) -> dict[str, bytes]:
    """The notices that a folder has."""
    return {name: (root / name).read_bytes() for name in NOTICES if (root / name).is_file()}


def render_notices(
    manifests: list[Manifest],
    old: Mapping[str, bytes],
    *,
    other_packs: bool,
    replace_foreign: bool = False,
    repo: str = "OWNER/REPO",
) -> dict[str, bytes]:
    """The notices for these packs, given the `old` ones. Those that must stay as they are are left out.

    `other_packs` says that the notices also cover packs that npupack knows nothing about. `repo` is
    where the card tells people to pull from.
    """
    if not manifests:
        return {name: _without_section(name, data) for name, data in old.items()}
    manifests = sorted(manifests, key=lambda manifest: manifest["pack"])
    texts = {name: _text(data) for name, data in old.items()}
    new = {CARD: card.render(manifests, texts.get(CARD), repo)}

    def place(name: str, body: str) -> None:
        if spliced := MARKS.replace(texts.get(name, ""), body):
            new[name] = spliced
        elif name not in texts or (replace_foreign and not other_packs):
            new[name] = MARKS.wrap(body)
        elif replace_foreign:
            new[name] = MARKS.append(texts[name], body)

    # The bare Apache text has no marks, so that tools recognise it. It equals anyone else's copy, so
    # ATTRIBUTION.txt records that it is npupack's.
    apache, licenses, credits = _fixed(LICENSE), _licenses(manifests), _attribution(manifests)
    is_bare = texts.get(LICENSE) == apache
    ours = is_bare and f"\n{OUR_LICENSE}" in texts.get(ATTRIBUTION, "").replace("\r\n", "\n")
    if ours and not other_packs:
        del texts[LICENSE]
    place(LICENSE, licenses)
    place(ATTRIBUTION, credits)
    place(MODIFICATIONS, _modifications(manifests))
    if all(manifest["license"] == APACHE for manifest in manifests):
        if is_bare:
            new[LICENSE] = apache
        elif new.get(LICENSE) == MARKS.wrap(licenses) and not other_packs and ATTRIBUTION in new:
            new[LICENSE], ours = apache, True
    if ours and new.get(LICENSE, apache) == apache:
        place(ATTRIBUTION, OUR_LICENSE + credits)
    return {name: text.encode(errors="surrogateescape") for name, text in new.items()}


def _without_section(name: str, data: bytes) -> bytes:
    found = (card.MARKS if name == CARD else MARKS).found_in(_text(data))
    return data.replace(found[0].encode(errors="surrogateescape"), b"", 1) if found else data


def _text(data: bytes) -> str:
    """Text that encodes back to the same bytes, whatever they were."""
    return data.decode(errors="surrogateescape")


def _fixed(name: str) -> str:
    return (DATA / name).read_text(encoding="utf-8")


def _block(title: str, lines: list[str]) -> str:
    # The indent and the single line keep a manifest's text from posing as a mark.
    return title + "\n" + "".join(f"  {one_line(line)}\n" for line in lines) + "\n"


def _licence_line(manifest: Manifest) -> str:
    return f"Licence: {manifest['license'] or 'not recorded; see the terms of the model it was made from'}"


def _origin(manifest: Manifest) -> str:
    pairing = manifest["pairs_with"]
    if pairing["repo"] and pairing["revision"]:
        return f"Made from {pairing['repo']} at revision {pairing['revision']}."
    return f"Made from a local download, whose hashes are in {manifest['pack']}/{MANIFEST}."


def _licenses(manifests: list[Manifest]) -> str:
    text = "Each pack is under the licence of the model that it was made from.\n\n"
    text += "".join(_block(each["pack"], [_licence_line(each), _origin(each)]) for each in manifests)
    if any(manifest["license"] == APACHE for manifest in manifests):
        text += f"The text below applies only to the packs marked {APACHE}.\n{_fixed(LICENSE)}"
    return text


def _attribution(manifests: list[Manifest]) -> str:
    blocks = (
        _block(each["pack"], [_origin(each), _licence_line(each), *each["credits"]]) for each in manifests
    )
    return "".join(blocks) + _fixed(ATTRIBUTION)


def _modifications(manifests: list[Manifest]) -> str:
    """Each chip's entry words its own changes. The fixed text is for the chips that record none."""
    text, unrecorded = "", False
    for manifest in manifests:
        chips_of: dict[str, list[str]] = {}
        for chip, entry in sorted(manifest["chips"].items()):
            recorded = entry["build"].get("modifications")
            if not (isinstance(recorded, list) and recorded):
                recorded, unrecorded = ["The changes are those at the end of this section."], True
            for sentence in map(str, recorded):
                chips_of.setdefault(sentence, []).append(chip)
        sentences = [
            f"- {sentence}" if len(chips) >= len(manifest["chips"]) else f"- {', '.join(chips)}: {sentence}"
            for sentence, chips in chips_of.items()
        ]
        text += _block(manifest["pack"], [_origin(manifest), *card.changes(manifest), *sentences])
    return text + (_fixed(MODIFICATIONS) if unrecorded else "")
