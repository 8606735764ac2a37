"""The model card: a generated section and generated metadata, with people's text around them."""

import json
import re

from pipeline.files.hashing import FileEntry
from pipeline.pack.manifest import Manifest
from pipeline.pack.sections import Marks
from pipeline.wording import format_size

MARKS = Marks("<!-- npupack:begin", " -->", "<!-- npupack:end -->")
METADATA_MARKS = Marks("# npupack:begin", "", "# npupack:end")
FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t\r]*\n(.*?)^---[ \t\r]*$", re.DOTALL | re.MULTILINE)
BLANK_CARD = f"---\ntags: [mnn, qnn, npu, snapdragon]\n{METADATA_MARKS.wrap('')}---\n\n# NPU packs\n"
INTRODUCTION = """\
With a pack, MNN's LLM runtime reads a prompt on a Snapdragon NPU. Each pack fits one exact download,
whose hashes are in the pack's MANIFEST.json. To fetch and verify the pack for a download:

```sh
npupack pull OWNER/REPO --chip CHIP --source DOWNLOAD_FOLDER
```
"""


def render(manifests: list[Manifest], old: str | None) -> str:
    """The card for these packs. Whatever `old` has outside the marks stays."""
    text = _with_metadata(old or BLANK_CARD, manifests)
    body = "\n".join([INTRODUCTION, *map(_section, manifests)])
    body += "\nATTRIBUTION.txt has the credits, and MODIFICATIONS.txt says what was changed.\n"
    return MARKS.replace(text, body) or MARKS.append(text, body)


def changes(manifest: Manifest) -> list[str]:
    """What was done to this pack's model, as far as its manifest records it."""
    lines = []
    if "cpu" in manifest:
        build = manifest["cpu"].get("build", {})
        origin = "a GGUF file" if build.get("source_format") == "gguf" else "the checkpoint"
        lines.append(f"cpu/: {origin} converted to an MNN model{_details(build.get('quantization'))}.")
    for chip, entry in sorted(manifest["chips"].items()):
        lines.append(f"{chip}/: compiled for {entry['soc']}{_details(entry['build'].get('settings'))}.")
    return lines


def _details(settings: object) -> str:
    if not isinstance(settings, dict) or not settings:
        return ""
    return f" ({', '.join(f'{key} {json.dumps(value)}' for key, value in sorted(settings.items()))})"


def _with_metadata(text: str, manifests: list[Manifest]) -> str:
    front = FRONT_MATTER.match(text)
    section = METADATA_MARKS.found_in(front[1]) if front else None
    if not front or not section:
        return text
    licences = {manifest["license"] for manifest in manifests}
    shared = licences.pop() if len(licences) == 1 else None
    values = {
        "license": shared if re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", shared or "") else None,
        "base_model": sorted({repo for manifest in manifests if (repo := manifest["pairs_with"]["repo"])}),
    }
    theirs = front[1].replace(section[0], "")
    body = "".join(
        f"{key}: {json.dumps(value)}\n"
        for key, value in values.items()
        if value and not re.search(rf"^{key}\s*:", theirs, re.MULTILINE)
    )
    return text.replace(section[0], METADATA_MARKS.wrap(body), 1)


def _section(manifest: Manifest) -> str:
    repo, revision = manifest["pairs_with"]["repo"], manifest["pairs_with"]["revision"]
    download = "a local download"
    if repo and revision:
        download = f"[{_plain(repo)}](https://huggingface.co/{repo}/tree/{revision}) at `{revision}`"
    lines = [
        f"## {_plain(manifest['pack'])}",
        "",
        f"Pairs with {download}. Licence: {_plain(manifest['license'] or 'not recorded')}.",
        "",
        "| Chip | SoC | Size | Oldest QAIRT runtime | Oldest MNN | Numerical check |",
        "|---|---|---|---|---|---|",
    ]
    for chip, entry in sorted(manifest["chips"].items()):
        cells = [chip, _plain(entry["soc"]), _size(entry["files"]), entry["min_runtime"], entry["min_mnn"]]
        lines.append(f"| {' | '.join(cells)} | {'passed' if entry['check'] else 'none'} |")
    if "cpu" in manifest:
        lines += ["", f"Every chip also needs the MNN model in `cpu/` ({_size(manifest['cpu']['files'])})."]
    if manifest["credits"]:
        lines += ["", *(f"- {_plain(credit)}" for credit in manifest["credits"])]
    return "\n".join(lines) + "\n"


def _size(files: list[FileEntry]) -> str:
    return format_size(sum(entry["size"] for entry in files))


def _plain(text: str) -> str:
    """Text on one line that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]<>|&#~$]|^[-+=]|(?<=\d)[.)](?= )", r"\\\g<0>", " ".join(text.split()))
