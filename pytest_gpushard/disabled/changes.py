"""Carry out triage's proposals in a JSON list or in a repository's ``DISABLED`` issues.

In an issue, test ids and messages go in code blocks, so that GitHub does not read them as Markdown.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, time, timezone
from pathlib import Path

from pytest_gpushard.disabled.entries import Entry, Matcher
from pytest_gpushard.disabled.formats import AGGREGATE_PHRASE, editing, parse_issue, parse_list
from pytest_gpushard.disabled.issues import Issue, Tracker
from pytest_gpushard.disabled.triage import Disable, ListState, Review, widened
from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.keys import split_key
from pytest_gpushard.support.commands import bisect_command, replay_command
from pytest_gpushard.support.files import read_text
from pytest_gpushard.support.secrets import masked_words

_SIGNATURE = "Opened by `gpushard disabled triage`. Close this issue to enable what it names."

_MAX_TITLE = 256
_MAX_BODY = 65_536
_MAX_EVIDENCE = 20_000
_RECEIPTS = (
    "First download the receipt of a job that failed into `.gpushard/runs`. `RECEIPT` is its path."
)


@dataclass(frozen=True)
class Draft:
    """A draft is an issue that is not opened yet, with the entries that it should disable."""

    title: str
    body: str
    entries: Sequence[Entry]

    @property
    def is_valid(self) -> bool:
        """Return whether GitHub will accept the issue, and a sync will read the same entries."""
        read = _parse(self.title, self.body)
        return (
            len(self.title) <= _MAX_TITLE
            and len(self.body) <= _MAX_BODY
            and self.title == " ".join(self.title.split())
            and all(entry.test.isprintable() for entry in self.entries)
            and _meaning(read) == _meaning(self.entries)
        )


class ListDestination:
    """Keeps the entries in a local JSON list."""

    def __init__(self, path: Path, warn: Warn) -> None:
        self._path = path
        self._warn = warn

    def state(self) -> ListState:
        """Return the list's entries. The day on which one was added is its last change."""
        entries = []
        if self._path.exists():
            entries = parse_list(read_text(self._path), str(self._path), self._warn)
        added = (
            (each.test, datetime.combine(each.added, time(), timezone.utc))
            for each in entries
            if each.added
        )
        return ListState(entries, _latest(added), closed={})

    def apply(self, review: Review) -> Iterator[str]:
        """Remove the healthy entries and add the new ones, in one edit. Yield a line about it."""
        disable, enable = review.new_entries, review.healthy
        if not disable and not enable:
            return
        with editing(self._path) as entries:
            entries[:] = [entry for entry in entries if entry.test not in enable]
            # A test that has an entry with no expiry date gets more platforms, not a second entry.
            lasting = {each.test: at for at, each in enumerate(entries) if each.expires is None}
            for new in filter(self._can_name, disable):
                if (at := lasting.get(new.test)) is None:
                    entries.append(new)
                else:
                    entries[at] = widened(entries[at], new)
        yield f"Updated {self._path}."

    def _can_name(self, entry: Entry) -> bool:
        """Return whether the entry matches its own test, and warn if it does not.

        A custom collector can make an id that the syntax of lists cannot express.
        """
        if Matcher([entry], ()).match(*split_key(entry.test)):
            return True
        self._warn(
            f"a list cannot express the id {entry.test!r}. Disable its file, or rename the test."
        )
        return False


class IssueDestination:
    """Keeps the entries in a repository's ``DISABLED`` issues."""

    def __init__(self, tracker: Tracker, aggregate_from: int, warn: Warn) -> None:
        self._tracker = tracker
        self._aggregate_from = aggregate_from
        self._warn = warn
        issues = tracker.known_issues()
        self._entries = {
            issue: issue.entries(warn if issue.is_open else lambda message: None)
            for issue in issues
            if issue.counts
        }
        self._unlabelled = {
            (issue.title, issue.url)
            for issue in issues
            if not issue.counts and _SIGNATURE in issue.body
        }

    def state(self) -> ListState:
        """Return the open issues' entries, and when each test's issues last changed."""

        def times(is_open: bool) -> dict[str, float]:
            return _latest(
                (entry.test, issue.updated)
                for issue, entries in self._entries.items()
                if issue.is_open == is_open and issue.updated
                for entry in entries
            )

        entries = [each for issue, some in self._entries.items() if issue.is_open for each in some]
        return ListState(entries, updated=times(True), closed=times(False))

    def apply(self, review: Review) -> Iterator[str]:
        """Close or shorten healthy tests' issues, and open or reopen issues for flaky tests.

        Yield a line about each change once it is made.
        """
        disable, enable = review.new_entries, review.healthy
        flaky = {each.key: each for each in review.proposals.disable}
        for issue, entries in self._entries.items():
            healthy = {each.test: enable[each.test] for each in entries if each.test in enable}
            if issue.is_open and healthy:
                yield self._enable(issue, healthy)
        # Of several issues for one test, an open one wins, and then the newest.
        singles = {
            entry.test: issue
            for issue in sorted(self._entries, key=lambda each: (each.is_open, each.number))
            for entry in self._entries[issue]
            if not issue.is_aggregate and entry.test not in enable
        }
        by_file: dict[str, list[Entry]] = defaultdict(list)
        for entry in disable:
            if entry.test in singles:
                yield self._disable_again(singles[entry.test], entry, flaky[entry.test])
            else:
                by_file[split_key(entry.test)[0]].append(entry)
        for file, entries in by_file.items():
            yield from map(self._open, self._drafts(file, entries, flaky))

    def _enable(self, issue: Issue, healthy: Mapping[str, str]) -> str:
        comment = f"Healthy again:\n\n{_evidence_text(healthy)}"
        if all(entry.test in healthy for entry in self._entries[issue]):
            self._tracker.edit(issue, comment, state="closed", state_reason="completed")
            return f"Closed {issue.url}"
        body = _without_tests(issue.title, issue.body, healthy)
        self._tracker.edit(issue, comment, body=body)
        return f"Took the healthy tests out of {issue.url}"

    def _disable_again(self, issue: Issue, new: Entry, proposal: Disable) -> str:
        comment = f"Flaky again:\n\n{_diagnosis_text([proposal])}"
        entry = new
        if issue.is_open:  # It still disables the test on its other platforms.
            entry = widened(self._entries[issue][0], new)
        body = _with_platforms_of(entry, issue.body)
        self._tracker.edit(issue, comment, state="open", body=body)
        if issue.is_open:
            return f"Added platforms to {issue.url}"
        return f"Reopened {issue.url}"

    def _drafts(
        self, file: str, entries: Sequence[Entry], flaky: Mapping[str, Disable]
    ) -> Iterator[Draft]:
        """Yield the new issues for one file's tests: aggregate ones if there are enough tests."""
        if len(entries) >= self._aggregate_from:
            if (draft := aggregate_draft(file, entries, flaky)).is_valid:
                yield draft
                return
            if len(entries) > 1:  # The issue is too long or has an unusable id, so try each half.
                middle = len(entries) // 2
                yield from self._drafts(file, entries[:middle], flaky)
                yield from self._drafts(file, entries[middle:], flaky)
                return
        for entry in entries:
            # An id that no title can hold may still fit on a line of an aggregate issue.
            drafts = (single_draft(entry, flaky), aggregate_draft(file, [entry], flaky))
            if valid := [draft for draft in drafts if draft.is_valid]:
                yield valid[0]
            else:
                self._warn(
                    f"an issue cannot express the id {entry.test!r}. Disable its function by hand."
                )

    def _open(self, draft: Draft) -> str:
        """Open the issue, unless an earlier triage opened it and its label is missing."""
        for title, url in self._unlabelled:
            if title == draft.title:
                raise GpushardError(
                    f"{url} lacks the label {self._tracker.label}, so it disables nothing. "
                    "Add the label there, or close it."
                )
        return f"Opened {self._tracker.open(draft.title, draft.body).url}"


def single_draft(entry: Entry, flaky: Mapping[str, Disable]) -> Draft:
    """Draft an issue that names one test in its title. ``flaky`` has the proposals by key."""
    body = f"{_platforms_line(entry)}\n\n{_diagnosis_text([flaky[entry.test]])}\n\n{_SIGNATURE}"
    return Draft(f"DISABLED {entry.test}", body.lstrip(), [entry])


def aggregate_draft(file: str, entries: Sequence[Entry], flaky: Mapping[str, Disable]) -> Draft:
    """Draft an issue that lists several tests of one file in its body."""
    lines = (
        f"{each.test}: {', '.join(each.platforms)}" if each.platforms else each.test
        for each in entries
    )
    reasons = _diagnosis_text(flaky[each.test] for each in entries)
    body = f"These are flaky, so {AGGREGATE_PHRASE}\n{_fenced(lines)}\n\n{reasons}\n\n{_SIGNATURE}"
    title = f"DISABLED MULTIPLE flaky tests in {' '.join(file.split())}"
    return Draft(title[:_MAX_TITLE].rstrip(), body, entries)


def _diagnosis_text(proposals: Iterable[Disable]) -> str:
    """Return a code block with each flaky test's evidence, rate, first error, cause and commands.

    Each line starts with a dash or a label, so none is mistaken for a ``Platforms:`` line or a
    fence. Secrets in an error are masked, since an issue may be public.
    """
    lines = []
    for each in proposals:
        rate = each.failures / max(each.attempts, 1)
        lines += [
            f"- {each.key}: {each.evidence}",
            f"  Rate: {rate:.1%} ({each.failures:,} of {each.attempts:,} attempts failed)",
            f"  First error: {_masked(each.first_error)}",
            *[f"  Cause: {_masked(each.cause)}"] * bool(each.cause),
            f"  Reproduce it: {replay_command('RECEIPT', each.key)}",
            f"  Find the cause: {bisect_command(each.key)}",
        ]
    return f"{_fenced(map(_printable, lines))}\n\n{_RECEIPTS}"


def _masked(text: str) -> str:
    return " ".join(masked_words(text.split(" "), os.environ))


def _evidence_text(sentences: Mapping[str, str]) -> str:
    """Return a code block with each test's evidence.

    Each line starts with a dash, so that none is mistaken for a ``Platforms:`` line or a fence.
    """
    lines = "\n".join(f"- {_printable(f'{test}: {why}')}" for test, why in sentences.items())
    return _fenced([lines[:_MAX_EVIDENCE]])


def _with_platforms_of(entry: Entry, body: str) -> str:
    """Return a single issue's body, with its ``Platforms:`` lines replaced by the entry's."""
    rest = [line for line in body.split("\n") if not line.strip().lower().startswith("platforms:")]
    text = "\n".join(rest).strip()
    return f"{_platforms_line(entry)}\n\n{text}".lstrip()


def _without_tests(title: str, body: str, tests: Iterable[str]) -> str:
    """Return an aggregate issue's body without the lines that list these tests."""
    healthy = set(tests)
    start = re.search(AGGREGATE_PHRASE, body, re.IGNORECASE)
    offset = start.end() if start else 0

    def is_healthy(line: str) -> bool:
        entries = _parse(title, f"{AGGREGATE_PHRASE}\n{_fenced([line])}")
        return any(each.test in healthy for each in entries)

    kept = (line for line in body[offset:].split("\n") if not is_healthy(line))
    return body[:offset] + "\n".join(kept)


def _platforms_line(entry: Entry) -> str:
    return f"Platforms: {', '.join(entry.platforms)}" if entry.platforms else ""


def _fenced(lines: Iterable[str]) -> str:
    # Only a line of nothing but backticks ends the block, and no id or list item is one.
    return "\n".join(["```", *lines, "```"])


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _parse(title: str, body: str) -> list[Entry]:
    return parse_issue(title, body, "", lambda message: None)


def _meaning(entries: Iterable[Entry]) -> set[tuple[str, frozenset[str]]]:
    return {(entry.test, frozenset(entry.platforms)) for entry in entries}


def _latest(times: Iterable[tuple[str, datetime]]) -> dict[str, float]:
    """Return the latest timestamp of each test."""
    return dict(sorted((test, moment.timestamp()) for test, moment in times))
