"""The report in a real browser."""

import os
from dataclasses import replace

import pytest

from pytest_gpushard.model import Attempt, Group, Growth, Header, ListedTest, Measurement, Origin
from tests.chromium import Chromium, find_chromium
from tests.test_html import page_of, receipt_of

HOSTILE = "</script></title></pre><!--\"'><img src=x.png onerror=document.title=1>{{7*7}}"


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
            growth=(Growth(HOSTILE, HOSTILE, (1,), "leak"),),
            measurements=(Measurement(1.0, 0.0, 1, device=HOSTILE, name=HOSTILE),),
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
