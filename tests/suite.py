"""Write a small suite, run pytest on it, and see what really ran."""

import json
import re
import subprocess
import sys
import textwrap
import time
from collections import namedtuple
from pathlib import Path

import pytest

from pytest_gpushard.receipts import read_receipt

NEIGHBOURS = (
    *("randomly", "pytest_cov", "timeout", "pytest-split", "pytest-shard", "dependency"),
    *("asyncio", "pytest_order", "html", "html_fixtures", "metadata", "flaky"),
)
_UNNEEDED = ("hypothesispytest", "unraisableexception")  # Each costs a run a good part of a second.
_OUR_TEST_MODULE = re.compile(r"tests(\.\w+)*\.test_\w+")

# The suite keeps a log of its own, so that no test has to take the plugin's word.
_WITNESS = """
import json, os, pathlib, time
import pytest

LOG = pathlib.Path(__file__).with_name("ran.log")
if "GPUSHARD_CONFIRMING" in os.environ:
    LOG = LOG.with_name("replayed.log")

@pytest.fixture(autouse=True)
def _witness(request):
    with LOG.open("a") as log:
        log.write(json.dumps(request.node.nodeid) + "\\n")
    started, environ = time.monotonic(), dict(os.environ)
    yield
    with LOG.with_name("spans.log").open("a") as log:
        span = [request.node.name, os.getpid(), started, time.monotonic(), environ]
        log.write(json.dumps(span) + "\\n")
"""


Span = namedtuple("Span", "name pid start end environ")


class Suite:
    def __init__(self, pytester):
        self.pytester = pytester
        self.path = pytester.path
        self.write("pytest.ini", "[pytest]\n")
        self.conftest("")

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text), encoding="utf-8")
        return file

    def conftest(self, text):
        self.write("conftest.py", _WITNESS + textwrap.dedent(text))

    def files(self, count, tests):
        """Plain files of plain tests. Returns the tests' ids."""
        for file in range(count):
            functions = [f"def test_{number}(): pass\n" for number in range(tests)]
            self.write(f"test_{file}.py", "".join(functions))
        return [f"test_{file}.py::test_{test}" for file in range(count) for test in range(tests)]

    def durations(self, seconds):
        self.write(".test_durations", json.dumps(seconds))

    def arguments(self, *arguments, beside=()):
        off = [name for name in (*NEIGHBOURS, *_UNNEEDED) if name not in beside]
        return [*(f"-pno:{name}" for name in off), *map(str, arguments)]

    def run(self, *arguments, beside=(), isolated=False):
        """``isolated`` starts a process, for what would harm ours or needs a fresh one."""
        arguments = self.arguments(*arguments, beside=beside)
        if isolated:
            return self.pytester.runpytest_subprocess(*arguments, timeout=120)
        # The plugin would take our hundreds of test modules for inputs, and read each of them.
        with pytest.MonkeyPatch.context() as patch:
            for name in list(filter(_OUR_TEST_MODULE.fullmatch, sys.modules)):
                patch.delitem(sys.modules, name)
            return self.pytester.runpytest_inprocess(*arguments)

    def replayed(self):
        """Like ``ran``, for the replays that resumed runs have started."""
        return self.ran("replayed.log")

    def ran(self, name="ran.log"):
        """The ids of the tests that started since the last call, in order."""
        log = self.path / name
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return [json.loads(line) for line in lines]

    def spans(self):
        """Where and when each test ran to its end, by name."""
        lines = (self.path / "spans.log").read_text().splitlines()
        return {span.name: span for span in (Span(*json.loads(line)) for line in lines)}

    def start(self, *arguments):
        """Start pytest in a session of its own, and do not wait for it."""
        command = [sys.executable, "-m", "pytest", *self.arguments(*arguments)]
        return subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def shards(self, total, *arguments, **options):
        """Run every shard, which must pass. Returns the ids that each ran."""
        ran = []
        for shard in range(1, total + 1):
            assert self.run(f"--shard={shard}/{total}", *arguments, **options).ret == 0
            ran.append(self.ran())
        return ran

    def receipt_paths(self):
        paths = (self.path / ".gpushard" / "runs").glob("*.jsonl")
        return sorted(paths, key=lambda path: read_receipt(path, print).header.started)

    def receipt(self):
        """The newest receipt."""
        return read_receipt(self.receipt_paths()[-1], print)


def together(shards):
    return sorted(test for shard in shards for test in shard)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
