"""The model card: a generated section and generated metadata, with people's text around them."""

import json
import re

from pipeline.errors import BadInput
from pipeline.files.hashing import FileEntry, total_size
from pipeline.pack.manifest import Manifest, history_of, variant_of
from pipeline.pack.sections import Marks
from pipeline.wording import format_size, one_line

MARKS = Marks("<!-- npupack:begin", " -->", "<!-- npupack:end -->")
METADATA_MARKS = Marks("# npupack:begin", "", "# npupack:end")
FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t\r]*\n(.*?)^---[ \t\r]*$", re.DOTALL | re.MULTILINE)
BLANK_CARD = f"---\ntags: [mnn, qnn, npu, snapdragon]\n{METADATA_MARKS.wrap('')}---\n\n# NPU packs\n"
INTRODUCTION = """\
With a pack, MNN's LLM runtime reads a prompt on a Snapdragon NPU. Each pack fits one exact download,
whose hashes are in the pack's MANIFEST.json. To fetch and verify the pack for a download:

```sh
npupack pull {repo} --chip CHIP --source DOWNLOAD_FOLDER
```

Where several packs fit, choose with `--layout` and `--scheme`. A pack that has a `cpu/` folder
brings its own MNN model, and needs no `--source`.
"""
LAYOUTS = {
    "standalone": "An app opens `config_qnn.json`. The NPU writes the reply too, and the history limits "
    "prompt and reply together.",
    "dropin": "An app opens `config_qnn.json`, and needs no other code. The NPU reads the prompt, and the "
    "CPU writes the reply.",
    "handoff": "An app needs npupack's C++ header for this pack. The NPU reads the prompt up to the "
    "history, and the CPU reads the rest and writes the reply.",
}


def render(manifests: list[Manifest], old: str | None, repo: str) -> str:
    """The card for these packs. Whatever `old` has outside the marks stays."""
    text = _with_metadata(old or BLANK_CARD, manifests)
    body = "\n".join([INTRODUCTION.format(repo=repo), *map(_section, manifests)])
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
        settings = entry["build"].get("settings")
        if isinstance(settings, dict) and history_of(entry) is None:
            settings = {key: value for key, value in settings.items() if key != "history"}
        lines.append(f"{chip}/: compiled for {entry['soc']}{_details(settings)}.")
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
    bases = sorted({repo for manifest in manifests if (repo := manifest["pairs_with"]["repo"])})
    values = {
        "license": shared if re.fullmatch(r"[a-z0-9][a-z0-9.+-]*", shared or "") else None,
        "base_model": bases,
        "base_model_relation": "quantized" if bases else None,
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
    download = "a model that is not on the Hub"
    if repo and revision:
        download = f"[{_plain(repo)}](https://huggingface.co/{repo}/tree/{revision}) at `{revision}`"
    lines = [
        f"## {_plain(manifest['pack'])}",
        "",
        f"Pairs with {download}. Licence: {_plain(manifest['license'] or 'not recorded')}.",
        "",
        "| Chip | SoC | Size | Oldest QAIRT runtime | Oldest MNN | Numerical check | Layout | Scheme | "
        "History |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for chip, entry in sorted(manifest["chips"].items()):
        cells = [chip, _plain(entry["soc"]), _size(entry["files"]), entry["min_runtime"], entry["min_mnn"]]
        variant = variant_of(entry)
        history = history_of(entry) or ("no limit" if variant["layout"] == "dropin" else "not recorded")
        cells += ["passed" if entry["check"] else "none", *map(_plain, variant.values()), str(history)]
        lines.append(f"| {' | '.join(cells)} |")
    layouts = {variant_of(entry)["layout"] for entry in manifest["chips"].values()}
    lines += [line for name, text in LAYOUTS.items() if name in layouts for line in ("", text)]
    if "cpu" in manifest:
        lines += ["", f"Every chip also needs the MNN model in `cpu/` ({_size(manifest['cpu']['files'])})."]
    if manifest["credits"]:
        lines += ["", *(f"- {_plain(credit)}" for credit in manifest["credits"])]
    return "\n".join(lines) + "\n"


def _size(files: list[FileEntry]) -> str:
    return format_size(total_size(files))


def _plain(text: str) -> str:
    """Text on one line that Markdown shows as it is."""
    return re.sub(r"[\\`*_\[\]<>|&#~$]|^[-+=]|(?<=\d)[.)](?= )", r"\\\g<0>", one_line(text))


def require_valid_metadata(content: bytes, place: str) -> None:
    """What any host needs of a card: it is UTF-8, and its metadata is a YAML table."""
    import yaml

    try:
        front = FRONT_MATTER.match(content.decode())
        if front and not isinstance(yaml.safe_load(front[1]), dict | None):
            raise ValueError("its metadata is not a table of keys")
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise BadInput(
            f"README.md of {place} is not a valid model card: {one_line(str(error)):.300}. Nothing was "
            "changed. Correct the card and run again."
        ) from None
