"""A shard makes no items for other shards' files, and still gives plain pytest's outcomes."""

import json

import pytest

from tests.suite import together

GROUP = "pytest.mark.xdist_group('model')"


def one_file_each(suite, *files):
    """Record timings that give the files to shards 1, 2, ... in this order."""
    suite.durations({f"{file}::test": 1 - number / 1000 for number, file in enumerate(files)})


def statuses(suite):
    return {file.path: file.status for file in suite.receipt().files}


@pytest.mark.parametrize(
    "options", ["--import-mode=prepend", "--import-mode=append", "--import-mode=importlib", "-n1"]
)
def test_every_file_is_imported_once_and_in_order(suite, options):
    files = [f"test_{name}.py" for name in "abc"]
    for file in files:
        suite.write(file, f"with open('imports', 'a') as f: f.write('{file} ')\ndef test(): pass")
    one_file_each(suite, *files)
    # In this process, "append" would find our own conftest.py first.
    result = suite.run("--shard=2/3", options, isolated="append" in options)
    result.assert_outcomes(passed=1, deselected=0)
    assert (suite.path / "imports").read_text().split() == suite.receipt().imported_files == files


def test_collect_all_makes_every_item(suite):
    suite.durations(dict.fromkeys(suite.files(2, 1), 1))
    suite.run("--shard=1/2", "--gpushard-collect=all").assert_outcomes(passed=1, deselected=1)


@pytest.mark.parametrize("late_hook", [False, True])
def test_cases_from_a_registry_run_once_as_in_plain_pytest(suite, gpushard, late_hook):
    suite.write("registry.py", "OPS = ['add']")
    suite.write("a/test_a.py", "import registry\nregistry.OPS += ['mul']\ndef test(): pass")
    suite.write(
        "a/test_b.py",
        "import pytest, registry\n@pytest.mark.parametrize('op', registry.OPS)\ndef test(op): pass",
    )
    suite.write("b/test_c.py", "import registry\nregistry.OPS += ['too late']\ndef test(): pass")
    if late_hook:
        suite.write("b/conftest.py", "def pytest_collection_modifyitems(): pass")
    suite.durations({"a/test_a.py::test": 1, "a/test_b.py::test[add]": 1, "b/test_c.py::test": 1})
    suite.run()
    plain = suite.ran()
    assert "a/test_b.py::test[mul]" in plain
    assert together(suite.shards(3)) == plain
    assert gpushard("merge").exit_code == 0


def test_an_iterator_that_two_files_share_is_used_up_by_the_first(suite):
    suite.write("shared.py", "CASES = iter([1, 2])")
    for name in "ab":
        suite.write(
            f"test_{name}.py",
            "import pytest, shared\n@pytest.mark.parametrize('n', shared.CASES)\ndef test(n): pass",
        )
    one_file_each(suite, "test_a.py", "test_b.py")
    ran = together(suite.shards(2, "-Wignore"))
    assert ran == ["test_a.py::test[1]", "test_a.py::test[2]"]


def test_an_import_error_stops_every_shard_as_it_stops_pytest(suite, gpushard):
    suite.write("test_a.py", "def test(): pass")
    suite.write("test_b.py", "with open('imports', 'a') as f: f.write('b')\n1 / 0")
    one_file_each(suite, "test_a.py", "test_b.py")
    result = suite.run("--shard=1/2")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(["*ERROR collecting test_b.py*", "test_b.py:2:*"], consecutive=True)
    assert (suite.path / "imports").read_text() == "b"
    suite.run("--shard=2/2")
    assert gpushard("merge").exit_code == 1


def test_only_its_own_shard_reports_a_skipped_file(suite, gpushard):
    suite.write("test_a.py", "def test(): pass")
    suite.write("test_b.py", "import pytest\npytest.importorskip('nowhere')")
    one_file_each(suite, "test_a.py", "test_b.py")
    suite.run("--shard=1/2").assert_outcomes(passed=1)
    assert statuses(suite)["test_b.py"] == "foreign"
    suite.run("--shard=2/2").assert_outcomes(skipped=1)
    assert gpushard("merge").exit_code == 0


def test_last_failed_remembers_a_repaired_file_for_its_own_shard(suite):
    suite.write("test_a.py", "def test(): pass")
    suite.write("test_b.py", "import nowhere")
    suite.write("test_c.py", "def test(): assert 0")
    suite.durations({"test_a.py::test": 2, "test_b.py::test": 1, "test_c.py::test": 1})
    suite.run("--continue-on-collection-errors")
    suite.write("test_b.py", "def test(): pass")
    suite.run("--shard=1/2")
    suite.run("--shard=2/2", "--lf").assert_outcomes(passed=1, failed=1)


FIXTURE = f"@pytest.fixture(params=[pytest.param(0, marks={GROUP})])\ndef case(): pass\n"
GENERATE = (
    "def pytest_generate_tests(metafunc):\n"
    f"    metafunc.parametrize('n', [pytest.param(0, marks={GROUP})])\n"
)
MARKED = {
    "module": f"pytestmark = {GROUP}\ndef test(): pass",
    "function": f"@{GROUP}\ndef test(): pass",
    "class": f"@{GROUP}\nclass TestA:\n  def test(self): pass",
    "base": f"class Base:\n  @{GROUP}\n  def test(self): pass\nclass TestA(Base): pass",
    "nested": f"class TestA:\n class TestB:\n  @staticmethod\n  @{GROUP}\n  def test(): pass",
    "unittest": f"import unittest\nclass A(unittest.TestCase):\n  @{GROUP}\n  def test(self): pass",
    "case": f"@pytest.mark.parametrize('n', [pytest.param(0, marks={GROUP})])\ndef test(n): pass",
    "fixture": f"{FIXTURE}def test(case): pass",
    "generated": f"{GENERATE}def test(n): pass",
}
MODIFY = f"def pytest_collection_modifyitems(items):\n  for each in items: each.add_marker({GROUP})"
MARKED_BY_CONFTEST = {
    "fixture": ("a", FIXTURE, "case"),
    "generated": ("a", GENERATE, "n"),
    "collected": ("a", f"def pytest_itemcollected(item): item.add_marker({GROUP})", ""),
    "modified": ("a", MODIFY, ""),
    "modified-late": ("b", MODIFY, ""),
}


def assert_one_shard_runs_both(suite, gpushard, *options, **more):
    one_file_each(suite, "a/test_a.py", "a/test_b.py")
    none, both = sorted(suite.shards(2, *options, **more))
    assert none == []
    assert [test.partition("::")[0] for test in both] == ["a/test_a.py", "a/test_b.py"]
    assert gpushard("merge").exit_code == 0


@pytest.mark.parametrize("source", MARKED.values(), ids=MARKED)
def test_a_new_group_stays_together(suite, gpushard, source):
    for name in "ab":
        suite.write(f"a/test_{name}.py", f"import pytest\n{source}")
    assert_one_shard_runs_both(suite, gpushard)


@pytest.mark.parametrize(
    ("folder", "source", "argument"), MARKED_BY_CONFTEST.values(), ids=MARKED_BY_CONFTEST
)
def test_a_new_group_from_a_conftest_stays_together(suite, gpushard, folder, source, argument):
    suite.write(f"{folder}/conftest.py", f"import pytest\n{source}")
    for name in "ab":
        suite.write(f"a/test_{name}.py", f"def test({argument}): pass")
    assert_one_shard_runs_both(suite, gpushard)


@pytest.mark.parametrize("mark", ["@pytest.mark.dependency()", ""], ids=["marked", "automark"])
def test_a_new_dependency_stays_together(suite, gpushard, mark):
    pytest.importorskip("pytest_dependency")
    suite.write("a/test_a.py", f"import pytest\n{mark}\ndef test(): pass")
    suite.write(
        "a/test_b.py",
        "import pytest\n@pytest.mark.dependency(depends=['a/test_a.py::test'], scope='session')\n"
        "def test(): pass",
    )
    automark = f"-oautomark_dependency={not mark}"
    assert_one_shard_runs_both(suite, gpushard, automark, beside=["dependency"])


def test_an_order_mark_finds_a_test_of_another_shard(suite):
    pytest.importorskip("pytest_order")
    suite.write("test_a.py", "def test(): pass")
    mark = "@pytest.mark.order(after='test_a.py::test')"
    suite.write("test_b.py", f"import pytest\n{mark}\ndef test(): pass")
    one_file_each(suite, "test_a.py", "test_b.py")
    assert all(suite.shards(2, "--error-on-failed-ordering", beside=["pytest_order"]))


def test_a_late_hook_sees_all_items_in_order_and_the_header_names_it(suite):
    files = [f"a/test_{name}.py" for name in "abcd"]
    for file in files:
        suite.write(file, "def test(): pass\ndef test_2(): pass")
    suite.write(
        "b/conftest.py",
        "def pytest_collection_modifyitems(items): print('saw', *(i.nodeid for i in items))",
    )
    one_file_each(suite, *files)
    result = suite.run("--shard=3/4", "-s")
    everything = " ".join(f"{file}::test {file}::test_2" for file in files)
    result.stdout.fnmatch_lines(
        [f"*saw {everything}", "*collected too, for pytest_collection_modifyitems in conftest"]
    )
    result.assert_outcomes(passed=2, deselected=6)


def test_known_plugins_cost_no_items(suite):
    suite.durations(dict.fromkeys(suite.files(2, 1), 1))
    beside = ["randomly", "asyncio", "pytest_order", "pytest-shard", "hypothesispytest"]
    result = suite.run("--shard=1/2", "-n1", beside=beside, isolated=True)
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*collected too*")


def test_shards_that_disagree_about_a_group_fail_the_merge(suite, gpushard, monkeypatch):
    for name in "ab":
        suite.write(
            f"test_{name}.py",
            f"import os, pytest\nif os.environ['MARK'] == '{name}': pytestmark = {GROUP}\n"
            "def test(): pass",
        )
    one_file_each(suite, "test_a.py", "test_b.py")
    for shard, name in enumerate("ab", 1):
        monkeypatch.setenv("MARK", name)
        suite.run(f"--shard={shard}/2").assert_outcomes(passed=1)
    result = gpushard("merge", "--json")
    [problem] = json.loads(result.stdout)["groups"][0]["problems"]
    assert (result.exit_code, problem["kind"]) == (3, "split-group")


def test_doctests_and_other_files_run_once(suite, gpushard):
    suite.write("registry.py", "OPS = []")
    suite.write("a_module.py", '"""\n>>> 1\n1\n"""\nimport registry\nregistry.OPS += [1]')
    suite.write("test_a.py", '"""\n>>> 1\n1\n"""\nimport registry\ndef test(): assert registry.OPS')
    suite.write("test_text.txt", ">>> 1\n1\n")
    keys = ["a_module.py::a_module", "test_a.py::test", "test_text.txt::test_text.txt"]
    suite.durations(dict.fromkeys(keys, 1))
    assert together(suite.shards(3, "--doctest-modules")) == sorted([*keys, "test_a.py::test_a"])
    assert gpushard("merge").exit_code == 0


@pytest.fixture
def polluted(suite):
    """Fail shard 1 through the import of a file of shard 2, and return the receipt's path."""
    suite.write("registry.py", "OPS = []")
    suite.write("test_a.py", "import registry\ndef test(): assert not registry.OPS")
    suite.write("test_b.py", "import registry\nregistry.OPS += [1]\ndef test(): pass")
    one_file_each(suite, "test_a.py", "test_b.py")
    suite.run("--shard=1/2").assert_outcomes(failed=1)
    return suite.receipt_paths()[-1]


def test_a_replay_imports_what_the_recorded_shard_imported(suite, polluted):
    suite.run(f"--gpushard-replay={polluted}").assert_outcomes(failed=1)
    as_released = polluted.read_text().replace(',"imports_all":true', "")
    polluted.write_text(as_released)
    suite.run(f"--gpushard-replay={polluted}").assert_outcomes(passed=1)


def test_bisect_names_the_import_of_a_foreign_file(gpushard, polluted):
    assert "test_b.py is imported" in gpushard("bisect", "test_a.py::test").output
