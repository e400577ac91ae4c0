"""Find one test in the history, and present its recent results."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.flaky.ranking import JobResult, RunResult, short_commit
from pytest_gpushard.history.schema import unpack_text
from pytest_gpushard.keys import split_key
from pytest_gpushard.support.paths import key_from_argument
from pytest_gpushard.support.text import one_line, plural

_WORDS: dict[RunResult, str] = {"pass": "passed", "flake": "flaky", "fail": "failed"}
_MOST_NAMED = 5


def find_test(test: str, keys: Collection[str], root: Path) -> str:
    """Return the one key that ``test`` names, in full or by its end, with or without parameters."""
    wanted = key_from_argument(test, root)
    if wanted in keys:
        return wanted
    endings = (f"/{wanted}", f"::{wanted}")
    found = sorted(
        key
        for key in keys
        if f"/{key}".endswith(endings)
        or f"/{key.partition('[')[0]}".endswith(endings)
        or key.startswith(f"{wanted}::")
    )
    if len(found) == 1:
        return found[0]
    if found:
        raise GpushardError(
            f"{test} names {plural(len(found), 'test')}. "
            f"Give one, such as: {', '.join(found[:_MOST_NAMED])}"
        )
    file = split_key(wanted)[0]
    close = get_close_matches(wanted, [key for key in keys if key.startswith(f"{file}::")], n=1)
    fix = f"Did you mean {close[0]}?" if close else "Give its node id, as the merge prints it."
    raise GpushardError(f"the history has no test {test}. {fix}")


def results_lines(key: str, results: Sequence[JobResult], limit: int) -> Iterator[str]:
    """Yield a table for each config, with a row for each of its latest jobs."""
    yield one_line(key)
    if not results:
        yield "It has neither passed nor failed in the history. It may always have been skipped."
    for config, own in _by_config(results).items():
        counts = Counter(each.result for each in own)
        tally = ", ".join(f"{counts[each]:,} {_WORDS[each]}" for each in _WORDS if counts[each])
        yield ""
        yield one_line(f"{config}: {plural(len(own), 'job')}, {tally}")
        rows = [("started (UTC)", "commit", "branch", "result", ""), *map(_row, own[:limit])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
        if len(own) > limit:
            yield f"  and {len(own) - limit:,} more; raise --top to see them"


def results_data(key: str, results: Sequence[JobResult], limit: int) -> dict[str, Any]:
    """Return the latest results as the data that ``--json`` prints."""
    configs = {name: list(map(_data, own[:limit])) for name, own in _by_config(results).items()}
    return {"test": key, "results": configs}


def _by_config(results: Sequence[JobResult]) -> dict[str, list[JobResult]]:
    """Return each config's results, the newest first."""
    found = defaultdict(list)
    for each in reversed(results):
        found[unpack_text(each.job.config)].append(each)
    return dict(sorted(found.items()))


def _row(each: JobResult) -> tuple[str, ...]:
    job, note = each.job, each.message
    if each.failures and (attempts := each.failures + each.passes) > 1:
        note = f"failed {each.failures:,} of {attempts:,} attempts, first with: {note}"
    commit, branch = short_commit(unpack_text(job.commit_id)), unpack_text(job.branch)
    cells = (_date(job.started), commit or "-", branch or "-", _WORDS[each.result], note)
    return tuple(map(one_line, cells))


def _date(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M", time.gmtime(seconds))
    except (OverflowError, OSError, ValueError):  # A receipt may hold any number.
        return "-"


def _data(each: JobResult) -> dict[str, Any]:
    return {
        "started": each.job.started,
        "commit": unpack_text(each.job.commit_id),
        "branch": unpack_text(each.job.branch),
        "run": unpack_text(each.job.run),
        "result": _WORDS[each.result],
        "failures": each.failures,
        "passes": each.passes,
        "message": each.message,
    }
