"""Write test cases as JUnit XML, with earlier failures in the form that Surefire gives them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.model import Attempt, is_possible
from pytest_gpushard.support.files import replacing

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


class Case(NamedTuple):
    """Holds one test's verdict, and the failures that came before it."""

    verdict: Attempt
    earlier_failures: Sequence[Attempt] = ()


def write_junit(path: Path, suites: Iterable[tuple[str, Sequence[Case]]]) -> None:
    """Write a report of these suites, each given as its name and its cases."""
    with replacing(path) as file:
        file.write(b'<?xml version="1.0" encoding="utf-8"?>\n<testsuites name="pytest tests">\n')
        for name, cases in suites:
            file.writelines(line.encode() for line in _suite(name, cases))
        file.write(b"</testsuites>\n")


def flake_element(failure: Attempt) -> str:
    """Return the element that records a failed attempt of a test that passed in the end."""
    return _element(*_earlier_failure("flaky", failure))


def _suite(name: str, cases: Sequence[Case]) -> Iterator[str]:
    counts = Counter(case.verdict.outcome for case in cases)
    seconds = sum(_seconds_of(case.verdict) for case in cases)
    yield (
        f'<testsuite name={_quote(name)} tests="{len(cases)}" failures="{counts["failed"]}" '
        f'errors="{counts["error"]}" skipped="{counts["skipped"] + counts["xfailed"]}" '
        f'time="{seconds:.3f}">\n'
    )
    for case in cases:
        classname, test = _names_of(case.verdict.key)
        start = (
            f"<testcase classname={_quote(classname)} name={_quote(test)} "
            f'time="{_seconds_of(case.verdict):.3f}"'
        )
        children = sorted(_children(case), key=lambda child: _ELEMENT_ORDER.index(child[0]))
        result = "".join(_element(*child) for child in children)
        yield f"{start}>{result}</testcase>\n" if result else f"{start}/>\n"
    yield "</testsuite>\n"


def _names_of(key: str) -> tuple[str, str]:
    """Return the ``classname`` and ``name`` that pytest's own report gives this test or file."""
    head, bracket, parameters = key.partition("[")
    file, *scopes = head.split("::")
    *parents, name = file.replace("/", ".").removesuffix(".py"), *scopes
    return ".".join(parents), name + bracket + parameters


def _children(case: Case) -> Iterator[tuple[str, str, str]]:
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
