"""The search for a cause, on simulated tests whose cause is known."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.conditions import Conditions, Excess, Symptom
from pytest_gpushard.conditions.causes import CauseSearch, StoppedError, Try
from pytest_gpushard.kernels.autotune.steering import Choice

CONFIGS = ("a", "b", "c")


class Simulated:
    """``fails(test, conditions)`` decides each try. Each batch of tries is one process."""

    def __init__(self, fails, seed=0):
        self.fails, self.chance = fails, random.Random(seed)
        self.process = self.tries = 0

    def __call__(self, plan):
        self.process += 1
        return [self.try_once(wanted, place) for place, wanted in enumerate(plan)]

    def try_once(self, wanted, place):
        self.place, self.tries = place, self.tries + 1
        pins = {each.kernel: each.config for each in wanted.configs}
        self.configs = {k: pins.get(k, CONFIGS[wanted.turn % 3]) for k in ("forward", "backward")}
        self.input = random.Random(wanted.seed).random() if wanted.seed else 0.0
        choices = tuple(
            Choice(kernel, "key", config, tuple(each for each in CONFIGS if each != config))
            for kernel, config in self.configs.items()
        )
        seen = wanted._replace(generators={"torch": "state"}, configs=choices)
        if not self.fails(self, wanted):
            return Try("passed", seen, process=self.process)
        return Try(
            "failed", seen, Symptom(0, "error", Excess(0, 1, 2, 2 + self.input)), self.process
        )


def explain(fails, seed=0, recorded=Conditions()):  # noqa: B008
    return CauseSearch(Simulated(fails, seed)).explain(recorded)


@given(st.floats(0.001, 0.7))
def test_inputs_that_fail_at_any_rate_are_a_seed(rate):
    found = explain(lambda test, _: test.input < rate)
    assert found.cause == "seed"
    assert "2 times the tolerance (rtol=0, atol=1)" in found.evidence[1]
    assert 2 < float(found.evidence[2].rpartition("=")[2].rstrip(".")) <= 2.1 + rate


@given(st.floats(0.001, 0.999), st.integers())
def test_a_race_gets_no_other_cause_at_any_rate(rate, seed):
    found = explain(lambda test, _: test.chance.random() < rate, seed)
    assert found.cause == "nondeterministic" or not 0.1 < rate < 0.9
    assert found.cause in ("nondeterministic", "unknown")


@pytest.mark.parametrize("rate", [0.3, 1])
def test_a_race_names_its_remedy(rate):
    found = explain(lambda test, c: c.cure != "blocking" and test.chance.random() < rate)
    assert found.cause == "nondeterministic"
    assert found.evidence[1:] == (
        "Deterministic algorithms do not fix it.",
        "Blocking launches fix it.",
    )


@pytest.mark.parametrize("period", [2, 3])
def test_no_remedy_is_named_for_a_test_that_fails_at_regular_intervals(period):
    found = explain(lambda test, _: test.place % period == 0)
    assert found.evidence[1:] == (
        "Deterministic algorithms do not fix it.",
        "Blocking launches do not fix it.",
    )


@pytest.mark.parametrize("clean_tries", [0, 1])  # A new process has no free memory to fill.
@pytest.mark.parametrize("byte", [0xFF, 0x7F, 0xFE])
def test_memory_that_fails_with_any_one_dirt(byte, clean_tries):
    found = explain(lambda test, wanted: wanted.fill == byte and test.place >= clean_tries)
    assert found.cause == "uninitialized-memory"
    assert f"0x{byte:X}" in found.evidence[0]


@pytest.mark.parametrize("rate", [0.6, 1])
@pytest.mark.parametrize("bad", ["a", "c"])
def test_only_the_wrong_config_is_named_even_if_it_fails_with_only_some_inputs(bad, rate):
    found = explain(lambda test, _: test.configs["backward"] == bad and test.input < rate)
    assert (found.cause, found.evidence[:-1]) == (
        "autotune-config",
        (f"It fails when backward runs with {bad}.",),
    )


def test_rounding_that_tips_one_input_over_is_a_seed_and_no_config():
    found = explain(lambda test, _: test.input == 0 and test.configs["forward"] == "a")
    assert found.cause == "seed"


@pytest.mark.parametrize(
    "fails",
    [
        pytest.param(lambda test, _: True, id="broken"),
        pytest.param(lambda test, _: False, id="right"),
        pytest.param(lambda test, _: test.place == 0, id="first run in a process"),
        pytest.param(lambda test, _: test.place > 0, id="all later runs"),
        pytest.param(lambda test, _: test.process % 2, id="every other process"),
        pytest.param(lambda test, _: test.process % 3, id="two of three processes"),
    ],
)
def test_what_fits_no_cause_is_unknown_with_what_was_tried(fails):
    found = explain(fails)
    assert found.cause == "unknown"
    assert any("with the same random state" in line for line in found.evidence)


def test_a_remedy_that_breaks_the_test_in_another_way_is_not_judged():
    def run(plan):
        return [Try("other" if each.cure else "failed", each) for each in plan]

    found = CauseSearch(run).explain(Conditions())
    assert "Whether blocking launches fix it could not be told." in found.evidence


@given(st.floats(0.01, 0.9), st.integers())
def test_another_error_at_random_does_not_turn_a_seed_into_a_race(rate, seed):
    test = Simulated(lambda test, _: test.input < 0.3, seed)

    def run(plan):
        return [
            x._replace(result="other") if test.chance.random() < rate else x for x in test(plan)
        ]

    assert CauseSearch(run).explain(Conditions()).cause in ("seed", "unknown")


@pytest.mark.parametrize(
    ("with_nan", "cause"), [("failed", "uninitialized-memory"), ("other", "unknown")]
)
def test_an_unwritten_result_may_fail_at_another_line_with_zeros(with_nan, cause):
    def run(plan):
        return [Try(with_nan if x.fill else "other", x, Symptom(error=str(x.fill))) for x in plan]

    found = CauseSearch(run).explain(Conditions(fill=0xFF))
    assert found.cause == cause
    assert cause != "unknown" or "0 of 12 tries (not counting 12 that" in " ".join(found.evidence)


def test_a_search_that_is_stopped_claims_nothing():
    def fails(test, wanted):
        if test.tries > 40:
            raise StoppedError("the time was up")
        return not wanted.seed

    found = explain(fails)
    assert (found.cause, found.evidence[-1]) == (
        "unknown",
        "The search stopped, since the time was up.",
    )
