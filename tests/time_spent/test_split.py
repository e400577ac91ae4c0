"""The parts add up, each moment counts once, and the advice names what can help."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.model import (
    Attempt,
    Closing,
    Group,
    Header,
    PlanRecord,
    Receipt,
    Usage,
    WorkerRecord,
)
from pytest_gpushard.time_spent import SPENT, Spent
from pytest_gpushard.time_spent.report import TimeSpent
from pytest_gpushard.time_spent.spans import spent_in

ALL_OFF = Usage(("autotune", "cache-dir", "compile-ahead", "preload", "workers"), cores=1)
TIMED = PlanRecord("p", 1.0, timed=1)


def ran(started, elapsed, worker="", phase="parallel", **spent):
    attachments = SPENT.holding(Spent(**spent)) if spent else {}
    return Attempt(
        "t.py::t", "passed", started, elapsed, worker=worker, phase=phase, attachments=attachments
    )


def receipt(wall, *attempts, usage=ALL_OFF, lives=(), plan=TIMED, shards=1, **header):
    return Receipt(
        Header("a", 0.0, group=Group(num_shards=shards), **header),
        plan,
        attempts=attempts,
        closing=None if wall is None else Closing("finished", 0, wall),
        workers=lives,
        usage=usage,
    )


def parts(*latest, earlier=()):
    return tuple(TimeSpent.of(latest, earlier).parts.values())


def advice(*latest):
    found = TimeSpent.of(latest, ()).advice
    return found and (found.change, round(found.seconds))


def test_compiling_inside_tuning_inside_a_fixture_counts_once():
    spans = [("triton", 3, 5), ("other", 2, 5), ("tuning", 1, 7), ("xla", 9, 12)]
    spent = spent_in([*spans, ("fixture model", 0.5, 8), ("fixtures", 0, 8)], 0, 10)
    assert spent == Spent(2, 3, {"other": 1, "triton": 2, "xla": 1}, 3, {"model": 1.5})


SPANS = st.tuples(
    st.sampled_from(["triton", "tuning", "fixtures", "fixture f"]), *[st.integers(-3, 23)] * 2
)


@given(st.lists(SPANS))
def test_each_second_goes_to_the_first_kind_that_covers_it(spans):
    def covered(kind):
        own = (range(start, end) for each, start, end in spans if each.startswith(kind))
        return set().union(*own) & set(range(20))

    spent = spent_in(spans, 0, 20)
    assert sum(spent.compiling.values()) == len(covered("triton"))
    assert spent.tuning == len(covered("tuning") - covered("triton"))
    assert spent.fixtures == len(covered("fixture") - covered("tuning") - covered("triton"))


def test_without_workers_start_up_lasts_until_the_first_test():
    test = ran(3, 16, fixtures=1, tuning=2, compiling={"xla": 4})
    assert parts(receipt(20, test)) == (3, 4, 2, 1, 9, 1)


def test_start_up_counts_for_each_worker_of_each_phase():
    lives = [
        WorkerRecord("gw0", 2, 12, ready=5),
        WorkerRecord("gw1", 2, 12, ready=6),
        WorkerRecord("gw2", 12, 20, ready=13, phase="serial"),
    ]
    tests = ran(5, 7, "gw0"), ran(6, 2, "gw1"), ran(13, 6, "gw2", "serial")
    assert parts(receipt(20, *tests, lives=lives, workers=2)) == (12, 0, 0, 0, 15, 13)


def test_a_killed_attempt_counts_beside_the_one_that_resumed_it():
    killed = receipt(None, ran(4, 6, "gw0"), ran(5, 1, "gw1"), workers=2)
    assert parts(killed) == (9, 0, 0, 0, 7, 4)
    assert parts(receipt(5, ran(2, 3)), earlier=[killed]) == (11, 0, 0, 0, 10, 4)


def test_what_an_old_receipt_lacks_is_unknown():
    old, new = receipt(20, ran(2, 18), usage=None, device="H100"), receipt(20, ran(2, 18, tuning=9))
    assert parts(old, new) == (4, None, None, None, 36, 0)
    assert list(TimeSpent.of([old], ()).lines()) == [
        "Workers' time, 20.0s: start-up 10%, compiling unknown, tuning unknown, "
        "fixtures unknown, tests 90%.",
        "The GPU's busy share is unknown.",
    ]


TIMES = st.floats(-5, 50) | st.sampled_from([float("nan"), float("inf"), 1e300])
NAMES = st.sampled_from(["", "gw0", "gw1", "gw2"])
TESTS = st.builds(
    lambda seconds, *more: ran(*more)._replace(
        attachments={"spent": [{"tuning": seconds, "fixtures": seconds}]}
    ),
    *(st.floats(-5, 50), TIMES, TIMES, NAMES, st.sampled_from(["parallel", "serial"])),
)


@given(
    st.floats(0, 50),
    st.integers(1, 3),
    st.lists(TESTS, max_size=5),
    st.lists(st.builds(WorkerRecord, NAMES, TIMES, TIMES, st.floats(0, 50)), max_size=3),
)
def test_the_parts_add_up_whatever_the_clocks_say(wall, workers, tests, lives):
    found = parts(receipt(wall, *tests, lives=lives, workers=workers))
    assert min(found) >= 0
    assert sum(found) == pytest.approx(workers * wall)


def test_the_busy_share_is_a_mean_over_time():
    shards = [receipt(wall, usage=Usage(gpu_busy=share)) for wall, share in ((30, 0.1), (10, 0.5))]
    assert TimeSpent.of(shards, ()).gpu_busy == 0.2


def test_each_saving_is_named_until_it_is_on():
    test = ran(0, 100, tuning=40, compiling={"triton": 30, "other": 20}, compiling_to_tune=10)
    unused = ("autotune", "cache-dir", "compile-ahead")
    named = [advice(receipt(100, test, usage=Usage(unused[on:], cores=3))) for on in range(4)]
    assert named == [("autotune", 50), ("cache-dir", 30), ("compile-ahead", 20), None]


def test_no_cache_is_named_that_the_job_has_chosen_and_no_pool_without_idle_cores():
    test = ran(0, 100, compiling={"triton": 90})
    assert advice(receipt(100, test, usage=ALL_OFF._replace(own_caches=("triton",)))) is None


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, ("workers", 75)),
        ({"gpu_busy": 0.4}, ("workers", 60)),
        ({"gpu_busy": 0.7}, None),
        ({"gpu_busy": None}, None),
        ({"cores": 1}, None),
        ({"unused": ()}, None),
    ],
)
def test_more_workers_need_cores_and_an_idle_gpu(change, expected):
    usage = ALL_OFF._replace(**{"cores": 8, "gpu_busy": 0.02} | change)
    tests = (ran(second, 1) for second in range(100))
    assert advice(receipt(100, *tests, usage=usage, device="H100")) == expected


def test_uneven_shards_need_timings_and_then_a_queue():
    def shards(**more):
        tests = [ran(second, 1) for second in range(100)]
        return [receipt(count, *tests[:count], shards=2, **more) for count in (100, 20)]

    assert advice(*shards(plan=PlanRecord("p"))) == ("timings", 40)
    assert advice(*shards()) == ("queue", 40)
    assert advice(*shards(queued=True)) is None
    assert advice(*shards(plan=TIMED._replace(resumes=("b",)))) is None
    assert advice(receipt(100, ran(0, 100), shards=2), shards()[1]) is None  # It is one long test.


def test_shards_that_mostly_start_up_should_be_fewer():
    shard = receipt(20, ran(16, 4), shards=4)
    assert TimeSpent.of([shard] * 4, ()).advice.text == (
        "Use 2 shards to pay for start-up less often, "
        "which would save up to 32.0s of GPU time in all, but take longer."
    )
    assert advice(shard, shard) is None  # Two are missing.
    assert advice(*[replace(shard, closing=None)] * 4) is None


def test_preloading_spares_only_the_later_workers():
    lives = [WorkerRecord(f"gw{n}", 10 * n, 10 * n + 10, 10 * n + 8, 7) for n in range(3)]
    assert advice(receipt(30, lives=lives)) == ("preload", 14)


def test_a_short_run_has_figures_but_no_lines():
    spent = TimeSpent.of([receipt(5, ran(0, 5, fixtures=4, shared={"a": 1, "b": 3}))], ())
    assert list(spent.lines()) == []
    assert "shared fixture 'b'" in spent.as_data()["advice"]["text"]
