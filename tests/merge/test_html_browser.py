"""The report in a real browser."""

import os
from dataclasses import replace

import pytest

from pytest_gpushard.model import (
    GROWTH,
    MEASUREMENTS,
    Attempt,
    FileRecord,
    Group,
    Growth,
    Header,
    ListedTest,
    Measurement,
    Origin,
    PlanRecord,
    WorkerRecord,
)
from tests.chromium import DESKTOP, PHONE, Chromium, find_chromium
from tests.merge.test_html import merged_page, page_of, receipt_of

HOSTILE = "</script></title></pre><!--\"'><img src=x.png onerror=document.title=1>{{7*7}}"
LONG_ID = "t.py::test_flash_attention_backward[bfloat16-causal-seqlen4096-heads32]"
LONG_TRACEBACK = (
    "    frame()\n" * 200 + "E   AssertionError: \nE   Mismatched: 3\n" + "output\n" * 200
)
EITHER_SCREEN = pytest.mark.parametrize("screen", [DESKTOP, PHONE], ids=["desktop", "phone"])


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not find_chromium():
        if os.environ.get("REQUIRE_TEST_TOOLS"):
            pytest.fail("REQUIRE_TEST_TOOLS is set, and Chromium is not on PATH: see .ci/run")
        pytest.skip("Chromium is not on PATH")
    with Chromium(tmp_path_factory.mktemp("profile")) as chromium:
        yield chromium


@pytest.fixture
def report(tmp_path):
    attempts = [Attempt(f"t.py::test_add[{n}]", "passed", n, 1) for n in range(120)]
    attempts += [Attempt(f"t.py::test_{name}", "failed", 120, 2) for name in ("dot", "scan")]
    path = tmp_path / "report.html"
    path.write_text(page_of(receipt_of(attempts)), encoding="utf-8")
    return path


@pytest.fixture
def show(browser, tmp_path):
    """Open the report of some receipts."""

    def show(*receipts, screen=DESKTOP):
        path = tmp_path / "report.html"
        path.write_text(page_of(*receipts), encoding="utf-8")
        browser.open(path, screen=screen)

    return show


def shard_of(number, total, attempts):
    return receipt_of(attempts, Header(f"r{number}", 0.0, number, Group(num_shards=total)))


def red_run():
    """On gw0 a slow pass, then a flake. On gw1 two failures, of which the last is a quick crash."""
    failure = Attempt(LONG_ID, "failed", 0, 30, worker="gw1", details=LONG_TRACEBACK)
    failure = failure._replace(message="AssertionError: Mismatched: 3")
    flake = failure._replace(key="t.py::test_flaky", started=60, worker="gw0", final=False)
    return receipt_of(
        [
            Attempt("t.py::test_slow", "passed", 0, 60, worker="gw0"),
            flake,
            Attempt(flake.key, "passed", 90, 10, worker="gw0", number=2),
            failure,
            Attempt("t.py::test_before", "passed", 30, 20, worker="gw1"),
            Attempt("t.py::test_crash", "failed", 50, 0.01, worker="gw1", cause="crash"),
        ]
    )


def search(browser, query):
    browser.press("Escape")
    browser.evaluate("document.getElementById('search').focus()")
    browser.call("Input.insertText", text=query)
    return browser.texts("#rows code")


def is_within(inner, outer):
    return outer.top <= inner.top and inner.bottom <= outer.bottom


def test_it_opens_with_no_error_and_no_other_request(browser, report):
    browser.open(report)
    assert browser.texts("h1") == ["Failed 2 of 122 tests failed"]
    requests = browser.reported("Network.requestWillBeSent")
    urls = [each["request"]["url"] for each in requests]
    assert [url for url in urls if not url.startswith("data:")] == [report.as_uri()]
    assert browser.reported("Log.entryAdded") + browser.reported("Runtime.exceptionThrown") == []


def test_the_policy_refuses_to_load_anything(browser, report):
    browser.open(report)
    refused = browser.evaluate(
        """new Promise((done) => {
            document.onsecuritypolicyviolation = (event) => done(event.effectiveDirective);
            fetch("data:,").then(() => done("nothing"), () => {});
        })"""
    )
    assert refused == "connect-src"


def test_search_by_keyboard(browser, report):
    browser.open(report)
    browser.press(*"/FAILED dot")
    assert browser.texts("#rows code") == ["t.py::test_dot"]
    assert browser.texts("#matches") == ["1 of 122"]
    browser.press("Escape", *"scan")
    assert browser.texts("#failures summary code") == ["t.py::test_scan"]
    browser.press("Escape", *"add[119")
    assert browser.texts("#rows code") == ["t.py::test_add[119]"]
    assert browser.texts("#failures") == []


def test_every_test_can_be_paged_to(browser, report):
    browser.open(report)
    browser.evaluate("document.getElementById('more').focus()")
    browser.press("Enter", "Enter")
    assert len(set(browser.texts("#rows code"))) == 122
    assert browser.texts("#more") == []


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_theme_follows_the_system_until_switched(browser, report, theme):
    is_dark = "getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] < 128"
    browser.open(report, theme)
    assert browser.evaluate(is_dark) == (theme == "dark")
    browser.press("/", "Tab", "Enter")
    assert browser.evaluate(is_dark) == (theme != "dark")


def test_hostile_text_stays_text(browser, tmp_path):
    key = f"t.py::test[{HOSTILE}]"
    failure = Attempt(key, "failed", 0, 1, worker=HOSTILE, message=HOSTILE, details=HOSTILE)
    attempts = [
        failure._replace(
            phase=HOSTILE,
            attachments=GROWTH.holding(Growth(HOSTILE, HOSTILE, (1,), "leak"))
            | MEASUREMENTS.holding(Measurement(1.0, 0.0, 1, device=HOSTILE, name=HOSTILE)),
        ),
        failure._replace(key=f"{key}2", final=False),
        Attempt(f"{key}2", "passed", number=2),
    ]
    listed = [ListedTest(HOSTILE, reason=HOSTILE, issue="javascript:void(0)", added=HOSTILE)]
    header = Header("a", 0.0, origin=Origin(branch=HOSTILE), device=HOSTILE)
    other = replace(header, id="b", group=Group(config=HOSTILE))
    page = page_of(receipt_of(attempts, header, listed=listed), receipt_of(attempts, other))
    (tmp_path / "report.html").write_text(page, encoding="utf-8")
    browser.open(tmp_path / "report.html")
    assert browser.evaluate("document.querySelectorAll('img, a:not([href^=\"#\"])').length") == 0
    assert set(browser.texts("#rows code")) == {key, f"{key}2"}
    for name in ("failures", "flaky", "leaks", "benchmarks", "disabled"):
        assert HOSTILE in browser.texts(f"#{name} code")[0]


def test_a_real_run_shows_each_error_whole_plain_and_once(browser, suite, gpushard):
    suite.write(
        "test_a.py",
        """
        import itertools
        calls = itertools.count()
        def test_flaky():
            if not next(calls):
                raise AssertionError("\\nNot equal to tolerance\\n x: array([1.5])")
        def test_broken():
            print("\\x1b[32m" + "launched".upper())
            assert [1, 2] == [1, 3]
        """,
    )
    suite.run("--gpushard", "--reruns=1", "--color=yes")
    merged_page(suite, gpushard, 1)
    browser.open(suite.path / "out" / "report.html")
    [traceback] = browser.texts("#failures pre")
    assert traceback.count("LAUNCHED") == 1
    assert "\x1b" not in traceback
    assert browser.texts("#flaky .reason") == ["AssertionError: Not equal to tolerance"]
    browser.tap("#flaky summary")
    assert "x: array([1.5])" in browser.texts("#flaky mark")[0]
    (alone,) = browser.texts("#flaky .command code")  # Nothing ran before it.
    assert "test_a.py::test_flaky" in alone
    page = (suite.path / "out" / "report.html").read_text(encoding="utf-8")
    assert "--gpushard-replay-until=test_a.py::test_broken" in page
    assert f"download {suite.receipt_paths()[0].name}" in page


def test_the_colour_codes_of_an_old_receipt_are_left_out(browser, show):
    red = "\x1b[1m\x1b[31mwrong\x1b[39;49;00m sum"
    failure = Attempt("t.py::a", "failed", message=red, details=f"E   {red}")
    retried = failure._replace(final=False, message=f"{red} at first")
    flake = [retried._replace(key="t.py::b"), Attempt("t.py::b", "passed")]
    show(receipt_of([retried, failure, *flake, retried._replace(cause="teardown")]))
    assert browser.texts("#failures mark") == ["E   wrong sum"]
    assert "It first failed with: wrong sum at first" in browser.texts("#failures summary")[0]
    assert "[31m" not in browser.texts("body")[0]


def test_a_flake_of_an_earlier_job_is_replayed_from_that_receipt(browser, show):
    attempts = [Attempt("t.py::b", "passed"), Attempt("t.py::a", "failed")]
    first = replace(receipt_of(attempts), source="first.jsonl")
    show(first, receipt_of([Attempt("t.py::a", "passed", 9)], Header("b", 9.0)))
    browser.tap("#flaky summary")
    assert "--gpushard-replay=first.jsonl" in browser.texts("#flaky .command code")[0]


@EITHER_SCREEN
def test_a_long_traceback_opens_at_its_error(browser, show, screen):
    show(red_run(), screen=screen)
    browser.tap("#flaky summary")
    for part in ("#failures", "#flaky"):
        assert is_within(browser.box(f"{part} mark"), browser.box(f"{part} pre"))


@EITHER_SCREEN
def test_the_first_screen_names_the_failures_and_leads_to_them(browser, show, screen):
    show(red_run(), screen=screen)
    assert browser.texts("header code") == [LONG_ID, "t.py::test_crash"]
    assert browser.box(".culprits").bottom < screen[1]
    search(browser, "slow")
    browser.tap(".culprits li:last-child a")
    assert 0 < browser.box("#failure-2").top < screen[1]
    assert "t.py::test_crash" in browser.texts("#failure-2 .command code")[0]


def test_a_missing_shard_hides_neither_failures_nor_its_tests(browser, show):
    files = [
        FileRecord("t.py", owned=("test_bad",), others=("test_good", "test_unrun")),
        FileRecord("sub/test_far.py", "foreign"),
    ]
    first = replace(shard_of(1, 3, [Attempt("t.py::test_bad", "failed")]), files=files)
    files = [files[0]._replace(owned=("test_good",), others=("test_bad", "test_unrun")), files[1]]
    show(first, replace(shard_of(2, 3, [Attempt("t.py::test_good", "passed")]), files=files))
    figures = dict(zip(browser.texts("dt"), browser.texts("dd"), strict=True))
    assert (figures["shards"], figures["tests ran"], figures["failed"]) == ("2 of 3", "2", "1")
    assert browser.texts("header code") == ["t.py::test_bad"]
    search(browser, "test_unrun")
    assert browser.texts("#rows td") == ["t.py::test_unrun", "not run", "shard 3", ""]
    assert search(browser, "sub/test_far.py::test_any[1]") == ["sub/test_far.py"]
    assert search(browser, "not run") == ["t.py::test_unrun", "sub/test_far.py"]
    assert browser.texts("#matches") == ["1 of 3, and 1 file not run"]
    assert browser.texts(".problem summary") == ["1 test and 1 file"]
    assert "No receipt names the tests of 1 file" in browser.texts("#tests .note")[0]


def test_a_test_that_a_stopped_shard_left_is_found(browser, show):
    files = [FileRecord("t.py", owned=("a", "test_left"))]
    show(replace(receipt_of([Attempt("t.py::a", "passed")]), files=files, closing=None))
    search(browser, "left")
    assert browser.texts("#rows td") == ["t.py::test_left", "not run", "shard 1", ""]


def test_the_arrow_keys_name_each_bar(browser, show):
    show(red_run())
    browser.press("/", "Tab", "Tab")
    named = browser.texts("#readout")
    for key in ("Right", "Right", "Right", "Down", "Left", "Up"):
        browser.press(f"Arrow{key}")
        named += browser.texts("#readout")
    assert named == [
        "t.py::test_slow: passed in 1m00s",
        "t.py::test_flaky: failed in 30.0s",
        *["t.py::test_flaky: passed in 10.0s, try 2"] * 2,
        "t.py::test_crash: failed in 0.01s (crash)",
        "t.py::test_before: passed in 20.0s",
        "t.py::test_slow: passed in 1m00s",
    ]
    browser.press("Tab")
    assert browser.texts("#readout") == [""]


def test_a_tap_names_a_bar_even_if_it_just_misses_a_quick_crash(browser, show):
    show(red_run(), screen=PHONE)
    browser.tap(".job rect.parallel")
    assert browser.texts("#readout") == ["t.py::test_slow: passed in 1m00s"]
    assert browser.box("#readout").bottom < PHONE[1]
    browser.tap(".job rect.failed:last-of-type", right_by=-5)
    assert browser.texts("#readout") == ["t.py::test_crash: failed in 0.01s (crash)"]


def test_bars_have_labels_where_they_are_wide_enough(browser, show):
    wide = ["slow", "flaky", "flaky", "before", LONG_ID.partition("test_")[2]]
    show(red_run())
    assert browser.texts(".lane p") == wide
    show(red_run(), screen=PHONE)
    browser.scroll_to(".job")
    assert browser.texts(".lane p").count("flaky") == 1


@EITHER_SCREEN
def test_the_restart_mark_leaves_a_quick_crash_visible(browser, show, screen):
    show(red_run(), screen=screen)
    browser.scroll_to(".job")
    crash, mark = browser.box(".job rect.failed:last-of-type"), browser.box("circle.restart")
    assert crash.right + 2 < mark.left < crash.right + 12


def test_on_a_phone_nothing_lies_off_screen(browser, show):
    workers = [WorkerRecord(f"gw{n}", 754, 9999, 3000, 754, "regression", True) for n in range(5)]
    first = replace(red_run(), workers=workers)
    show(first, replace(first, header=Header("b", 1.0)), screen=PHONE)
    assert len(browser.texts(".workers tbody tr")) == 12
    assert browser.texts("#rows td")[2].startswith("shard 1")
    too_wide = """[...document.querySelectorAll("html, .card")]
        .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.textContent)"""
    assert browser.evaluate(too_wide) == []


def test_a_search_for_a_shard_finds_only_that_shard(browser, show):
    show(*(shard_of(n, 12, [Attempt(f"t.py::a[1-{n}]", "failed")]) for n in (1, 2, 12)))
    for query in ("shard 1", "Shard 1/12", "failed shard 1 a["):
        assert search(browser, query) == ["t.py::a[1-1]"]
        assert browser.texts("#failures summary code") == ["t.py::a[1-1]"]


def test_a_search_for_failed_finds_every_failure_and_nothing_else(browser, show):
    outcomes = {"t.py::a": "failed", "t.py::b": "error", "t.py::c": "xfailed"}
    show(receipt_of([Attempt(key, outcome) for key, outcome in outcomes.items()]))
    assert search(browser, "failed") == ["t.py::a", "t.py::b"]
    assert browser.texts("#failures summary code") == ["t.py::a", "t.py::b"]


def test_the_time_of_a_test_includes_its_failed_attempts(browser, show):
    show(red_run())
    assert browser.texts("#rows code")[1] == "t.py::test_flaky"
    assert browser.texts("#rows .number")[:2] == ["60.00s", "40.00s in 2 tries"]


def test_a_shard_opens_to_show_its_workers(browser, show):
    workers = [WorkerRecord(f"gw{number}", 1, 11, 4, 2, forked=True) for number in range(20)]
    attempts = [Attempt("t.py::a", "passed", 4, 4, worker="gw0")]
    show(receipt_of(attempts, workers=workers), screen=PHONE)
    total = ["Shard 1", "20.0s", "40.0s", "4.00s", "2m16s", "1.00s", "20 of 20"]
    assert browser.texts(".workers tbody td") == total
    browser.tap(".workers summary")
    first = ["gw0", "1.00s", "2.00s", "4.00s", "3.00s", "1.00s", "yes"]
    assert browser.texts(".workers tbody tr:nth-child(2) td") == first
    assert browser.evaluate("document.documentElement.scrollWidth") <= PHONE[0]


def test_a_resumed_run_says_what_it_reused_and_counts_every_attempt(browser, show):
    failure = Attempt("t.py::again", "failed", 1, 4)
    first = receipt_of([Attempt("t.py::kept", "passed", 0, 1), failure])
    retried = [
        failure._replace(started=10, elapsed=1, final=False),
        Attempt(failure.key, "passed", 11, 1, number=2),
        Attempt("t.py::late", "passed", 12, 0.5),
    ]
    second = replace(
        receipt_of(retried, Header("b", 10.0)),
        plan=PlanRecord("p", resumes=("a",)),
        files=[FileRecord("t.py", owned=("kept", "again", "late"), reused=("kept",))],
    )
    show(first, second)
    figures = dict(zip(browser.texts("dt"), browser.texts("dd"), strict=True))
    assert (figures["reused"], figures["ran again"]) == ("1", "1")
    assert figures["longest shard, in 2 attempts"] == "7.50s"
    assert browser.texts(".job h3 .tag") == ["attempt 1", "attempt 2"]
    assert browser.texts("#rows .number") == ["6.00s in 3 tries", "1.00s", "0.50s"]
    origins = ["ran again in attempt 2", "reused from attempt 1", ""]
    assert browser.texts("#rows td:nth-child(3) small") == origins
    assert search(browser, "reused") == ["t.py::kept"]
    assert search(browser, "ran again") == ["t.py::again"]


def test_a_link_to_a_failure_opens_it(browser, report):
    browser.open(report)
    assert browser.texts("#failure-2 .command code") == []
    browser.press(*"/dot")
    browser.evaluate("new Promise((done) => { onhashchange = done; location.hash = 'failure-2' })")
    assert "test_scan" in browser.texts("#failure-2 .command code")[0]
    browser.events.clear()
    browser.call("Page.reload")
    browser.wait_for_load()
    assert "test_scan" in browser.texts("#failure-2 .command code")[0]
    assert 0 < browser.box("#failure-2").top < DESKTOP[1]


def test_counts_follow_the_search(browser, show):
    show(red_run())
    search(browser, "crash")
    assert browser.texts("h2 .count") == ["1 of 2", "1 of 5"]
    browser.press("Escape")
    assert browser.texts("#failures .count") == ["2"]


def test_a_leak_shows_its_holder_and_links_to_its_failure(browser, suite, gpushard):
    suite.write(
        "test_a.py",
        """
        RESULTS = []
        def test_broken(): assert False
        def test_keeps(): RESULTS.append(bytearray(8 << 20))
        """,
    )
    suite.run("--gpushard-mode=mem-leak-check", isolated=True)
    merged_page(suite, gpushard, 1)
    browser.open(suite.path / "out" / "report.html")
    [leaked] = browser.texts("#leaks small")
    assert "held by test_a.RESULTS[" in leaked
    browser.tap("#leaks a")
    assert leaked in browser.texts("#failure-2 pre")[0]
