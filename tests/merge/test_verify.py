"""The verdict agrees with what really ran, whatever each shard took to be its own."""

from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.merge.verdict import Status
from pytest_gpushard.merge.verify import verify
from pytest_gpushard.model import (
    Attempt,
    Closing,
    FileRecord,
    Group,
    Header,
    Origin,
    PlanRecord,
    Receipt,
)


def receipt(shard, total, owned, others=()):
    return Receipt(
        Header(f"id{shard}", shard, shard, Group(num_shards=total), Origin("c0ffee", run="1")),
        PlanRecord("abc"),
        [FileRecord("test_a.py", owned=tuple(owned), others=tuple(others))],
        [Attempt(f"test_a.py::{name}", "passed") for name in owned],
        Closing("finished", 0, 10),
    )


@given(st.lists(st.sets(st.integers(1, 3)), min_size=1, max_size=6), st.booleans())
def test_green_means_exactly_once(owners, parametrized):
    names = [f"test[{n}]" if parametrized else f"test_{n}" for n in range(len(owners))]
    tests = dict(zip(names, owners, strict=True))
    verdict = verify(
        receipt(
            shard,
            3,
            [name for name in names if shard in tests[name]],
            [name for name in names if shard not in tests[name]],
        )
        for shard in (1, 2, 3)
    )
    wrong = {f"test_a.py::{name}" for name, shards in tests.items() if len(shards) != 1}
    assert (verdict.status is Status.PASSED) == (not wrong)
    assert {test for each in verdict.groups[0].problems for test in each.tests} == wrong


def test_items_with_one_id_are_counted():
    twice = receipt(1, 1, ["test", "test"])
    assert verify([twice]).status is Status.PASSED
    assert verify([replace(twice, attempts=twice.attempts[:1])]).status is Status.INCOMPLETE


def test_jobs_that_look_alike_do_not_hide_each_other():
    first = receipt(1, 1, ["test"])
    second = replace(first, header=replace(first.header, id="other", platform="linux py3.13"))
    assert [each.kind for each in verify([first, second]).groups[0].problems] == ["ambiguous-shard"]
