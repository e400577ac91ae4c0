"""One project that uses every feature, and its way through a day and a night of CI."""

import json
from pathlib import Path
from xml.etree import ElementTree

PROBLEMS = Path(__file__).parent.parent / "data/samples/problems.json"
SETTINGS = f"""
[tool.gpushard]
serial = ["runtime/**"]
together = ["*::TestChain"]
cache = "fresh"
memory-share = true
disabled = ["disabled.json"]
problems = '{PROBLEMS}'
repeats = 3
tolerance = "900%"
tag = ["backend=torch"]

[tool.gpushard.configs.big]
env = {{ SIZE = "1024" }}
"""
ON_THE_HOST = "def make(size): return bytearray(size)\ndef work(data): return data.count(1)"
ON_THE_GPU = """
import torch
def make(size): return torch.ones(size, device="cuda", dtype=torch.uint8)
def work(data): return data + data
"""
TESTS = """
import os, pytest
from kernels import make, work
KEPT = []

@pytest.mark.parametrize("n", range(6))
def test_plain(n): work(make(int(os.environ["SIZE"])))

class TestChain:
    def test_first(self): KEPT.append(None)
    def test_second(self): assert KEPT

def test_flaky(): assert open("ran.log").read().count("test_flaky") > 1
def test_leaky(): KEPT.append(make(8 << 20))
def test_disabled(): assert 0
def test_quarantined(): assert 0

@pytest.mark.gpus(64)
def test_on_many_gpus(): assert 0

@pytest.mark.gpu_regression
@pytest.mark.gpu_problems("attention")
def test_speed(gpu_benchmark, gpu_problem):
    data = make(gpu_problem["M"] << 10)
    gpu_benchmark(lambda: work(data), bytes=len(data))
"""
DISABLED = [
    {"test": "test_ops.py::test_disabled"},
    {"test": "test_ops.py::test_quarantined", "action": "quarantine"},
]


def go_through_it_all(suite, gpushard, kernels, *options):
    """Returns the day's benchmark result."""
    suite.write("pyproject.toml", SETTINGS)
    suite.write("kernels.py", kernels)
    suite.write("test_ops.py", TESTS)
    suite.write("runtime/test_cache.py", "def test_cache(fresh_kernel_cache): pass")
    suite.write("disabled.json", json.dumps({"version": 1, "tests": DISABLED}))

    def job(*more):
        return suite.run("--gpushard-config=big", "--reruns=1", *options, *more, isolated=True).ret

    def merge(*more):
        data = json.loads(gpushard("merge", "--json", *more).stdout)
        return data, {group["mode"]: group for group in data["groups"]}

    assert [job("--shard=1/2"), job("--shard=2/2")] == [0, 0]
    reports = ("--junit=all.xml", "--results=results.json", "--html=report.html")
    data, groups = merge("--update-timings", "--update-baseline", *reports)
    assert (data["exit_code"], data["unmatched"]) == (0, [])
    assert groups["normal"]["outcomes"] == {"passed": 12, "skipped": 2, "excused": 1}
    assert [each["test"] for each in groups["normal"]["flaky"]] == ["test_ops.py::test_flaky"]
    assert Path("gpushard-memory.json.gz").exists() == (kernels == ON_THE_GPU)
    assert len(ElementTree.parse("all.xml").findall(".//testcase")) == 15
    assert "test_flaky" in Path("report.html").read_text(encoding="utf-8")
    assert "test_flaky" in gpushard("flaky").stdout
    assert gpushard("doctor", "--config=big").exit_code == 0

    matrix = gpushard("matrix", "shards", "--target-minutes=60").stdout
    (row,) = json.loads(matrix)["include"]
    planned = ("--shard=1/1", f"--gpushard-expect-plan={row['plan']}")
    assert job(*planned, "--gpushard-mode=mem-leak-check") == 1
    assert job(*planned, "--gpushard-mode=rerun-disabled-tests") == 0
    data, groups = merge()
    assert [each["test"] for each in groups["mem-leak-check"]["failures"]] == [
        "test_ops.py::test_leaky"
    ]
    assert groups["rerun-disabled-tests"]["outcomes"] == {"excused": 2}
    assert merge("--matrix", matrix)[0]["problems"][0]["kind"] == "missing-group"
    (result,) = json.loads(Path("results.json").read_text())["results"]
    return result
