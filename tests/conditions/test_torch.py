"""Seeds, dirty memory and tolerances with the real torch, on the CPU."""

import json
from importlib.util import find_spec

import pytest

from pytest_gpushard.model import EXPLANATIONS
from pytest_gpushard.stress import STRESSED

pytestmark = pytest.mark.skipif(not find_spec("torch"), reason="tox's `vouched` has torch")

TESTS = """
    import pytest, torch
    from torch import empty, manual_seed

    def test_seed():
        manual_seed(0)
        torch.testing.assert_close(torch.rand(2), torch.full([2], 0.5), rtol=0, atol=0.4)

    def test_seed_of_its_own_generator():
        values = torch.rand(2, generator=torch.Generator().manual_seed(0))
        assert values.allclose(torch.tensor(0.5), 0, 0.4)

    def test_memory(): assert empty(100).mul_(0).sum() == 0
    def test_memory_maximum(): assert torch.ones(9).fmax(torch.ones(1).new_empty(9)).max() == 1
    def test_memory_unwritten():
        assert torch.allclose(torch.empty_like(torch.ones(9)), torch.ones(9))

    def test_right():
        manual_seed(1)
        seed, first = torch.initial_seed(), torch.rand(3)
        manual_seed(seed)
        assert first.equal(empty(3).uniform_())

    def test_right_fixed():
        manual_seed(0)
        assert torch.randint(10**6, []) == 136044

    @pytest.fixture(scope="class")
    def calls():
        class Counting(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                seen.append(function)
                return function(*args, **kwargs or {})
        seen = []
        with Counting(): yield seen

    class TestUnderAMode:
        def test_right_unseen(self, calls): assert calls == []
"""


def test_stress_finds_seeds_and_uninitialized_memory(suite):
    suite.write("test_a.py", TESTS)
    suite.run("--gpushard-mode=stress", "--tb=line", "-n0", isolated=True)
    attempts = {each.key.partition("::test_")[2]: each for each in suite.receipt().attempts}
    causes = {name: each for name, a in attempts.items() for each in EXPLANATIONS.of(a)}
    assert {name: each.cause for name, each in causes.items()} == {
        **dict.fromkeys(["seed", "seed_of_its_own_generator"], "seed"),
        **dict.fromkeys(["memory", "memory_maximum", "memory_unwritten"], "uninitialized-memory"),
    }
    for name in ("seed", "seed_of_its_own_generator"):
        assert "times the tolerance (rtol=0, atol=0.4)" in causes[name].evidence[1]
    assert STRESSED.of(attempts["right"]) == STRESSED.of(attempts["right_unseen"]) == ((50, ""),)
    assert STRESSED.of(attempts["right_fixed"]) == ((50, "fixed-values"),)


def test_a_remedy_may_import_a_library_that_is_followed(suite):
    """The switch for deterministic algorithms imports `numpy.random`."""
    test = "import torch\ndef test_a(): assert torch.are_deterministic_algorithms_enabled()"
    suite.write("test_a.py", test)
    suite.run("--gpushard-mode=stress", "--tb=line", "-n0", isolated=True)
    (found,) = EXPLANATIONS.of(suite.receipt().attempts[-1])
    assert found.cause == "nondeterministic"
    assert found.evidence[1] == "Deterministic algorithms fix it."


def test_bisect_names_a_read_of_memory_that_only_an_earlier_try_has_freed(suite, gpushard):
    suite.write(
        "test_a.py",
        """
        import torch
        FREED = []
        def test():
            leftover = torch.empty(1).item() if FREED else 0.0
            FREED.append(1)
            assert not leftover > 1e30
            torch.testing.assert_close(leftover + 1, 1.0)
        """,
    )
    assert suite.run("--gpushard-mode=stress", isolated=True).ret == 1
    result = gpushard("bisect", "test_a.py::test", "--json")
    assert json.loads(result.stdout)["cause"] == "uninitialized-memory"
