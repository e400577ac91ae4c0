"""Stress and replay on a real NVIDIA GPU, with the benchmark's planted bugs."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from pytest_gpushard.model import EXPLANATIONS

pytestmark = pytest.mark.skipif(
    not (shutil.which("nvidia-smi") and find_spec("torch") and find_spec("triton")),
    reason="needs an NVIDIA GPU, torch and Triton",
)

PLANTED = Path(__file__).parents[2] / "benchmarks" / "planted" / "bugs.py"


def test_stress_fails_the_planted_bugs_with_their_causes_and_no_right_test(suite):
    shutil.copy(PLANTED, suite.path / "test_bugs.py")
    # These two races need not show, or may be too rare to name.
    racy = "not last_writer and not atomics or split"
    suite.run("--gpushard-mode=stress", "--tb=line", "-k", racy, isolated=True)
    for attempt in suite.receipt().attempts:
        name = attempt.key.partition("::test_")[2].replace("_", "-")
        if name.startswith("right"):
            assert attempt.passed, name
        else:
            (explanation,) = EXPLANATIONS.of(attempt)
            assert name.startswith(explanation.cause), explanation


def test_a_replay_draws_the_same_numbers_on_the_gpu(suite):
    suite.write(
        "test_a.py",
        """
        import pytest, torch
        @pytest.mark.parametrize("case", ["starts CUDA", "finds it started"])
        def test(case):
            print(torch.randn(3, device="cuda").tolist(), file=open("drawn.log", "a"))
            assert 0
        """,
    )
    suite.run("--gpushard", isolated=True)
    suite.run("test_a.py::test", f"--gpushard-replay={suite.receipt().source}", isolated=True)
    first, second, *replayed = (suite.path / "drawn.log").read_text().splitlines()
    assert first != second
    assert replayed == [first, second]
