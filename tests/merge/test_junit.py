"""The merged JUnit report."""

import math
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.merge.reports.exports import export_junit
from pytest_gpushard.merge.table import Table
from pytest_gpushard.merge.verdict import GroupVerdict, Problem, Verdict
from pytest_gpushard.model import Attempt, FileRecord, Group, Header, Receipt, Shard


@pytest.fixture
def report(tmp_path):
    def write(*groups, problems=(), earlier=()):
        verdicts = []
        for receipts in filter(None, groups):
            group = receipts[0].header.group
            replaced = [each for each in earlier if each.header.group == group]
            verdicts.append(GroupVerdict(group, Table(list(map(Shard.of, receipts)), replaced), []))
        found = [Problem(kind, message, "Run it.") for kind, message in problems]
        export_junit(tmp_path / "merged.xml", Verdict(verdicts, [], found))
        return ElementTree.parse(tmp_path / "merged.xml").getroot()

    return write


def receipt(files=(), attempts=(), config="default"):
    return Receipt(Header("id", 0.0, 2, Group(config, num_shards=2)), None, files, attempts)


def results(root):
    return [(case.get("name"), *(each.tag for each in case)) for case in root.iter("testcase")]


def test_cases_and_counts_match_pytests_own_report(pytester, report):
    file = "unit/test_a.py"
    source = """
        import pytest
        class TestOuter:
            class TestInner:
                @pytest.mark.parametrize("x", ["a::b/c.py"])
                def test_ok(self, x): pass
        def test_fail(): assert False
        def test_error(missing): pass
        def test_skip(): pytest.skip("no GPU")
        def test_xfail(): pytest.xfail("known")
        @pytest.mark.xfail
        def test_xpass(): pass
    """
    skipped = "import pytest; pytest.skip(allow_module_level=True)"
    pytester.makepyfile(**{"unit/test_a": source, "unit/test_b": skipped, "unit/test_c": "1 / 0"})
    pytester.runpytest("-pno:randomly", "--junitxml=own.xml", "--continue-on-collection-errors")
    outcomes = {
        "TestOuter::TestInner::test_ok[a::b/c.py]": "passed",
        "test_fail": "failed",
        "test_error": "error",
        "test_skip": "skipped",
        "test_xfail": "xfailed",
        "test_xpass": "xpassed",
    }
    broken = [FileRecord("unit/test_b.py", "skipped"), FileRecord("unit/test_c.py", "error")]
    attempts = [Attempt(f"{file}::{name}", outcome) for name, outcome in outcomes.items()]
    first = receipt([FileRecord(file, owned=tuple(outcomes)), *broken], attempts)
    second = receipt([FileRecord(file, "foreign"), *broken])

    def summary(root):
        (suite,) = root
        counts = [suite.get(name) for name in ("tests", "failures", "errors", "skipped")]
        return counts, results(root), [case.get("classname") for case in suite]

    own = ElementTree.parse(pytester.path / "own.xml").getroot()
    assert summary(report([first, second])) == summary(own)


def test_a_retried_test_is_one_case(report):
    attempts = [Attempt("a.py::t", "failed", final=False), Attempt("a.py::t", "passed", 0, 1.5)]
    root = report([receipt([FileRecord("a.py", owned=("t",))], attempts)])
    assert results(root) == [("t", "flakyFailure")]
    assert root[0].get("time") == root[0][0].get("time") == "1.500"


def test_each_owned_test_without_a_verdict_is_an_error(report):
    files = [FileRecord("a.py", owned=("twice", "twice", "retrying"), others=("theirs",))]
    attempts = [
        Attempt("a.py::twice", "passed", elapsed=math.nan),
        Attempt("a.py::retrying", "failed", final=False, details="first try"),
    ]
    root = report([receipt(files, attempts)])
    assert results(root) == [("twice",), ("twice", "error"), ("retrying", "rerunFailure", "error")]
    assert "shard 2 of 2" in root[0][2][1].get("message")
    assert root[0][2][1].text == "first try"
    assert root[0].get("time") == "0.000"


@given(st.permutations(["passed", "failed", "skipped"]))
def test_a_failure_is_not_hidden_by_another_run_of_the_test(report, outcomes):
    files = [FileRecord("a.py", owned=("t",))]
    attempts = [Attempt("a.py::t", outcome) for outcome in outcomes]
    assert results(report([receipt(files, [each]) for each in attempts])) == [("t", "failure")]
    assert results(report([receipt(files, attempts)])) == [("t", "failure")]


def test_groups_and_problems_have_suites_of_their_own(report):
    groups = [[receipt([], [Attempt("a.py::t", "passed")], name)] for name in ("h100", "mi300")]
    root = report(*groups, [], problems=[("shard 1", "no receipt")])
    suites = [(suite.get("name"), suite.get("errors")) for suite in root]
    assert suites == [("h100", "0"), ("mi300", "0"), ("gpushard", "1")]
    assert root[2][0][0].get("message") == "no receipt Run it."


@given(st.lists(st.sampled_from([*"<&>\"'\t\n\ré😀\0\x1b\ud800\uffff", "]]>"])).map("".join))
def test_any_text_stays_text(report, text):
    attempt = Attempt(f"a.py::t[{text}]", "failed", message=text, details=text)
    ((case,),) = report([receipt([], [attempt._replace(final=False), attempt], config=text)])
    expected = text.translate({0: "#x00", 0x1B: "#x1B", 0xD800: "#xD800", 0xFFFF: "#xFFFF"})
    assert case.get("name") == f"t[{expected}]"
    assert case[0].get("message") == expected
    assert case[0].text.startswith(f"{expected}\n\nReproduce it with: pytest ")
    assert case[1].get("message") == case[1].findtext("stackTrace") == expected


@pytest.mark.parametrize(
    ("last", "children", "failures"),
    [
        ("passed", ("flakyFailure", "flakyError"), "0"),
        ("failed", ("failure", "rerunFailure", "rerunError"), "1"),
    ],
)
def test_earlier_failures_take_surefires_form(report, last, children, failures):
    attempts = [
        Attempt("a.py::t", "error", final=False, message="OSError: busy", details="trace"),
        Attempt("a.py::t", "failed", final=False, cause="oom"),
        Attempt("a.py::t", "failed", final=False),
        Attempt("a.py::t", last),
    ]
    root = report([receipt([], attempts)])
    assert results(root) == [("t", *children)]
    assert (root[0].get("failures"), root[0].get("errors")) == (failures, "0")
    assert root[0][0][-1].attrib == {"message": "OSError: busy", "type": "OSError"}
    assert root[0][0][-1].findtext("stackTrace") == "trace"


def test_a_replaced_job_adds_its_failures_to_its_own_group_only(report):
    first = receipt([], [Attempt("a.py::t", "failed"), Attempt("a.py::gone", "failed")])
    groups = [[receipt([], [Attempt("a.py::t", "passed")], name)] for name in ("default", "h100")]
    assert results(report(*groups, earlier=[first])) == [("t", "flakyFailure"), ("t",)]


def test_a_retry_stays_with_its_own_copy_of_a_repeated_name(report):
    passed = Attempt("a.py::t", "passed")
    attempts = [passed, Attempt("a.py::t", "failed", final=False), passed]
    root = report([receipt([FileRecord("a.py", owned=("t", "t"))], attempts)])
    assert results(root) == [("t",), ("t", "flakyFailure")]


def test_an_excused_failure_is_a_skip(report):
    excused = Attempt("a.py::t", "failed", message="assert 0", excused=True)
    root = report([receipt([], [excused._replace(final=False), excused])])
    assert results(root) == [("t", "skipped")]
    assert root[0][0][0].get("message") == "assert 0"
    assert (root[0].get("failures"), root[0].get("skipped")) == ("0", "1")
