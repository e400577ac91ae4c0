"""What ``gpushard merge --html`` writes, and the figures behind it."""

import re
import shlex
from dataclasses import replace
from datetime import date
from html import unescape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.keys import Globs, split_key
from pytest_gpushard.merge.reports.page import (
    MOST_ROWS,
    Background,
    forecasts,
    render_page,
    search_rows,
    split_at_error,
)
from pytest_gpushard.merge.reports.timeline import timeline_of, worker_times
from pytest_gpushard.merge.verify import verify
from pytest_gpushard.model import (
    GROWTH,
    MEASUREMENTS,
    Attempt,
    Closing,
    FileRecord,
    Growth,
    Header,
    ListedTest,
    Measurement,
    PlanRecord,
    Receipt,
    WorkerRecord,
)

TODAY = date(2026, 3, 1)
HEADER = Header("a", 0.0)


def receipt_of(attempts, header=HEADER, **fields):
    """The receipt of a shard that ran these attempts of tests in ``t.py``."""
    owned = tuple(split_key(each.key)[1] for each in attempts if each.final)
    end = max(each.started + each.elapsed for each in attempts)
    closing = Closing("finished", int(any(each.fails_the_job for each in attempts)), end)
    files = [FileRecord("t.py", owned=owned)]
    return Receipt(header, PlanRecord("p"), files, attempts, closing, "a.jsonl", **fields)


def page_of(*receipts, **background):
    return render_page(verify(receipts), Background(TODAY, **background))


def section(page, name):
    return unescape(page.partition(f'<section id="{name}"')[2].partition("</section>")[0])


def merged_page(suite, gpushard, exit_code):
    assert gpushard("merge", "--html", "out/report.html").exit_code == exit_code
    return (suite.path / "out" / "report.html").read_text(encoding="utf-8")


def test_failures_come_with_commands_and_flakes_with_their_history(suite, gpushard):
    suite.write(
        "test_a.py",
        """
        import os, itertools
        calls = itertools.count()
        def test_flaky(): assert next(calls) or not os.path.exists("trouble")
        def test_broken(): assert not os.path.exists("trouble"), "wrong sum"
        """,
    )
    suite.run("--gpushard", isolated=True)
    assert "<strong>Passed</strong> 2 tests ran exactly once" in merged_page(suite, gpushard, 0)
    suite.write("trouble", "")
    suite.run("--gpushard", "--reruns=1", isolated=True)
    page = merged_page(suite, gpushard, 1)
    assert "<strong>Failed</strong> 1 of 2 tests failed" in page
    failures = section(page, "failures")
    assert "wrong sum" in failures
    assert "<code>pytest test_a.py::test_broken --gpushard" in failures
    assert "--gpushard-replay-until=test_a.py::test_broken" in failures
    assert 'aria-label="pass, flake"' in section(page, "flaky")


def test_running_a_test_alone_leaves_the_next_merge_as_it_was(suite, gpushard):
    suite.write("test_a.py", "def test_good(): pass\ndef test_bad(): assert False")
    suite.write("test_b.py", "import no_such_module")
    suite.run("--gpushard", "--continue-on-collection-errors")
    before = gpushard("merge").output
    commands = re.findall("Alone</span> <code>(.*?)</code>", merged_page(suite, gpushard, 1))
    assert len(commands) == 2
    for command in commands:
        assert suite.run(*shlex.split(unescape(command))[1:]).ret in (1, 2)
    assert gpushard("merge").output == before


def test_a_missing_shard_is_shown_and_nothing_is_forecast(suite, gpushard):
    suite.files(2, 2)
    suite.run("--shard=1/2")
    page = merged_page(suite, gpushard, 3)
    assert "<strong>Incomplete</strong>" in page
    assert 'Shard 2 <span class="tag bad">no receipt' in page
    assert "This needs the times of a complete run" in page


def test_what_lf_ran_again_is_counted_once(suite, gpushard):
    suite.write("test_a.py", "def test_good(): pass\ndef test_bad(): assert False")
    suite.run("--gpushard")
    suite.run("--gpushard", "--lf")
    assert "<dt>tests ran</dt><dd>2</dd>" in merged_page(suite, gpushard, 1)


def test_a_file_that_cannot_be_collected_says_why(suite, gpushard):
    suite.write("test_a.py", "import no_such_kernels")
    suite.run("--gpushard")
    failures = section(merged_page(suite, gpushard, 1), "failures")
    assert "could not be collected: ModuleNotFoundError: No module named 'no_such" in failures
    assert "As it ran" not in failures


@pytest.mark.parametrize(
    ("text", "message", "error"),
    [
        (
            "E   KeyError: 1\n\nE   OSError: 2\nE\nE   3\nEnd",
            "OSError: 2",
            "E   OSError: 2\nE\nE   3",
        ),
        ("E   KeyError: 1\n\nE   OSError: in teardown", "KeyError: 1", "E   KeyError: 1"),
        ("Traceback:\n  assert x\nKeyError: 1\n--- out ---", "KeyError: 1", "KeyError: 1"),
        ("gw0 crashed\nIt had failed:\nE   KeyError: 1", "gw0 crashed", "gw0 crashed"),
        ("E   KeyError: 1\n\nE   OSError: 2", "", "E   OSError: 2"),
        ("free text", "other", ""),
    ],
)
def test_the_error_is_found_in_its_traceback(text, message, error):
    parts = split_at_error(text, message)
    assert (parts.error, "".join(parts)) == (error, text)


def test_a_merge_of_nothing_still_gives_a_page(suite, gpushard):
    assert "found no receipt" in merged_page(suite, gpushard, 3)


def test_the_timeline_shows_phases_retries_restarts_and_idle_time():
    attempts = [
        Attempt("t.py::a", "failed", 1, 2, worker="gw0", final=False, cause="crash"),
        Attempt("t.py::b", "passed", 1, 3, worker="gw1"),
        Attempt("t.py::a", "passed", 5, 1, worker="gw2", number=2),
        Attempt("t.py::c", "passed", 8, 2, worker="gw3", phase="serial"),
    ]
    [job] = timeline_of(verify([receipt_of(attempts)]).groups[0], 1000).jobs
    bars = [(bar.kind, bar.start, bar.seconds) for lane in job.lanes for bar in lane.bars]
    assert bars == [("retry", 1, 2), ("parallel", 1, 3), ("parallel", 5, 1), ("serial", 8, 2)]
    assert (job.idle, job.retries, job.restarts) == (4, 1, 1)


def test_a_lane_lasts_only_as_long_as_its_worker():
    attempts = [
        Attempt("t.py::a", "passed", 4, 2, worker="gw0"),
        Attempt("t.py::b", "failed", 5, 1, worker="gw1", cause="crash"),
        Attempt("t.py::c", "passed", 8, 12, worker="gw2"),
    ]
    receipt = receipt_of(attempts, workers=[WorkerRecord("gw0", 1, 7, 4, 2)])
    [job] = timeline_of(verify([receipt]).groups[0], 1000).jobs
    assert [[(bar.kind, bar.start, bar.seconds) for bar in lane.life] for lane in job.lanes] == [
        [("startup", 1, 1), ("imports", 2, 2), ("idle", 4, 3)],
        [("idle", 5, 1)],
        [("idle", 8, 12)],
    ]


def test_two_tests_with_one_id_keep_their_own_times():
    attempts = [Attempt("t.py::a", "passed", 0, 3), Attempt("t.py::a", "passed", 3, 1)]
    rows = search_rows([("", verify([receipt_of(attempts)]).groups[0])])
    assert [(row.seconds, row.tries) for row in rows] == [(3, 1), (1, 1)]


@given(st.lists(st.tuples(st.floats(0, 100), st.booleans()), min_size=1, max_size=60))
def test_shared_bars_are_few_and_hide_no_failure(tests):
    attempts, now = [], 0.0
    for number, (seconds, failed) in enumerate(tests):
        attempts.append(Attempt(f"t.py::t{number}", "failed" if failed else "passed", now, seconds))
        now += seconds
    [lane] = timeline_of(verify([receipt_of(attempts)]).groups[0], 4).jobs[0].lanes
    assert len(lane.bars) <= 2 * (4 + 1)
    red = [bar for bar in lane.bars if bar.kind == "failed"]
    for each in (each for each in attempts if each.failed):
        assert any(bar.start <= each.started <= bar.start + bar.seconds + 1e-9 for bar in red)


def times_of(workers, attempts=(), most_rows=100):
    receipt = receipt_of([Attempt("t.py::other", "passed"), *attempts], workers=workers)
    return worker_times(verify([receipt]).groups[0], most_rows)


def test_a_workers_life_is_split_and_its_shard_adds_up():
    attempts = [
        Attempt("t.py::a", "failed", 6, 2, worker="gw2", final=False),
        Attempt("t.py::a", "passed", 8, 4, worker="gw2", number=2),
    ]
    never_ready = WorkerRecord("gw10", 3, 8, import_seconds=4)
    [shard] = times_of([never_ready, WorkerRecord("gw2", 2, 20, 6, 3, forked=True)], attempts)
    assert [row[:5] for row in (shard.total, *shard.rows)] == [
        ("Shard 1", 2, (2, 7, 6, 8), 1, 2),
        ("gw2", 2, (1, 3, 6, 8), 1, 1),
        ("gw10", 3, (1, 4, 0, 0), 0, 1),
    ]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ((0, 9, 1e18, 1e18), [(0, 9, 0, 0)]),
        ((0, 9, -1e18, -5), [(0, 0, 0, 9)]),
        ((9, 0), []),
        ((0, 1e18), []),
        ((1e18, 1e18), []),
    ],
)
def test_a_broken_clock_gives_no_impossible_worker(times, expected):
    assert [each.total.seconds for each in times_of([WorkerRecord("gw0", *times)])] == expected


@pytest.mark.parametrize(
    ("most_rows", "names"), [(3, ["gw1998", "gw1999", "1,998 others"]), (1, [])]
)
def test_short_lived_workers_share_a_row_and_still_count(most_rows, names):
    workers = [WorkerRecord(f"gw{number}", 0, number) for number in range(2000)]
    [shard] = times_of(workers, most_rows=most_rows)
    assert [row.name for row in shard.rows] == names
    assert (shard.total.workers, shard.total.seconds.startup) == (2000, sum(range(2000)))


def test_the_table_of_workers_needs_their_records_and_keeps_names_as_text():
    attempts = [Attempt("t.py::a", "passed")]
    assert "time went" not in page_of(receipt_of(attempts))
    page = page_of(receipt_of(attempts, workers=[WorkerRecord("<q>", 0, 1, phase="<s>")]))
    assert '<td>&lt;q&gt; <span class="tag ">&lt;s&gt;</span>' in page


def test_forecasts_charge_start_up_to_every_shard_and_keep_files_together():
    attempts = [Attempt(f"t.py::t{n}", "passed", 30 + 60 * n, 60) for n in range(4)]
    [group] = verify([receipt_of(attempts)]).groups
    found = [
        (each.shards, each.wall_seconds, each.gpu_minutes) for each in forecasts(group, Globs())
    ]
    assert found == [(1, 270, 4.5), (2, 150, 5), (4, 90, 6)]
    assert {each.wall_seconds for each in forecasts(group, Globs(["t.py"]))} == {270}


def test_disabled_entries_come_oldest_first():
    listed = [
        ListedTest("undated"),
        ListedTest("young", added="2026-02-28"),
        ListedTest("old", added="2025-03-01", issue="https://example.org/1"),
    ]
    page = page_of(receipt_of([Attempt("t.py::a", "passed")], listed=listed))
    text = section(page, "disabled")
    assert text.index("365 days") < text.index("1 day<") < text.index("undated")
    assert 'href="https://example.org/1"' in text


def test_new_leaks_are_marked_and_regressions_come_first():
    same = Measurement(1.0, 0.0, 9, name="steady", baseline=1.0, comparison="same")
    slower = replace(same, name="worse", median=1.5, comparison="slower")
    growth = (Growth("torch", "cuda:0", (2**20,), "leak"),)
    attempt = Attempt(
        "t.py::a",
        "failed",
        attachments=GROWTH.holding(*growth) | MEASUREMENTS.holding(same, slower),
    )
    verdict = verify([receipt_of([attempt])])
    marked = replace(verdict, groups=[replace(verdict.groups[0], new_leaks={"t.py::a"})])
    page = render_page(marked, Background(TODAY))
    assert ">new<" in section(page, "leaks")
    assert "MiB a run (torch, cuda:0)" in section(page, "leaks")
    benchmarks = section(page, "benchmarks")
    assert benchmarks.index("SLOWER: +50.0%") < benchmarks.index("steady")


def test_a_long_section_says_that_it_is_cut():
    attempts = [Attempt(f"t.py::t{n}", "failed") for n in range(MOST_ROWS + 1)]
    failures = section(page_of(receipt_of(attempts)), "failures")
    assert failures.count("<details") == MOST_ROWS
    assert f"the first {MOST_ROWS}" in failures


@pytest.mark.parametrize("started", [-1e18, 1e18])
def test_a_broken_clock_costs_only_its_bar(started):
    attempts = [Attempt("t.py::a", "passed", started, 1), Attempt("t.py::b", "passed", 1, 1)]
    page = page_of(receipt_of(attempts))
    assert "<title>t.py::b: passed" in page
    assert "<title>t.py::a" not in page
