"""What a store keeps, and what the history gets back from it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.history.packing import pack_receipts, unpack_receipts
from pytest_gpushard.model import GROWTH, Attempt, Closing, Growth, Header, Receipt
from pytest_gpushard.store.index import MAX_TIMINGS_BYTES, RE_RUN_SECONDS, Index, TimingsVersion

MOMENTS = st.integers(0, 50)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 4), MOMENTS), max_size=20), MOMENTS)
def test_a_commit_gets_the_same_timings_or_none_whatever_is_pushed_later(pushes, commit):
    index, now, answer = Index(), 0, []
    for number, (wait, tenths, its_commit) in enumerate(pushes):
        now += wait
        version = TimingsVersion(
            str(number), MAX_TIMINGS_BYTES // 10 * tenths, now, None, its_commit
        )
        index = index.with_timings(version)
        serving = [each.file for each in index.timings if each.serves(commit)]
        if now < commit:
            answer = [version.file]
            assert serving == answer
        assert serving in (answer, [])
        assert sum(each.size for each in index.timings) <= MAX_TIMINGS_BYTES


@pytest.mark.parametrize(("hours", "size"), [(6, 3_000), (1, 700_000), (5, 3_000_000)])
def test_a_busy_project_can_re_run_a_month_old_commit(hours, size):
    index, pushes = Index(), range(0, 2 * RE_RUN_SECONDS, hours * 3600)
    for now in pushes:
        if index.takes_timings(now):
            index = index.with_timings(TimingsVersion(str(now), size, now, None, now))
    assert any(each.serves(pushes[-1] - RE_RUN_SECONDS) for each in index.timings)
    assert pushes[-1] - index.timings[-1].since < 3 * 24 * 3600


ATTEMPTS = st.builds(
    lambda **fields: Attempt(**fields),
    key=st.text(st.characters(), max_size=5),
    outcome=st.sampled_from(["passed", "failed", "skipped", "xpassed"]),
    elapsed=st.sampled_from([0.0, 0.0012, 3.4, 560.0]),
    worker=st.sampled_from(["", "gw0", "gw1"]),
    final=st.booleans(),
    number=st.integers(1, 2),
    attachments=st.sampled_from([{}, GROWTH.holding(Growth("torch", "cuda:0", (512,), "leak"))]),
)


@given(st.lists(ATTEMPTS), st.sampled_from([None, Closing("maxfail", 1, 2.0)]))
def test_packing_keeps_each_workers_attempts(attempts, closing):
    receipt = Receipt(Header("id", 1.0), attempts=attempts, closing=closing)
    (unpacked,) = unpack_receipts(pack_receipts([receipt]), "a run")
    assert (unpacked.header, unpacked.closing) == (receipt.header, closing)
    by_worker = [sorted(each.attempts, key=lambda a: a.worker) for each in (receipt, unpacked)]
    assert by_worker[0] == by_worker[1]
