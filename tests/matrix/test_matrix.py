"""``matrix shards``, ``matrix kernels``, and a merge that is given the matrix."""

import json

import pytest

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.matrix.rows import parse_matrix

VARIANTS = """
[tool.gpushard.configs]
h100 = { runner = ["self-hosted", "H100"], env = { ENABLE_TMA = 1 } }
rocm = { runner = "gfx942", paths = ["test_0.py"], optional = true }
"""


def shards(gpushard, *arguments):
    result = gpushard("matrix", "shards", *arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["include"], result.stderr


def test_each_row_runs_as_its_config_says(suite, gpushard, monkeypatch):
    suite.durations(dict.fromkeys(suite.files(3, 2), 25))
    suite.write("pyproject.toml", VARIANTS)
    suite.conftest("def pytest_runtest_call(): assert not os.getenv('OUTAGE')")
    monkeypatch.setenv("GITHUB_OUTPUT", str(suite.path / "outputs"))
    rows, _ = shards(gpushard, "--target-minutes=1")
    assert [(row["config"], row["num_shards"], row["runner"]) for row in rows] == [
        *[("h100", 3, ["self-hosted", "H100"])] * 3,
        ("rocm", 1, "gfx942"),
    ]
    name, _, matrix = (suite.path / "outputs").read_text().partition("=")
    assert (name, json.loads(matrix)) == ("matrix", {"include": rows})

    def run(row, *options):
        shard = f"--shard={row['shard']}/{row['num_shards']}"
        plan = f"--gpushard-expect-plan={row['plan']}"
        return suite.run(shard, f"--gpushard-config={row['config']}", plan, *options).ret

    assert run(rows[3], "-n1") == 0
    assert sorted(suite.ran()) == ["test_0.py::test_0", "test_0.py::test_1"]
    assert "ENABLE_TMA" not in suite.spans()["test_0"].environ
    result = gpushard("merge", "--matrix", matrix)
    assert (result.exit_code, "the matrix has config h100" in result.output) == (3, True)

    assert [run(row) for row in rows[:3]] == [0, 0, 0]
    assert suite.spans()["test_0"].environ["ENABLE_TMA"] == "1"
    monkeypatch.setenv("OUTAGE", "1")
    assert run(rows[3]) == 1
    assert gpushard("merge").exit_code == 1
    result = gpushard("merge", "--matrix", matrix)
    assert (result.exit_code, "1 unstable group failed" in result.output) == (0, True)


def test_limits_are_kept_and_explained(suite, gpushard):
    tests = suite.files(1, 300)
    suite.durations(dict.fromkeys(tests, 50))
    assert len(shards(gpushard, "--target-minutes=1", "--max-runners=999")[0]) <= 256
    rows, warning = shards(gpushard, "--target-minutes=1", "--max-runners=4")
    assert (len(rows), "Raise --max-runners" in warning) == (4, True)
    suite.durations(dict.fromkeys(tests, 1) | {tests[7]: 600})
    rows, warning = shards(gpushard, "--target-minutes=5")
    assert (len(rows), f"{tests[7]} alone takes 10m00s" in warning) == (2, True)


def test_without_timings_one_shard_records_them(suite, gpushard):
    suite.files(1, 1)
    (row,), warning = shards(gpushard, "--target-minutes=1")
    assert "one shard for now" in warning
    assert suite.run("--shard=1/1", f"--gpushard-expect-plan={row['plan']}").ret == 0


def test_an_empty_matrix_expects_nothing(suite, gpushard):
    assert gpushard("merge", "--matrix", '{"include": []}').exit_code == 0
    assert gpushard("merge", "--matrix", "{include: [{config: a, unstable: yes}]}").exit_code == 0
    assert gpushard("merge", "--matrix", "{include: [{config: a}]}").exit_code == 3
    assert gpushard("merge", "--matrix", "{include: [{unstable: 'False'}]}").exit_code == 3
    assert gpushard("merge", "--matrix", "").exit_code == 2


def test_kernels_are_assigned_by_their_own_configs_times(suite, gpushard):
    def assigned(*options):
        result = gpushard("matrix", "kernels", "a, b,c,a", "--max-runners=2", *options)
        return json.loads(result.stdout)["kernels"]

    assert assigned() == ["a,c", "b"]
    suite.durations({"bench.py::test[a]": 10, "bench.py::test_b": 1, "bench.py::test[c-8]": 2})
    assert assigned() == ["a", "b,c"]
    assert assigned("--config=mi325") == ["a,c", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{include: [", "line 1"),
        ("{rows: []}", '"include"'),
        ("{include: [7]}", "row 1"),
        ("{include: &a [*a]}", "alias"),
        ("[" * 5000, "nested too deeply"),
    ],
)
def test_bad_matrices(text, message):
    with pytest.raises(GpushardError, match=message):
        parse_matrix(text, "m")


def test_a_version_keeps_its_last_zero():
    assert parse_matrix("{include: [{py: 3.10, cuda: 12.4}]}", "m") == [
        {"py": "3.10", "cuda": 12.4}
    ]


@pytest.mark.parametrize("command", ["merge --matrix", "matrix filter"])
@pytest.mark.parametrize(
    "content",
    [
        *(b"", b" \r\n\t", b"\xef\xbb\xbf", b"\xff\xfe", b"\0\0", b"# No jobs.\n", b"---\n"),
        *(b"null", b"~", b'""', b"false", b"{}", b"[]", b"include:", b'{"include": {}}'),
        b'{"shard": [1, 2], "include": []}',
    ],
)
def test_what_a_failed_step_leaves_is_no_matrix(gpushard, pytester, command, content):
    (pytester.path / "matrix.json").write_bytes(content)
    result = gpushard(*command.split(), "matrix.json")
    assert (result.exit_code, "matrix.json" in result.stderr) == (2, True)


def test_a_matrix_that_the_filter_has_emptied_needs_no_receipt(gpushard, pytester):
    rows = gpushard("matrix", "filter", "{include: [{config: a}]}", "--label=test-config/b").stdout
    assert gpushard("merge", "--matrix", pytester.makefile(".json", rows)).exit_code == 0


def test_an_unstable_job_does_not_stand_in_for_a_stable_one(suite, gpushard):
    suite.files(1, 1)
    suite.run("--gpushard", "--gpushard-tag=runner=b")
    rows = "{include: [{runner: a}, {runner: b, unstable: true}]}"
    assert gpushard("merge", "--matrix", rows).exit_code == 3
