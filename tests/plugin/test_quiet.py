"""A run says nothing unless it has something to say."""

import pytest

from tests.git import commit, git

EVERYTHING = (
    *("--gpushard-resume", "--gpushard-repeat-new=3", "--gpushard-order=failures-first"),
    "--gpushard-compile-ahead",
)
DETAILS = ["*plan *% with timings*", "*nothing to resume*", "*repeating 0 new tests*", "* took *"]


@pytest.fixture(autouse=True)
def _one_committed_test(suite):
    suite.files(1, 1)
    suite.write(".gitignore", "*\n!test_*.py\n")
    git("init", "-q", "--initial-branch=main")
    commit()


def ours(result):
    return [line for line in result.outlines + result.errlines if line.startswith("gpushard")]


@pytest.mark.parametrize("options", [(), ("-n1",), ("-q",), EVERYTHING])
def test_a_one_test_run_prints_at_most_one_line(suite, options):
    result = suite.run("--gpushard", *options)
    result.assert_outcomes(passed=1)
    assert len(ours(result)) <= bool(options is EVERYTHING)


@pytest.mark.parametrize("option", ["-v", "--shard=1/1"])
def test_the_details_wait_for_a_verbose_or_sharded_run(suite, gpushard, option):
    suite.run("--gpushard")
    gpushard("merge", "--update-timings")
    assert ours(suite.run(*EVERYTHING, "--gpushard-dir=first")) == []
    suite.run(*EVERYTHING, "--gpushard-dir=second", option).stdout.fnmatch_lines_random(DETAILS)
