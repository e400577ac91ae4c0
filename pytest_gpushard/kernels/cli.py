"""Define ``gpushard kernels``, which fills, compares, packs and fetches Triton caches."""

import os
import traceback
from collections.abc import Iterable
from pathlib import Path

import click

from pytest_gpushard.command import Exit, echo_json, json_option, warn
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.github import GitHub
from pytest_gpushard.github.actions import summary_room, write_summary
from pytest_gpushard.github.comments import MAX_COMMENT_BYTES, keep_comment
from pytest_gpushard.kernels.ahead.cli import compile_command
from pytest_gpushard.kernels.diff.artifacts import fetch_latest, pack
from pytest_gpushard.kernels.diff.comparison import compare
from pytest_gpushard.kernels.diff.report import as_data, as_text, failure_blocks, markdown_blocks
from pytest_gpushard.support.files import replacing, write_text
from pytest_gpushard.support.markdown import fit
from pytest_gpushard.support.text import one_line, plural

_CACHE = click.Path(path_type=Path, readable=False)
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.group()
def kernels() -> None:
    """Compile Triton kernels ahead, or find out whether a change alters their code.

    \b
    Example:
        gpushard kernels diff reference.zip kernels/
    """


kernels.add_command(compile_command)


@kernels.command("diff")
@click.argument("reference", type=_CACHE)
@click.argument("current", type=_CACHE)
@click.option(
    "--kernel",
    "globs",
    metavar="GLOB",
    multiple=True,
    help="Compare only the kernels whose names match. Repeatable.",
)
@click.option("--report", type=_FILE, help="Also write the text to this file.")
@click.option("--comment", is_flag=True, help="Keep one pull-request comment up to date.")
@json_option
def diff_command(
    reference: Path,
    current: Path,
    globs: tuple[str, ...],
    report: Path | None,
    comment: bool,
    as_json: bool,
) -> None:
    """Compare two Triton caches, each a folder, a tar or a zip.

    Exits 0 when they are the same, 1 when they differ, and 2 when they could not be compared.

    \b
    Example:
        gpushard kernels diff reference.zip kernels/ --kernel 'matmul*' --report kernels.txt
    """
    subject = f"{reference} {current}"
    try:
        try:
            comparison = compare(reference, current, globs, warn)
        except GpushardError as error:
            # Overwrite the comment and the report, which may still say "same" from an earlier run.
            _publish(failure_blocks(str(error)), comment, subject)
            if report:
                write_text(report, f"Kernels could not be compared: {error}\n")
            raise
        text = as_text(comparison)
        _publish(markdown_blocks(comparison), comment, subject)
        if report:
            write_text(report, text)
        if as_json:
            echo_json(as_data(comparison))
        else:
            click.echo(text, nl=False)
    except GpushardError:
        raise
    # Python and click would exit with 1, which here means "different".
    except KeyboardInterrupt:
        raise GpushardError("the comparison was interrupted. Run it again.") from None
    except Exception:
        traceback.print_exc()
        raise GpushardError("the comparison failed unexpectedly. Please report this.") from None
    raise SystemExit(Exit.FAILED if comparison.differences else Exit.OK)


@kernels.command("pack")
@click.argument("cache", type=_CACHE)
@click.option("--output", type=_FILE, required=True, help="The gzipped tar to write.")
def pack_command(cache: Path, output: Path) -> None:
    """Archive what `diff` needs of the Triton caches under a folder.

    \b
    Example:
        gpushard kernels pack kernels/ --output kernels.tar.gz
    """
    click.echo(f"Packed {plural(pack(cache, output, warn), 'variant')} into {output}")


@kernels.command("fetch")
@click.option("--name", metavar="ARTIFACT", required=True, help="The artifact's name.")
@click.option("--output", type=_FILE, required=True, help="Where to save the artifact's zip.")
@click.option(
    "--repo",
    metavar="OWNER/NAME",
    help="The repository to fetch from. The default is GITHUB_REPOSITORY.",
)
@click.option(
    "--workflow", metavar="FILE", default="", help="Accept only this workflow's artifacts."
)
@click.option(
    "--branch",
    metavar="NAME",
    default="",
    help="Fetch from this branch instead of the default one.",
)
def fetch_command(name: str, output: Path, repo: str | None, workflow: str, branch: str) -> None:
    """Download the latest artifact that the repository's own default branch made.

    It never takes an artifact of a fork or a pull request. Exits 2 when there is none yet.

    \b
    Example:
        gpushard kernels fetch --name kernels --output reference.zip
    """
    repo = repo or os.environ.get("GITHUB_REPOSITORY")
    if not repo:
        raise GpushardError("no repository is named. Give --repo OWNER/NAME.")
    this_run = os.environ.get("GITHUB_RUN_ID", "")
    with GitHub(os.environ, warn) as github:
        found = fetch_latest(
            github, repo, name, branch=branch, workflow=workflow, this_run=this_run
        )
    with replacing(output) as file:
        file.write(found.content)
    click.echo(
        one_line(
            f"Saved {name} of run {found.run} ({found.branch}, {found.commit:.12}) as {output}"
        )
    )


def _publish(markdown: Iterable[str], comment: bool, subject: str) -> None:
    """Write the result to the step summary, and to a pull-request comment if asked."""
    blocks = list(markdown)
    write_summary(os.environ, fit(blocks, summary_room(os.environ)), warn)
    if comment:
        keep_comment(os.environ, "kernels", fit(blocks, MAX_COMMENT_BYTES), warn, subject=subject)
