"""Show a merge's verdict on GitHub, in the step summary, annotations and a comment."""

import os
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from pytest_gpushard.errors import Warn
from pytest_gpushard.github.actions import MAX_ANNOTATIONS, annotation, summary_room, write_summary
from pytest_gpushard.github.comments import MAX_COMMENT_BYTES, keep_comment
from pytest_gpushard.keys import split_key
from pytest_gpushard.merge.causes import FailureCause
from pytest_gpushard.merge.reports.markdown import summary_blocks
from pytest_gpushard.merge.reports.terminal import NewLeaks
from pytest_gpushard.merge.verify import Verdict
from pytest_gpushard.support.markdown import fit


def publish(
    verdict: Verdict, new_leaks: NewLeaks, environ: Mapping[str, str], warn: Warn, *, comment: bool
) -> None:
    """Write the step summary, if there is one. With ``comment``, also comment on the PR."""
    if environ.get("GITHUB_STEP_SUMMARY"):
        blocks = summary_blocks(verdict, new_leaks)
        write_summary(environ, fit(blocks, summary_room(environ)), warn)
    if comment:
        blocks = summary_blocks(verdict, new_leaks)
        markdown = fit(blocks, MAX_COMMENT_BYTES)
        keep_comment(environ, "merge", markdown, warn, subject=_subject(verdict))


def _subject(verdict: Verdict) -> str:
    """Return what was tested and on which GPUs, in words that stay the same from push to push."""
    groups = {each.group.describe() for each in verdict.groups}
    devices = {receipt.header.device for each in verdict.groups for receipt in each.receipts}
    return repr([sorted(groups), sorted(devices)])


def annotations(verdict: Verdict, root: Path, environ: Mapping[str, str]) -> list[str]:
    """Return as many error and warning annotations as a step may make, or none outside Actions."""
    if environ.get("GITHUB_ACTIONS") != "true":
        return []
    folder = Path(os.path.relpath(root, environ.get("GITHUB_WORKSPACE") or root))
    return [
        line
        for level, unstable in (("error", False), ("warning", True))
        for line in islice(_annotate(verdict, folder, level, unstable), MAX_ANNOTATIONS)
    ]


def _annotate(verdict: Verdict, folder: Path, level: str, unstable: bool) -> Iterator[str]:
    groups = [each for each in verdict.groups if each.unstable == unstable]
    general = () if unstable else verdict.problems
    for problem in (*general, *(problem for each in groups for problem in each.problems)):
        yield annotation(level, f"{problem.message} {problem.cure}", title="gpushard")
    for group in groups:
        yield from (_annotate_cause(cause, folder, level) for cause in group.causes)


def _annotate_cause(cause: FailureCause, folder: Path, level: str) -> str:
    """Annotate only the first failure, so that one cause cannot use up the step's annotations."""
    first = cause.failures[0]
    attempt = first.attempt
    lines = [attempt.details[-2000:] if first.is_file else attempt.message]
    if first.precedent:
        lines.append(first.precedent.text)
    if len(cause.failures) > 1:
        lines.append(f"This is the first of {cause.count} with this error.")
    place = (folder / split_key(attempt.key)[0]).as_posix()
    title = "Not collected" if first.is_file else attempt.key
    return annotation(level, "\n".join(lines), file=place, line=attempt.line, title=title)
