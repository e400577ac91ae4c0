"""`gpushard bisect` on real runs."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest

from pytest_gpushard.bisect import checkout, search
from pytest_gpushard.conditions.sameness import is_same_failure
from pytest_gpushard.model import Attempt
from tests.suite import is_running, wait_for

VICTIM = "test_z.py::test_victim"


@pytest.fixture(autouse=True)
def _quick_trials(suite, monkeypatch):
    # These failures are certain, so fewer trials do. test_search.py has the real numbers.
    monkeypatch.setattr(search, "_ROUNDS", ((3, 1, 1.0), (4, 1, 1.0)))
    monkeypatch.setattr(search, "_BATCH", 2)
    monkeypatch.setattr(search, "_CHANCE", 0.11)
    monkeypatch.setenv("PYTEST_ADDOPTS", shlex.join(suite.arguments()))
    suite.write("state.py", "SEEN = set()")
    suite.files(2, 2)


def bisect(gpushard, *options):
    result = gpushard("bisect", VICTIM, "--json", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("given", ["", "7"], ids=["drawn", "given"])
def test_trials_have_the_hash_seed_of_the_failed_worker(suite, gpushard, monkeypatch, given):
    suite.write(
        "test_z.py",
        f"""
        from pathlib import Path
        def test_victim():
            unlucky, now = Path({str(suite.path / "unlucky")!r}), str(hash("text"))
            if not unlucky.exists(): unlucky.write_text(now)
            assert now != unlucky.read_text()
        """,
    )
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    if given:
        monkeypatch.setenv("PYTHONHASHSEED", given)
    suite.run("--gpushard", "-n1")
    monkeypatch.setenv("PYTHONHASHSEED", "8")
    found = bisect(gpushard)
    assert found["verdict"] == "fails-alone"
    monkeypatch.setenv("PYTHONHASHSEED", str(found["hash_seed"]))
    suite.run(VICTIM, isolated=True).assert_outcomes(failed=1)


def test_two_polluters_the_same_failure_and_what_they_left(suite, gpushard, monkeypatch):
    # A stand-in for torch, in which one switch can be set.
    suite.write("torch.py", "DTYPE = 'float32'\ndef get_default_dtype(): return DTYPE")
    suite.conftest("def pytest_addoption(parser): parser.addoption('--precision')")
    suite.write(
        "test_0.py",
        """
        import os, torch
        def test_breaks_it_otherwise(): torch.BROKEN = True
        def test_mends_that(): torch.BROKEN = False
        def test_sets(request): os.environ["PRECISION"] = request.config.getoption("precision")
        def test_innocent(): pass
        """,
    )
    suite.write("test_1.py", "import torch\ndef test_a(): pass\ndef test_b(): torch.DTYPE = 'half'")
    suite.write(
        "test_z.py",
        """
        import os, torch
        def test_victim():
            if getattr(torch, "BROKEN", False): raise ValueError("another failure")
            assert (os.getenv("PRECISION"), torch.DTYPE) != ("low", "half")
        """,
    )
    suite.run("--gpushard", "--precision=low", "-n1", "--tb", "line")
    result = gpushard("bisect", VICTIM, "-n2")
    assert result.exit_code == 0
    pytest.LineMatcher(result.stdout.splitlines()).fnmatch_lines(
        [
            f"polluted: {VICTIM} fails after",
            "  test_0.py::test_sets",
            "  test_1.py::test_b",
            "It failed 0 of * trials alone, and * trials after that.",
            "Left changed:",
            "  $PRECISION: unset -> low",
            "  the file ran.log: as it was -> edited",
            "  the file spans.log: as it was -> edited",
            "  torch.get_default_dtype(): float32 -> half",
            "The trials had PYTHONHASHSEED=*, which orders their sets.",
            "The command below changes those files in your checkout. Restore them afterwards.",
            "Reproduce it with:",
        ],
        consecutive=True,
    )
    command = shlex.split(result.stdout.splitlines()[-1])
    suite.run(*command[1:], isolated=True).assert_outcomes(passed=2, failed=1)
    assert len(suite.receipt_paths()) == 1


def test_a_file_that_makes_the_victim_crash_as_it_is_imported(suite, gpushard):
    suite.write("test_1.py", "import state\nstate.SEEN.add(1)\ndef test(): pass")
    suite.write("test_z.py", "import os, state\ndef test_victim(): state.SEEN and os._exit(9)")
    # With no worker, the receipt just ends.
    assert suite.run("--gpushard", isolated=True).ret == 9
    gpushard("merge")
    found = bisect(gpushard, "-n2")
    assert (found["verdict"], found["polluters"]) == ("polluted", ["test_1.py"])
    assert (
        "cause: polluted. It fails after the import of test_1.py."
        in gpushard("flaky", VICTIM).stdout
    )
    assert found["command"].startswith(f"pytest test_1.py {VICTIM} --deselect=test_1.py:: -n0")


@pytest.mark.parametrize(
    "body", ["time.sleep(60)", "raise RuntimeError('CUDA error: device-side assert triggered')"]
)
def test_a_hang_or_a_dead_context_is_a_failure_even_if_the_test_is_disabled_now(
    suite, gpushard, body
):
    suite.write("test_z.py", f"import time\ndef test_victim(): {body}")
    suite.run("--gpushard-timeout=0.3")
    suite.write("disabled.txt", VICTIM)
    suite.write("pyproject.toml", "[tool.gpushard]\ndisabled = 'disabled.txt'\ntimeout = 99")
    found = bisect(gpushard, "-n4")
    assert (found["verdict"], found["polluters"], found["rate"]) == ("fails-alone", [], 1)


def test_a_failure_that_does_not_come_again_lists_the_differences(suite, gpushard, monkeypatch):
    suite.write("test_z.py", "import os\ndef test_victim(): assert not os.getenv('GITHUB_SHA')")
    with monkeypatch.context() as patch:
        patch.setenv("GITHUB_SHA", "abc123")
        patch.setenv("CUDA_VISIBLE_DEVICES", "0")
        suite.run("--gpushard", "-n2")
    found = bisect(gpushard, "-n4")
    assert found["verdict"] == "not-reproduced"
    assert [each.partition(":")[0] for each in found["differences"]] == [
        *("commit", "device", "neighbours")
    ]


def test_an_interrupt_or_the_time_budget_tells_what_is_known(suite, gpushard):
    suite.write(
        "test_1.py",
        f"""
        import os, pathlib, state, sys, time
        def test_pollutes():
            state.SEEN.add(1)
            if "test_0" not in sys.modules:
                pathlib.Path("left").touch()
                pathlib.Path({str(suite.path / "waiting")!r}).write_text(str(os.getpid()))
                time.sleep(60)
        """,
    )
    suite.write("test_z.py", "import state\ndef test_victim(): assert not state.SEEN")
    suite.run("--gpushard")
    assert gpushard("bisect", VICTIM, "--time-budget=0").exit_code == 3
    command = [sys.executable, "-m", "pytest_gpushard", "bisect", VICTIM, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        waiting = suite.path / "waiting"
        wait_for(lambda: waiting.exists() and waiting.read_text())
        trial = int(waiting.read_text())  # Bisect will take the file away.
        os.kill(process.pid, signal.SIGTERM)
        found = json.load(process.stdout)
    assert (process.returncode, found["verdict"], found["polluters"]) == (3, "unfinished", [])
    assert "test_1.py::test_pollutes" in found["suspects"]
    assert not is_running(trial)
    assert not (suite.path / "left").exists()


def test_a_polluter_of_files_is_found_and_the_checkout_stays(suite, gpushard, monkeypatch):
    monkeypatch.setattr(checkout, "_MAX_FOLDER_ENTRIES", 2)
    before = {f"{folder}/{name}": "old" for folder in ("data", "more") for name in "abc"}
    before |= {"gone": "old", "src/lib/table": "old"}
    for name, text in before.items():
        suite.write(name, text)
    (suite.path / "alias").symlink_to("data")
    # This is how setuptools installs a package as editable.
    package = suite.write("src/lib/__init__.py", "")
    suite.conftest(
        f"""
        import importlib.util, sys
        class Finder:
            def find_spec(name, path=None, target=None):
                if name == "lib":
                    return importlib.util.spec_from_file_location(name, {str(package)!r})
        sys.meta_path.append(Finder)
        """
    )
    suite.write(
        "test_1.py",
        """
        import lib, os, pathlib
        def test_tunes():
            os.system("mkdir cache && touch cache/best && rm gone")
            pathlib.Path("alias/a").write_text("new")
            pathlib.Path(lib.__file__).with_name("table").write_text("new")
            os.chdir("more")
            pathlib.Path("a").write_text("new")
            os.chdir("..")
        """,
    )
    suite.write(
        "test_z.py",
        """
        from pathlib import Path
        def test_victim():
            assert Path("gone").exists() and Path("src/lib/table").read_text() == "old"
            assert not Path("cache").exists()
        """,
    )
    for arguments in (["init", "-q"], ["add", "gone", "src"]):
        subprocess.run(["git", *arguments], cwd=suite.path, check=True)
    suite.run("--gpushard", "test_1.py", "test_z.py")  # Its leftovers make the victim fail alone.
    for name in ("data/a", "more/a"):
        suite.write(name, "the user's edit")

    def contents():
        files = (each for each in suite.path.rglob("*") if each.is_file())
        return {each: each.read_bytes() for each in files if ".gpushard" not in each.parts}

    left = contents()
    found = bisect(gpushard, "-n2")
    assert found["polluters"] == ["test_1.py::test_tunes"]
    assert {"cache", "cache/best", "gone", "src/lib/table"} <= set(found["leftovers"])
    assert {name: how for name, (_, how) in found["changed"].items()}.items() >= {
        "the file cache/best": "created",
        "the file data/a": "edited",
        "the file gone": "deleted",
        "the file src/lib/table": "edited",
    }.items()
    assert contents() == left


def test_what_trials_write_to_the_real_checkout_is_undone(suite, gpushard, monkeypatch):
    monkeypatch.setattr(checkout, "_MAX_FOLDER_ENTRIES", 2)
    before = dict.fromkeys(("data/a", "data/b", "data/c", "tree/a", "tree/deep/b"), "old")
    suite.write(
        "test_1.py",
        f"""
        import pathlib, shutil
        def test_writes():
            top, data = pathlib.Path({str(suite.path)!r}), pathlib.Path("data").resolve()
            (data / "a").write_text("new")
            (data / "b").replace(data / "c")
            (top / "tree/a").write_text("new")
            shutil.rmtree(top / "tree")
            (top / "cache/deep").mkdir(parents=True)
            (top / "cache/deep/best").touch()
        """,
    )
    suite.write(
        "test_z.py",
        f"import os\ndef test_victim(): assert not os.path.exists({str(suite.path / 'cache')!r})",
    )
    for name, text in before.items():
        suite.write(name, text)
    suite.run("--gpushard", "test_1.py", "test_z.py").assert_outcomes(passed=1, failed=1)
    shutil.rmtree(suite.path / "cache")
    before = {path: path.read_text() for path in map(suite.write, before, before.values())}
    assert bisect(gpushard)["polluters"] == ["test_1.py::test_writes"]
    assert {path: path.read_text() for path in before} == before
    assert not (suite.path / "cache").exists()


def test_a_test_that_did_not_fail_or_is_gone_is_a_usage_error(suite, gpushard, monkeypatch):
    assert "Download the receipt" in gpushard("bisect", VICTIM).output
    file = suite.write("test_z.py", "def test_victim(): assert False")
    suite.run("--gpushard")
    assert f"have a failure of {VICTIM}" in gpushard("bisect", "test_victim").output
    with monkeypatch.context() as patch:
        patch.chdir(suite.write("folder/notes.txt", "").parent)
        assert "fails-alone" in gpushard("bisect", f"../{VICTIM}", "-n4").output
    file.unlink()
    result = gpushard("bisect", VICTIM)
    assert (result.exit_code, "does not run here" in result.output) == (2, True)


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("assert [1, 2] == []", "AssertionError: assert ['a'] == []", True),
        ("OSError: no file /tmp/a1/x (errno 2)", "OSError: no file /var/b/x (errno 3)", True),
        ("AssertionError: got nan.", "AssertionError: got -inf.", True),
        ("AssertionError: got nan.", "AssertionError: got 3e+38.", True),
        ("KeyError: 'abc'", "KeyError: 'xyz'", True),
        ("RuntimeError: expected a float", "RuntimeError: out of memory", False),
        ("TypeError: bad", "ValueError: bad", False),
    ],
)
def test_the_same_failure_may_have_other_values(one, other, is_same):
    failure = Attempt("a", "failed", message=one, line=3)
    attempt = Attempt("a", "failed", message=other, line=3)
    assert is_same_failure(failure, attempt) is is_same
    assert not is_same_failure(failure, attempt._replace(line=4))
