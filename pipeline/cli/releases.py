"""Releasing packs: publish, audit, pull, diff, log, promote, rollback, unpublish."""

from typing import Any

import click

from pipeline.cli.options import (
    PATH,
    key_option,
    layout_option,
    release_options,
    scheme_option,
    timeout_option,
)
from pipeline.cli.output import finish, json_option, say
from pipeline.errors import CouldNotFinish


@click.command("publish")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option("--repo", required=True, metavar="OWNER/REPO|./FOLDER", help="A Hub repository, or a folder.")
@release_options
def publish_command(as_json: bool, **options: Any) -> None:
    """Publish packs to the Hugging Face Hub or to a folder.

    Each DIR is a pack or a folder of packs. They are audited and merged; the packs and chips that the
    repository already has stay. The Hub's token comes from HF_TOKEN or `hf auth login`.
    """
    from pipeline import api

    release = api.publish(progress=say, **options)
    finish(release, as_json, release.exit_status)


@click.command("audit")
@click.argument("target", metavar="DIR|REPO[@REV]|URL")
@click.option("--source", type=PATH, help="A download, which one of the packs must fit.")
@click.option(
    "--expect", metavar="DIR|REPO|URL", help="Trusted manifests, whose packs must be there unchanged."
)
@key_option
@layout_option
@scheme_option
@click.option("--deep", is_flag=True, help="On the Hub, download and hash every byte.")
@click.option("--strict", is_flag=True, help="Fail on warnings, such as an upstream main with other weights.")
@timeout_option
@json_option
def audit_command(as_json: bool, **options: Any) -> None:
    """Check that packs match their manifests.

    DIR is a pack, a folder of packs, or a folder that a pack was pulled into. Exit status: 0 passed,
    1 a fault, 2 nothing to audit, 3 something could not be checked.
    """
    from pipeline import api

    report = api.audit(**options)
    finish(report, as_json, report.exit_status)


@click.command("pull")
@click.argument("repo", metavar="REPO[@REV]|DIR|URL")
@click.option("--chip", required=True, help="The phone's chip, such as v75 or SM8650.")
@click.option("--source", type=PATH, help="The download: its folder, or a .gguf file.")
@click.option("--pack", help="The pack to take when several fit.")
@layout_option
@scheme_option
@key_option
@click.option("--out", type=PATH, help="Put the files here, not with the download.")
@click.option(
    "--replace-foreign", is_flag=True, help="Replace pack files that an earlier pull did not put there."
)
@timeout_option
@json_option
def pull_command(as_json: bool, **options: Any) -> None:
    """Fetch and verify the pack that fits a download.

    The pack is found by the hashes of the download's files. One that carries its own CPU model needs no
    --source. Nothing moves into place until every file of the chip is verified.
    """
    from pipeline import api

    finish(api.pull(progress=say, **options), as_json)


@click.command("diff")
@click.argument("old")
@click.argument("new")
@timeout_option
@json_option
def diff_command(as_json: bool, **options: Any) -> None:
    """Show what changed for phones between two releases.

    OLD and NEW are each a folder, OWNER/REPO[@REV] or a URL. No binary is read. The exit status is 0 whether
    or not they differ, and 3 if a manifest cannot be read.
    """
    from pipeline import api

    found = api.diff(**options)
    finish(found, as_json, 0 if found.complete else CouldNotFinish.exit_status)


@click.command("log")
@click.argument("repo", metavar="REPO[@BRANCH]")
@click.option("--limit", "-n", type=click.IntRange(1), help="Show only this many commits.")
@timeout_option
@json_option
def log_command(as_json: bool, **options: Any) -> None:
    """Show the releases of a Hub repository, newest first."""
    from pipeline import api

    finish(api.log(**options), as_json)


@click.command("promote")
@click.argument("repo")
@click.option(
    "--from", "origin", required=True, metavar="BRANCH", help="For a repository folder, another folder."
)
@click.option("--pack", "packs", metavar="NAME", multiple=True, help="Only this pack.")
@release_options
def promote_command(as_json: bool, **options: Any) -> None:
    """Release what was staged on a branch.

    The chips that were published to BRANCH are copied on the Hub, so no local folder is needed. Nothing is
    removed.
    """
    from pipeline import api

    release = api.promote(progress=say, **options)
    finish(release, as_json, release.exit_status)


@click.command("rollback")
@click.argument("repo")
@click.option(
    "--to",
    required=True,
    metavar="REV",
    help="A commit id or its first digits, a tag or a branch. For a repository folder, another folder.",
)
@click.option("--pack", "packs", metavar="NAME", multiple=True, help="Only this pack. The others stay.")
@release_options
def rollback_command(as_json: bool, **options: Any) -> None:
    """Restore an earlier release in one new commit.

    Without --pack, every pack goes back, and those that were published after REV are removed. What people
    wrote in the model card stays.
    """
    from pipeline import api

    release = api.rollback(progress=say, **options)
    finish(release, as_json, release.exit_status)


@click.command("unpublish")
@click.argument("repo")
@click.option("--pack", required=True, metavar="NAME", help="The pack's folder in the repository.")
@click.option("--chip", "chips", multiple=True, help="Only this chip, such as v75. The others stay.")
@release_options
def unpublish_command(as_json: bool, **options: Any) -> None:
    """Remove a pack, or some of its chips, from a repository."""
    from pipeline import api

    release = api.unpublish(progress=say, **options)
    finish(release, as_json, release.exit_status)
