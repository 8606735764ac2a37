"""The promises that every release keeps to the phones that already load a pack."""

from pipeline.errors import BadInput
from pipeline.hub.plan import ReleaseOptions
from pipeline.pack.discover import Pack
from pipeline.pack.manifest import (
    ChipEntry,
    Manifest,
    differing_files,
    differing_sources,
    history_of,
    variant_of,
    version_key,
)
from pipeline.pack.pairing import with_config
from pipeline.pack.tree import Tree


def comparable(tree: Tree, pack: Pack, other: Manifest) -> Manifest:
    """The pack's manifest, with what it takes to tell whether `other` pairs with the same model."""
    assert pack.manifest is not None
    differs = differing_files(pack.manifest["pairs_with"]["files"], other["pairs_with"]["files"])
    return with_config(tree, pack) if differs else pack.manifest


def protect_phones(old: Manifest, new: Manifest, options: ReleaseOptions) -> None:
    """Refuse a change after which a phone that uses the pack today could not use it in the same way."""
    pack = f"{old['pack']} in {options.repo}"
    if changed := differing_sources(old["pairs_with"], new["pairs_with"]):
        raise BadInput(
            f"{pack} pairs with another download (differences: {', '.join(changed)}), and phones rely on "
            "that. A published pack's paired hashes never change: give the new download a new pack name."
        )
    if (risen := _risen_versions(old, new)) and not options.raise_runtime:
        raise BadInput(
            f"{pack}: this would raise {' and '.join(risen)}, so apps with the older runtime could no longer "
            "load it. Use a build for the older runtime, or pass --raise-runtime."
        )
    # An app expects of a further chip what the pack's least capable chip gives.
    least = min(old["chips"].values(), key=lambda entry: history_of(entry) or 0)
    changes = [
        f"{change} on {chip}"
        for chip, entry in new["chips"].items()
        for change in _changed_settings(old["chips"].get(chip, least), entry)
    ]
    if changes and not options.change_settings:
        raise BadInput(
            f"{pack}: this would {' and '.join(changes)}, and installed apps rely on the published settings. "
            "Build with those, use a new pack name, or pass --change-settings."
        )


def _risen_versions(old: Manifest, new: Manifest) -> list[str]:
    rises = []
    for chip, entry in new["chips"].items():
        if before := old["chips"].get(chip):
            rises.append((f"min_runtime of {chip}", before["min_runtime"], entry["min_runtime"]))
            rises.append((f"min_mnn of {chip}", before["min_mnn"], entry["min_mnn"]))
        else:
            promised = [old["target_runtime"], *(each["min_runtime"] for each in old["chips"].values())]
            rises.append((f"min_runtime, with {chip},", max(promised, key=version_key), entry["min_runtime"]))
            highest = max((each["min_mnn"] for each in old["chips"].values()), key=version_key)
            rises.append((f"min_mnn, with {chip},", highest, entry["min_mnn"]))
    return [
        f"{what} from {low} to {high}" for what, low, high in rises if version_key(high) > version_key(low)
    ]


def _changed_settings(old: ChipEntry, new: ChipEntry) -> list[str]:
    before, after = variant_of(old), variant_of(new)
    changes = [
        f"change the {key} from {before[key]} to {after[key]}" for key in before if before[key] != after[key]
    ]
    had, has = history_of(old), history_of(new)
    if had and after["layout"] != "dropin" and (has or 0) < had:
        changes.append(f"lower the history from {had} to {has or 'one that is not recorded'}")
    return changes
