"""Lists of disabled tests: their formats, what they match, where they hold, and the commands."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.disabled import formats
from pytest_gpushard.disabled.entries import Entry, Matcher, file_of
from pytest_gpushard.disabled.formats import parse_issue, parse_list
from pytest_gpushard.disabled.lists import (
    Platform,
    Reenabled,
    closed_by,
    in_force,
    load_entries,
    reenabled_issues,
)
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.gpu.device import Device
from pytest_gpushard.keys import split_key
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.files import read_text
from tests.fakes.http import FakeServer
from tests.schemas import validate

DATA = Path(__file__).parents[2] / "data"
ISSUE = "https://github.com/us/ours/issues/7"
SUITE = "test_x (__main__.TestNN)"


def parse(content):
    warnings = []
    text = content if isinstance(content, str) else json.dumps(content)
    return parse_list(text, "list", warnings.append), warnings


def matches(test, key):
    return bool(Matcher([Entry(test)], {"cpu", "cuda"}).match(*split_key(key)))


class TestFormats:
    @pytest.mark.parametrize(
        "content",
        [
            {"version": 1, "tests": [{"test": SUITE, "issue": ISSUE, "platforms": ["ROCm"]}]},
            [{"test": SUITE, "issue": ISSUE, "platforms": [" rocm "], "action": "Skip "}],
            {SUITE: ["7", ISSUE, ["rocm"]]},
            {SUITE: [ISSUE, ["rocm"]]},
            {
                "items": [
                    {"title": f"DISABLED {SUITE}", "html_url": ISSUE, "body": "Platforms: rocm"}
                ]
            },
        ],
    )
    def test_each_form_gives_the_same_entry(self, content):
        assert parse(content) == ([Entry(SUITE, issue=ISSUE, platforms=("rocm",))], [])

    @pytest.mark.parametrize("content", [["a.py::t[# x]"], "# why\n\n  a.py::t[# x]  \n"])
    def test_plain_ids(self, content):
        assert parse(content) == ([Entry("a.py::t[# x]")], [])

    @pytest.mark.parametrize(
        "content",
        [
            "<!DOCTYPE html>\n<p>\nUnicorn",
            '{"version": 1, "tests": [',
            "404: Not Found",
            "null",
            '# exported\n[\n"a.py",\n"b.py"\n]',
            "```json\n{}\n```",
            "a.py\n<<<<<<< HEAD\nb.py\n=======\nc.py",
            {"message": "Not Found"},
            {"version": 2, "tests": []},
            {"tests": []},
            {"items": [], "incomplete_results": True},
            {"items": [], "total_count": 1200},
        ],
    )
    def test_what_is_no_list_is_refused(self, content):
        with pytest.raises(GpushardError, match=r"^list"):
            parse(content)

    @pytest.mark.parametrize(
        "row",
        [
            *(7, "", ".", "/", "a.py::", "a.py::t SKIP (why)", "a.py::t[1] # why", "t@regexp"),
            *(f't[r"{pattern}"]@regexp' for pattern in ("(", "(a+)+$", "(a|aa)*b", ".*" * 9)),
            *(f't[r"{part * 9}"]@regexp' for part in ("[^x]*-", "[^-]*-?", r"\w+_", "[^-]*")),
            {"test": "t", "platform": ["rocm"]},
            {"test": "t", "platforms": "rocm"},
            {"test": "t", "platforms": [""]},
            {"test": "t", "expires": "2026-02-30"},
            {"test": "t", "action": "xfail"},
            {"test": "t", "reason": 1},
        ],
    )
    def test_one_bad_entry_is_placed_and_the_rest_apply(self, row):
        entries, [warning] = parse({"version": 1, "tests": ["a.py", row, "b.py"]})
        assert entries == [Entry("a.py"), Entry("b.py")]
        assert warning.startswith("list, entry 2: ")

    @pytest.mark.parametrize(
        "test",
        [
            *("a.py", "my tests/a.py::t", "t/my tests/a.py", "t/unit", "t/unit/", "test_x", SUITE),
            *("a.py::C::t", "a.py::t[1, 2]", "a.py::t[x[0] # y]", "a.py::t[a] b]", "test_x[a b]"),
            'a.py::t[r"[^-]* x"]@regexp',
        ],
    )
    @pytest.mark.parametrize(
        ("after", "reason"),
        [
            ("", ""),
            (" SKIP", ""),
            (" SKIP (see b.py [3])", "see b.py [3]"),
            ("\tSKIP # (https://bugs.invalid/7)", "https://bugs.invalid/7"),
            ("  # too slow", "too slow"),
            (" (too slow)", "too slow"),
            (" - too slow", "too slow"),
            (",too slow", "too slow"),
        ],
    )
    def test_text_after_a_test_is_its_reason(self, test, after, reason):
        assert parse(test + after) == ([Entry(test, reason)], [])

    @pytest.mark.parametrize(
        ("line", "entry"),
        [
            ("a.py (flaky)", Entry("a.py", "flaky")),
            ("a.ipynb::Cell 1", Entry("a.ipynb::Cell 1")),
            ("a.ipynb::Cell 1 SKIP (why)", Entry("a.ipynb::Cell 1", "why")),
            ("test_x SKIP: why", Entry("test_x", "why")),
            ("full:GH200/t/a.py SKIP (arm)", Entry("t/a.py", "arm", platforms=("gh200",))),
        ],
    )
    def test_lines_of_other_shapes(self, line, entry):
        assert parse(line) == ([entry], [])

    @pytest.mark.parametrize(
        "line",
        ["b.py -k fp8 SKIP", "b.py c.py SKIP", "b.py::t,b.py::u", "- b.py", '"b.py::t",', "b.py:"],
    )
    def test_a_line_that_would_be_misread_is_reported(self, line):
        entries, [warning] = parse(f"a.py\n{line}")
        assert entries == [Entry("a.py")]
        assert warning.startswith("list, line 2: ")

    @pytest.mark.parametrize(
        "content",
        [
            '- reason: rounding\n  tests:\n  - "a.py::t"',
            "- a.py::t\n- b.py",
            "---\nskip:\n  a.py::t\n  b.py::t",
            "a.py: [test_x]",
            "a.py::t[1]:\n  platforms: rocm",
            "known bugs: [\n  a.py,\n  b.py,\n]",
        ],
    )
    def test_yaml_is_refused_whole(self, content):
        with pytest.raises(GpushardError, match=r"list, line 2: .*YAML"):
            parse(f"# Known failures\n{content}")

    def test_a_real_waive_list_loses_only_its_lines_with_options(self, corpus):
        entries, warnings = parse(read_text(corpus / "skiplists/tensorrt-llm-waives.excerpt.txt"))
        assert len(entries) == 28
        assert all(each.reason and " " not in each.test for each in entries)
        assert ["an option or another test" in each for each in warnings] == [True] * 4

    def test_a_bad_line_is_placed(self):
        entries, [warning] = parse("# why\na.py\nnot a test\n")
        assert entries == [Entry("a.py")]
        assert warning.startswith("list, line 3: ")

    def test_an_aggregate_issue(self):
        lines = [f"{SUITE}: Linux, rocm", "a.py::T::t", "a.py::t[x: y]: win", "tests"]
        body = "\r\n".join(["```x```", "Disable the following tests:", "```text", *lines, "```"])
        warnings = []
        entries = parse_issue("DISABLED MULTIPLE four tests", body, ISSUE, warnings.append)
        assert [(each.test, each.platforms) for each in entries] == [
            (SUITE, ("linux", "rocm")),
            ("a.py::T::t", ()),
            ("a.py::t[x: y]", ("win",)),
        ]
        assert ["'tests' is no test" in each for each in warnings] == [True]

    def test_platform_lines_add_up(self):
        body = " PLATFORMS: win,\nNot platforms: mac\nplatforms:rocm"
        [entry] = parse_issue("DISABLED a.py::t[1 / 2]", body, ISSUE, pytest.fail)
        assert entry == Entry("a.py::t[1 / 2]", issue=ISSUE, platforms=("rocm", "win"))

    @pytest.mark.parametrize("title", [f"disabled {SUITE}", "DISABLED pull / linux / test (xla)"])
    def test_other_issues_disable_nothing(self, title):
        assert parse_issue(title, None, ISSUE, pytest.fail) == []

    def test_samples_load_and_ours_fits_its_schema(self):
        for path in (DATA / "samples").glob("disabled*"):
            assert len(parse_list(read_text(path), path.name, pytest.fail)) == 3
        text = read_text(DATA / "samples/disabled.json")
        schema = json.loads(read_text(DATA / "schemas/disabled.schema.json"))
        validate(json.loads(text), schema)
        assert formats.render(reversed(parse(text)[0])) == text

    @pytest.mark.parametrize(
        ("name", "count"),
        [
            ("pytorch/disabled-tests-condensed.json", 164),
            ("pytorch/disabled-tests-condensed-2026-07-31.json", 185),
            ("pytorch/disabled-tests-condensed-empty.json", 0),
            ("pytorch/disabled-tests-search.json", 38),
            ("pytorch/disabled-tests-search-empty.json", 0),
            ("skiplists/intel-xpu-a770-language.txt", 99),
            ("skiplists/intel-xpu-default-language.txt", 53),
        ],
    )
    def test_real_lists_load_whole(self, corpus, name, count):
        entries = parse_list(read_text(corpus / name), name, pytest.fail)
        assert len(entries) == count
        assert not any(map(Platform.detect([], {}, "default", []).unknown_labels, entries))

    @given(
        st.recursive(
            st.none() | st.integers(0, 2) | st.text('a.:/[]()" ') | st.just(SUITE),
            lambda inner: (
                st.lists(inner, max_size=3)
                | st.dictionaries(
                    st.sampled_from(["version", "tests", "test", "items", "title", SUITE]), inner
                )
            ),
        )
    )
    def test_any_content_is_refused_or_survives_a_rewrite(self, content):
        entries = []
        with suppress(GpushardError):
            entries = parse(content)[0]
        again, warnings = parse(formats.render(entries))
        assert (set(again), warnings) == (set(entries), [])


class TestMatching:
    @pytest.mark.parametrize(
        ("test", "covered", "spared"),
        [
            ("t", "t/u/a.py::f", "t2/a.py::f"),
            ("t/u/", "t/u/a.py::f", "t/unit/a.py::f"),
            ("a.py", "a.py::C::f[1]", "t/a.py::f"),
            ("a.py::C", "a.py::C::D::f", "a.py::CD::f"),
            ("a.py::test_add", "a.py::test_add[1]", "a.py::test_add_bias"),
            ("a.py::f[1]", "a.py::f[1]", "a.py::f[1]-[2]"),
            (r".\t\a.py::f[x\y//z::w]", r"t/a.py::f[x\y//z::w]", "t/a.py::f[x/y//z::w]"),
            ("f", "a.py::C::f[1]", "a.py::f2"),
            ("f[a/b::c]", "a.py::f[a/b::c]", "a.py::f[a]"),
            ('a.py::f[r"1-[0-2]"]@regexp', "a.py::f[1-2-x]", "a.py::f[11-2]"),
            (f'f[r"{"[^-]*-" * 9}x"]@regexp', f"a.py::f[{'1-' * 9}x]", f"a.py::f[{'1-' * 10}x]"),
            ('f[r"' + r"\d+\." * 9 + '"]@regexp', f"a.py::f[{'1.' * 9}]", "a.py::f[1.1.]"),
            ('f[r".*8$"]@regexp', "a.py::f[int8]", "a.py::f"),
            (SUITE, "a.py::TestNNDeviceTypeCUDA::test_x", "a.py::TestN::test_x"),
            (SUITE, "a.py::TestNN::test_x_float32", "a.py::TestNN::test_x_cuda"),
            (SUITE, "a.py::TestNN::test_x_cuda_float32", "a.py::TestNN::test_x_xpu_float32"),
            ("test_x (a.b.TestNN)", "a.py::TestNN::test_x[1]", "a.py::test_x"),
            ("test_x_cuda (m.T)", "a.py::T::test_x_cuda", "a.py::T::test_x_cuda_float32"),
        ],
    )
    def test_an_entry_covers_its_own_and_no_sibling(self, test, covered, spared):
        assert matches(test, covered)
        assert not matches(test, spared)

    @given(st.data())
    def test_the_index_agrees_with_comparing_prefixes(self, data):
        files = st.sampled_from(["t/a.py", "t/ab.py", "t/a/a.py"])
        names = st.sampled_from(["f", "f[1]", "f[2]", "fg", "C::f", "C::f[1]", "CD::f"])
        keys = st.builds("{}::{}".format, files, names)
        tests = data.draw(st.lists(keys | files | st.sampled_from(["t/a", "t/a.py::C"])))
        matcher = Matcher(map(Entry, tests), ())
        for key in data.draw(st.lists(keys, min_size=1)):
            expected = [
                t for t in tests if key == t or key.startswith((t + "/", t + "::", t + "["))
            ]
            assert sorted(each.test for each in matcher.match(*split_key(key))) == sorted(expected)

    def test_the_path_of_an_entry(self):
        tests = [r"t\a.py::f", 'a.py::f[r"/"]@regexp', "t/", "f[a/b]", SUITE]
        assert [file_of(Entry(each)) for each in tests] == ["t/a.py", "a.py", "t", None, None]


class TestWhereEntriesHold:
    @pytest.mark.parametrize(
        ("vendor", "model", "arch", "labels", "device_type"),
        [
            ("nvidia", "NVIDIA H100 80GB HBM3", "sm90", "cuda h100 sm90", "cuda"),
            ("nvidia", "NVIDIA A100-SXM4-80GB", "sm80", "cuda a100 sm80", "cuda"),
            ("nvidia", "NVIDIA GeForce RTX 4090", "sm89", "cuda rtx4090 sm89", "cuda"),
            ("amd", "AMD Instinct MI300X", "gfx942:xnack-", "rocm mi300 mi300x gfx942", "cuda"),
            ("intel", "Intel(R) Data Center GPU Max 1550", "", "xpu max1550", "xpu"),
        ],
    )
    def test_labels_of_a_gpu(self, monkeypatch, vendor, model, arch, labels, device_type):
        monkeypatch.setattr(sys, "platform", "linux")
        platform = Platform.detect([Device(vendor, 0, model=model, arch=arch)], {}, "Fast", ["x"])
        assert platform.labels == {"linux", "fast", "x", *labels.split()}
        assert platform.device_types == {"cpu", device_type}

    @pytest.mark.parametrize(
        ("label", "holds"),
        [
            *((each, True) for each in ("RTX 4090", " rtx4090", "SM 89", "NightlyRun", "my  lab")),
            *((each, True) for each in ("NVIDIA GeForce RTX 4090", "geforce  rtx 4090")),
            *((each, False) for each in ("RTX 3090", "NVIDIA H100 80GB HBM3", "Other Job")),
        ],
    )
    def test_labels_match_whatever_their_case_and_spaces(self, label, holds):
        device = Device("nvidia", 0, model="NVIDIA GeForce RTX 4090", arch="sm89")
        platform = Platform.detect([device], {}, "Nightly Run", ["MyLab"], ["otherjob"])
        [entry], _ = parse([{"test": "a.py", "platforms": [label]}])
        assert (platform.holds(entry), platform.unknown_labels(entry)) == (holds, [])

    def test_pytorchs_switches(self):
        environ = {"PYTORCH_TEST_WITH_INDUCTOR": "1", "PYTORCH_TEST_WITH_SLOW": "0"}
        labels = Platform.detect([], environ, "default", []).labels
        assert labels & {"inductor", "dynamo", "slow"} == {"inductor", "dynamo"}

    def test_only_entries_for_here_and_today_are_in_force(self):
        today = date(2026, 5, 2)
        kept = [Entry("a"), Entry("b", platforms=("h100", "mine")), Entry("c", expires=today)]
        dropped = [
            Entry("d", platforms=("gfx90a", "nightly", "rocm")),
            Entry("e", platforms=("linxu",), place="line 5"),
            Entry("f", expires=date(2026, 5, 1), place="line 6"),
            Entry("g", issue=ISSUE),
        ]
        platform = Platform.detect([], {}, "default", ["mine"], ["nightly"])
        reenabled = reenabled_issues({"REENABLED_ISSUES": "3, 7,x"})
        warnings = []
        assert in_force(kept + dropped, platform, reenabled, today, warnings.append) == kept
        unknown, expired = warnings
        assert unknown.startswith("line 5: the platform 'linxu' is unknown")
        assert expired.startswith("line 6: 'f' expired on 2026-05-01")

    def test_many_expired_entries_take_few_lines(self):
        warnings = []
        platform = Platform.detect([], {}, "default", [])
        in_force(
            [Entry("a", expires=date.min)] * 99, platform, Reenabled(), date.max, warnings.append
        )
        assert len(warnings) == 6
        assert "94 more" in warnings[-1]

    @pytest.mark.parametrize(
        ("body", "issue", "covered"),
        [
            ("Fixes #7", ISSUE, True),
            (f"closed: {ISSUE}", "7", True),
            ("Resolves Us/Ours#7.", "#7", True),
            ("Fixes #70, see #7, prefixes #7", ISSUE, False),
            ("Fixes them/theirs#7", ISSUE, False),
            ("Fixes https://github.com/them/theirs/issues/7", "7", False),
            ("Fixes #7", "https://github.com/them/theirs/issues/7", False),
            ("Fixes #7", "https://tracker.invalid/issues/7", False),
            (None, ISSUE, False),
        ],
    )
    def test_a_pull_request_enables_what_it_fixes(self, tmp_path, body, issue, covered):
        event = tmp_path / "event.json"
        event.write_text(json.dumps({"pull_request": {"title": "A change", "body": body}}))
        environ = {"GITHUB_EVENT_PATH": str(event), "GITHUB_REPOSITORY": "us/ours"}
        assert reenabled_issues(environ).covers(Entry("a", issue=issue)) is covered

    def test_closing_keywords(self):
        text = f"fix #2, FIXED #2, closes a/b#3, resolve {ISSUE}"
        assert (closed_by(text), closed_by(text, "us/ours")) == ([2], [2, 7])

    def test_a_url_that_fails_or_empties(self, tmp_path):
        warnings = []
        with FakeServer() as server:
            settings = Settings(tmp_path, {"disabled": (server.url + "/list",)})
            assert load_entries(settings, warnings.append) == []
            for body in ('["a.py"]', "{}"):
                server.serve("/list", body)
                assert load_entries(settings, warnings.append) == [Entry("a.py")]
        absent, emptied = warnings
        assert "disables nothing" in absent
        assert "suddenly empty" in emptied

    @pytest.mark.parametrize("body", ['{"version": 1, "tests": []}', '{"items": []}', "# None.\n"])
    def test_removing_the_last_entry_at_a_url_enables_its_test_at_once(self, tmp_path, body):
        with FakeServer() as server:
            settings = Settings(tmp_path, {"disabled": (server.serve("/list", '["a.py"]'),)})
            assert load_entries(settings, pytest.fail) == [Entry("a.py")]
            server.serve("/list", body)
            assert load_entries(settings, pytest.fail) == []


class TestCommands:
    @pytest.fixture
    def path(self, pytester, machine):
        pytester.makepyprojecttoml('[tool.gpushard]\ndisabled = ["list.json"]')
        pytester.makepyfile(a="")
        return pytester.path / "list.json"

    def test_add_list_and_remove(self, gpushard, path):
        add = ("disabled", "add", "a.py::f")
        assert gpushard(*add, "--reason=Hangs\x1b").stdout == "Added a.py::f\n"
        assert gpushard(*add, "--quarantine").stdout == "Updated a.py::f\n"
        assert gpushard(*add).stdout == "Kept a.py::f\n"
        gpushard("disabled", "add", "a.py::g", "--platform=gfx942")
        gpushard("disabled", "add", "a.py::h", "--expires=2020-01-01")
        rows = json.loads(gpushard("disabled", "list", "--json").stdout)["tests"]
        assert [each["status"] for each in rows] == ["quarantine", "elsewhere", "expired"]
        listing = gpushard("disabled", "list", "--here").stdout
        assert listing.startswith("quarantine  a.py::f  Hangs\\x1b\n3 entries, 1 in force")
        assert gpushard("disabled", "remove", "a.py::f", "a.py::absent").exit_code == 2
        assert gpushard("disabled", "remove", "./a.py::g", "--expired").exit_code == 0
        assert [each.test for each in parse(read_text(path))[0]] == ["a.py::f"]
        assert gpushard("disabled", "check").exit_code == 0
        assert not list(path.parent.glob("*.lock"))

    @pytest.mark.parametrize(
        "content",
        ["a.py", '["a.py"]', '{"version": 2, "tests": []}', '{"version": 1, "tests": [7]}', "{"],
    )
    def test_a_file_that_a_rewrite_would_harm_is_left_alone(self, gpushard, path, content):
        path.write_text(content)
        assert gpushard("disabled", "add", "a.py::f").exit_code == 2
        assert path.read_text() == content

    def test_check_names_every_problem(self, gpushard, path):
        rows = [7, {"test": "f", "platforms": ["linxu"]}, {"test": "f", "expires": "2020-01-01"}]
        path.write_text(json.dumps([*rows, "a.py", "a.py", "gone.py::f"]))
        result = gpushard("disabled", "check", "--json")
        problems = json.loads(result.stdout)["problems"]
        assert [each.partition(", entry ")[2][0] for each in problems] == list("12356")
        assert result.exit_code == 1

    @pytest.fixture
    def project(self, pytester, path):
        pytester.makepyfile(
            test_a="""
            from shared import test_imported
            def test_matmul(): pass
            def test_new(): pass
            class Base:
                def test_add(self): pass
            if True:
                class TestOps(Base): pass
            """
        )
        timed = ("test_matmul[128-float16]", "TestOpsCUDA::test_made_cuda_float32")
        durations = {f"test_a.py::{name}": 1 for name in timed}
        (pytester.path / ".test_durations").write_text(json.dumps(durations))

    @pytest.mark.parametrize(
        ("typo", "meant"),
        [
            ("test_a.py::test_matmull", "test_a.py::test_matmul"),
            ("test_a.py::test_matmul[128-flaot16]", "test_a.py::test_matmul[128-float16]"),
            ("test_a.py::test_nwe[1]", "test_a.py::test_new[1]"),
            ("test_a.py::TestOp::test_add", "test_a.py::TestOps::test_add"),
            ("test_aa.py::test_matmul", "test_a.py"),
            ("test_matmull", "test_matmul"),
        ],
    )
    def test_a_typo_gets_a_warning_and_the_nearest_name(self, gpushard, project, typo, meant):
        added = gpushard("disabled", "add", typo)
        assert (added.exit_code, f"Did you mean {meant!r}?" in added.stderr) == (0, True)
        assert f"Did you mean {meant!r}?" in gpushard("disabled", "check").output

    def test_tests_in_the_source_or_the_timings_get_no_warning(self, gpushard, project):
        names = ("test_imported", "test_new[1]", "TestOps::test_add", "TestOpsCUDA", "test_matmul")
        tests = [*(f"test_a.py::{name}" for name in names), "test_made (m.TestOps)", "test_a.py"]
        assert gpushard("disabled", "add", *tests).stderr == ""
        gpushard("disabled", "add", "test_a.py::absent")
        result = gpushard("disabled", "check", "--json")
        assert (result.exit_code, len(json.loads(result.stdout)["warnings"])) == (0, 1)

    @pytest.mark.parametrize("command", ["list", "check"])
    def test_a_missing_list_is_a_usage_error(self, gpushard, path, command):
        assert gpushard("disabled", command).exit_code == 2

    def test_edits_at_the_same_time_lose_nothing(self, path):
        def add(number):
            with formats.editing(path) as entries:
                entries.append(Entry(f"test_{number}"))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(add, range(8)))
        assert len(parse(read_text(path))[0]) == 8
