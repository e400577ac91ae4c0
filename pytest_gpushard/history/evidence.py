"""Collect what triage needs to know."""

from pytest_gpushard.flakes.evidence import Evidence, ListedRun, Sighting
from pytest_gpushard.history.failures import flaky_failures, read_jobs
from pytest_gpushard.history.schema import StoredText, unpack_text
from pytest_gpushard.history.store import History


def gather(history: History, *, since: float) -> Evidence:
    """The evidence of the jobs that started at ``since`` or later."""
    database, keys = history.database, history.keys_by_id()
    jobs = read_jobs(database)
    sightings = [
        Sighting(keys[test], unpack_text(job.config), job.started, unpack_text(job.branch))
        for job, test, *_ in flaky_failures(database, jobs, since)
    ]
    listed_runs: list[ListedRun] = []
    last_listed: dict[str, float] = {}
    skipped: set[str] = set()
    suites: dict[StoredText, set[int]] = {}
    for job in jobs:
        if job.started < since:
            continue
        is_normal = job.mode == "normal"
        for test, passes, failures, victims in database.execute(
            "SELECT test, sum(outcome = 0), sum(outcome >= 4 AND NOT victim), sum(victim) "
            "FROM attempts INDEXED BY listed WHERE receipt = ? AND listed GROUP BY test",
            [job.id],
        ):
            last_listed[keys[test]] = job.started
            # With no verdict, only a nightly run can show that the test skips itself.
            if passes or failures or not (is_normal or victims):
                listed_runs.append(ListedRun(keys[test], job.started, passes, failures))
        if is_normal:
            rows = database.execute(
                "SELECT test, outcome = 1 FROM attempts WHERE receipt = ?", [job.id]
            ).fetchall()
            suites.setdefault(job.config, set()).update(test for test, _ in rows)
            skipped.update(keys[test] for test, is_skipped in rows if is_skipped)
    sizes = {unpack_text(config): len(tests) for config, tests in suites.items()}
    return Evidence(sightings, listed_runs, last_listed, skipped, sizes)
