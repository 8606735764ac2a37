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

CARD, LICENSE, ATTRIBUTION, MODIFICATIONS = "README.md", "LICENSE", "ATTRIBUTION.txt", "MODIFICATIONS.txt"
NOTICES = (CARD, LICENSE, ATTRIBUTION, MODIFICATIONS)
APACHE = "apache-2.0"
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
            atomic.write_file(root / name, data)


def read_notices(root: Path) -> dict[str, bytes]:
    """The notices that a folder has."""
    return {name: (root / name).read_bytes() for name in NOTICES if (root / name).is_file()}


def render_notices(
    manifests: list[Manifest], old: Mapping[str, bytes], *, other_packs: bool, replace_foreign: bool = False
) -> dict[str, bytes]:
    """The notices for these packs, given the `old` ones. Those that must stay as they are are left out.

    `other_packs` says that the notices also cover packs that npupack knows nothing about.
    """
    if not manifests:
        return {name: _without_section(name, data) for name, data in old.items()}
    manifests = sorted(manifests, key=lambda manifest: manifest["pack"])
    texts = {name: _text(data) for name, data in old.items()}
    new = {CARD: card.render(manifests, texts.get(CARD))}
    apache, licenses = _fixed(LICENSE), _licenses(manifests)
    # The bare Apache text has no marks, so that tools recognise it. Beside other packs it may be theirs.
    if texts.get(LICENSE) == apache and not other_packs:
        del texts[LICENSE]
    bodies = {
        LICENSE: licenses,
        ATTRIBUTION: _attribution(manifests),
        MODIFICATIONS: _modifications(manifests),
    }
    for name, body in bodies.items():
        if spliced := MARKS.replace(texts.get(name, ""), body):
            new[name] = spliced
        elif name not in texts or (replace_foreign and not other_packs):
            new[name] = MARKS.wrap(body)
        elif replace_foreign:
            new[name] = MARKS.append(texts[name], body)
    if all(manifest["license"] == APACHE for manifest in manifests) and (
        texts.get(LICENSE) == apache or (new.get(LICENSE) == MARKS.wrap(licenses) and not other_packs)
    ):
        new[LICENSE] = apache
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
    return title + "\n" + "".join(f"  {' '.join(line.split())}\n" for line in lines) + "\n"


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
    blocks = (_block(each["pack"], [_origin(each), *card.changes(each)]) for each in manifests)
    return "".join(blocks) + _fixed(MODIFICATIONS)
