"""Define ``gpushard kernels``, which fills, compares, packs and fetches Triton caches."""

import os
import traceback
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from pytest_gpushard import walltime
from pytest_gpushard.command import (
    Exit,
    counting,
    echo_json,
    json_option,
    setting_options,
    settings_from,
    warn,
)
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.github import GitHub
from pytest_gpushard.github.actions import (
    MAX_COMMENT_BYTES,
    keep_comment,
    summary_room,
    write_summary,
)
from pytest_gpushard.kernels.ahead.kernel_list import likely_tests, load_list
from pytest_gpushard.kernels.ahead.pool import CACHED, COMPILED, CompilerPool
from pytest_gpushard.kernels.ahead.report import pool_line, skipped
from pytest_gpushard.kernels.ahead.triton_cache import cache_folder, repair_if_moved
from pytest_gpushard.kernels.diff import as_data, as_text, compare, failure_blocks, markdown_blocks
from pytest_gpushard.kernels.diff.artifacts import fetch_latest, pack
from pytest_gpushard.sharding.cli import path_arguments, selection_from
from pytest_gpushard.support.files import replacing, write_text
from pytest_gpushard.support.machine import usable_cores
from pytest_gpushard.support.text import duration, fit, listing, one_line, plural

_CACHE = click.Path(path_type=Path, readable=False)
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.group()
def kernels() -> None:
    """Compile Triton kernels ahead, or find out whether a change alters their code.

    \b
    Example:
        gpushard kernels diff reference.zip kernels/
    """


@kernels.command("compile", context_settings={"ignore_unknown_options": True})
@click.argument("pytest_arguments", nargs=-1, metavar="[PATHS]...", type=click.UNPROCESSED)
@setting_options("shard", "config", "timings", "store", "autotune")
@json_option
def compile_command(pytest_arguments: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Compile the recorded Triton kernels into Triton's cache, with no GPU.

    It compiles today's source for the recorded target, on all cores. Give it the PATHS that pytest
    gets. A kernel that cannot be compiled is skipped, and the command still exits 0.

    \b
    Example:
        gpushard kernels compile --shard 2/4
    """
    settings = settings_from(flags, path_arguments(pytest_arguments))
    if settings.cache != "keep" or settings.keep_cache:
        warn("this config gives its tests empty caches, so they will not use these kernels.")
    environ = dict(settings.env) | os.environ
    folder, started = cache_folder(environ), walltime.now()
    listed = load_list(settings)
    tests = likely_tests(listed.tests, settings, selection_from(settings, pytest_arguments))
    # Longest first, so that all cores finish together.
    kernels = dict(sorted(listed.needed_by(tests).items(), key=lambda each: -each[1]))
    if not listed.tests:
        how = "--push" if settings.store else "--update-timings"
        warn(
            f"no kernels are listed for config {settings.config} yet. "
            f"Run `pytest --gpushard-compile-ahead`, then `gpushard merge {how}`."
        )
    repair_if_moved(folder)
    pool = CompilerPool(settings.root, usable_cores(), environ)
    try:
        pool.compile(kernels)
        for _ in zip(counting(kernels, "Compiling kernels"), pool.wait(), strict=False):
            pass
    finally:
        pool.stop()
    if pool.problem:
        warn(f"{pool.problem} The tests will compile their kernels as usual.")
    results = pool.results.values()
    if as_json:
        outcomes = Counter(each.outcome for each in results)
        echo_json(
            {
                "version": 1,
                "cache": str(folder),
                "kernels": len(kernels),
                "compiled": outcomes[COMPILED],
                "cached": outcomes[CACHED],
                "skipped": [
                    {"module": r.module, "name": r.name, "reason": reason, "error": error}
                    for r, reason, error in skipped(results)
                ],
            }
        )
        return
    names = (f"{r.module}.{r.name}: {why} {error}".strip() for r, why, error in skipped(results))
    seconds = duration(walltime.now() - started)
    click.echo(one_line(f"{pool_line(results).capitalize()}, in {seconds}. Cache: {folder}"))
    for line in listing(dict.fromkeys(names)):
        click.echo(line)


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
