"""Write one JUnit report for a whole merge, with one case for each test."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.keys import join_key
from pytest_gpushard.model import Attempt, Outcome, Receipt, is_possible
from pytest_gpushard.support.files import replacing

_SEVERITY: dict[Outcome, int] = {
    "skipped": 0,
    "xfailed": 1,
    "xpassed": 2,
    "passed": 2,
    "error": 3,
    "failed": 4,
}
_ELEMENT_ORDER = (
    *("properties", "failure", "rerunFailure", "flakyFailure", "skipped"),
    *("error", "rerunError", "flakyError", "system-out", "system-err"),
)
"""Surefire's schema fixes the order of a case's children."""
_EXCEPTION = re.compile(r"[\w.]+(?=:)")
_ILLEGAL = "\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff"
_UNSAFE_IN_TEXT = re.compile(f"[&<>\r{_ILLEGAL}]")
_UNSAFE_IN_ATTRIBUTE = re.compile(f'[&<>"\t\n\r{_ILLEGAL}]')
_REFERENCES = {
    "&": "&amp;",
    "<": "&lt;",
    ">": "&gt;",
    '"': "&quot;",
    "\t": "&#9;",
    "\n": "&#10;",
    "\r": "&#13;",
}


class _Case(NamedTuple):
    classname: str
    name: str
    verdict: Attempt
    earlier_failures: Sequence[Attempt] = ()


def write_junit(
    path: Path,
    groups: Sequence[Sequence[Receipt]],
    problems: Sequence[tuple[str, str]] = (),
    earlier: Sequence[Receipt] = (),
) -> None:
    """Write one suite for each group of receipts.

    Each of ``problems``, a name and a message, becomes an error in a last suite. So does each
    test that never finished, in its own suite, so the report fails whenever the merge does.
    ``earlier`` are receipts that re-run jobs replaced. They add failed attempts, never verdicts.
    """
    with replacing(path) as file:
        file.writelines(line.encode() for line in _report(groups, problems, earlier))


def _report(
    groups: Sequence[Sequence[Receipt]],
    problems: Sequence[tuple[str, str]],
    earlier: Sequence[Receipt],
) -> Iterator[str]:
    yield '<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="pytest tests">\n'
    for receipts in filter(None, groups):
        group = receipts[0].header.group
        replaced = [each for each in earlier if each.header.group == group]
        yield from _suite(group.describe(), _cases(receipts, replaced))
    if problems:
        cases = [
            _Case("gpushard", name, Attempt(name, "error", message=message, details=message))
            for name, message in problems
        ]
        yield from _suite("gpushard", cases)
    yield "</testsuites>\n"


def _cases(receipts: Sequence[Receipt], replaced: Sequence[Receipt]) -> list[_Case]:
    """Return one case for each test. If a test has several verdicts, use the worst."""
    worst: dict[tuple[str, int], Attempt] = {}
    for receipt in receipts:
        for copy, attempt in _verdicts_in(receipt):
            verdict = _excuse(attempt)
            known = worst.get((verdict.key, copy))
            if known is None or _SEVERITY[verdict.outcome] > _SEVERITY[known.outcome]:
                worst[verdict.key, copy] = verdict

    failures: dict[tuple[str, int], list[Attempt]] = defaultdict(list)
    for receipt in sorted(replaced, key=lambda each: each.header.started):
        for copy, attempt in _failures_in(receipt):
            failures[attempt.key, copy].append(attempt)
    for receipt in receipts:
        for copy, attempt in _failures_in(receipt):
            if not attempt.final:
                failures[attempt.key, copy].append(attempt)
    return [
        _Case(*_names_of(verdict.key), verdict, failures.get(test, ()))
        for test, verdict in worst.items()
    ]


def _excuse(verdict: Attempt) -> Attempt:
    """Turn an allowed failure into a skip, so that it does not fail the report's reader."""
    return verdict._replace(outcome="skipped") if verdict.excused and verdict.failed else verdict


def _failures_in(receipt: Receipt) -> Iterator[tuple[int, Attempt]]:
    """Yield each failure that could be a flake, numbered as in ``_verdicts_in``."""
    failed = {each.key for each in receipt.attempts if each.failed}
    if not failed or not receipt.header.group.mode_rules.counts_flakes:
        return
    owned = _owned_by(receipt)
    finished: Counter[str] = Counter()
    for attempt in receipt.attempts:
        if attempt.key in failed:
            if attempt.failed and not attempt.is_victim:
                yield min(finished[attempt.key] + 1, owned[attempt.key] or 1), attempt
            finished[attempt.key] += attempt.final


def _owned_by(receipt: Receipt) -> Counter[str]:
    return Counter(join_key(file.path, name) for file in receipt.files for name in file.owned)


def _verdicts_in(receipt: Receipt) -> Iterator[tuple[int, Attempt]]:
    """Yield each verdict with a number that tells tests of the same name apart."""
    for file in receipt.files:
        if file.status == "skipped":
            yield 0, Attempt(file.path, "skipped", message=file.message)
        elif file.status == "error":
            yield 0, Attempt(file.path, "error", message="collection failure", details=file.message)

    owned = _owned_by(receipt)
    finished: Counter[str] = Counter()
    retried: dict[str, Attempt] = {}
    for attempt in receipt.attempts:
        if attempt.final:
            finished[attempt.key] += 1
            yield min(finished[attempt.key], owned[attempt.key] or 1), attempt
        else:
            retried[attempt.key] = attempt

    shard = f"shard {receipt.header.shard} of {receipt.header.group.num_shards}"
    message = f"no result: {shard} stopped before this test had finished"
    for key, count in owned.items():
        for copy in range(finished[key] + 1, count + 1):
            details = retried[key].details if key in retried else ""
            yield copy, Attempt(key, "error", message=message, details=details)


def _names_of(key: str) -> tuple[str, str]:
    """Return the ``classname`` and ``name`` that pytest's own report gives this test or file."""
    head, bracket, parameters = key.partition("[")
    file, *scopes = head.split("::")
    *parents, name = file.replace("/", ".").removesuffix(".py"), *scopes
    return ".".join(parents), name + bracket + parameters


def _suite(name: str, cases: Sequence[_Case]) -> Iterator[str]:
    counts = Counter(case.verdict.outcome for case in cases)
    seconds = sum(_seconds_of(case.verdict) for case in cases)
    yield (
        f'<testsuite name={_quote(name)} tests="{len(cases)}" failures="{counts["failed"]}" '
        f'errors="{counts["error"]}" skipped="{counts["skipped"] + counts["xfailed"]}" '
        f'time="{seconds:.3f}">\n'
    )
    for case in cases:
        start = (
            f"<testcase classname={_quote(case.classname)} name={_quote(case.name)} "
            f'time="{_seconds_of(case.verdict):.3f}"'
        )
        children = sorted(_children(case), key=lambda child: _ELEMENT_ORDER.index(child[0]))
        result = "".join(_element(*child) for child in children)
        yield f"{start}>{result}</testcase>\n" if result else f"{start}/>\n"
    yield "</testsuite>\n"


def _children(case: _Case) -> Iterator[tuple[str, str, str]]:
    """Yield the tag, attributes and body of each element in a case. A plain pass has none."""
    verdict = case.verdict
    if verdict.properties:
        pairs = (f"<property name={_quote(k)} value={_quote(v)}/>" for k, v in verdict.properties)
        yield "properties", "", "".join(pairs)
    for tag, output in (("system-out", verdict.stdout), ("system-err", verdict.stderr)):
        if output:
            yield tag, "", _text(output)
    if verdict.failed:
        tag = "failure" if verdict.outcome == "failed" else "error"
        yield tag, f"message={_quote(verdict.message)}", _text(verdict.details)
    elif verdict.outcome in ("skipped", "xfailed"):
        kind = "pytest.skip" if verdict.outcome == "skipped" else "pytest.xfail"
        yield "skipped", f'type="{kind}" message={_quote(verdict.message)}', _text(verdict.details)
        return
    for attempt in case.earlier_failures:
        yield _earlier_failure("rerun" if verdict.failed else "flaky", attempt)


def flake_element(failure: Attempt) -> str:
    """Return the element that records a failed attempt of a test that passed in the end."""
    return _element(*_earlier_failure("flaky", failure))


def _earlier_failure(prefix: str, attempt: Attempt) -> tuple[str, str, str]:
    exception = _EXCEPTION.match(attempt.message)
    kind = exception[0] if exception else attempt.outcome
    return (
        prefix + ("Failure" if attempt.outcome == "failed" else "Error"),
        f"message={_quote(attempt.message)} type={_quote(kind)}",
        f"<stackTrace>{_text(attempt.details)}</stackTrace>",
    )


def _element(tag: str, attributes: str, body: str) -> str:
    return f"<{f'{tag} {attributes}'.strip()}>{body}</{tag}>"


def _seconds_of(verdict: Attempt) -> float:
    return verdict.elapsed if is_possible(verdict.elapsed) else 0.0


def _text(text: str) -> str:
    return _UNSAFE_IN_TEXT.sub(_escape, text)


def _quote(text: str) -> str:
    return f'"{_UNSAFE_IN_ATTRIBUTE.sub(_escape, text)}"'


def _escape(match: re.Match[str]) -> str:
    # XML has no reference for an illegal character, so it is spelled out, as pytest does.
    return _REFERENCES.get(match[0]) or f"#x{ord(match[0]):02X}"
