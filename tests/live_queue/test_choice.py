"""Which units a shard claims. No server is involved."""

from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.live_queue.choice import Chooser, Layout, Open, lay_out
from pytest_gpushard.model import PlanRecord
from pytest_gpushard.work import PARALLEL, SERIAL, Manifest, Unit


def layout_of(files, owners=None, serial=(), setup=0.0, workers=1):
    """Each file is a list of its tests' seconds. ``owners`` and ``serial`` refer to files."""
    keys, planned, units = [], [], {PARALLEL: [], SERIAL: []}
    for at, file in enumerate(files):
        for seconds in file:
            unit = Unit((len(keys),), f"{at}.py", seconds)
            units[SERIAL if at in serial else PARALLEL].append(unit)
            keys.append(f"{at}.py::{len(keys)}")
            planned.append(owners[at] if owners else 1)
    manifest = Manifest(PlanRecord(""), [], keys, owners=planned)
    return lay_out(manifest, units, lambda _: setup, workers)


class Queue:
    def __init__(self, layout, num_shards=3, setup=0.0):
        self.layout = layout
        stops = [share.stop for share in layout.shares]
        self.open = {start: Open(start, stop) for start, stop in zip([0, *stops], stops)}  # noqa: B905
        shards = range(1, num_shards + 1)
        self.choosers = {s: Chooser(layout, s, num_shards, lambda _: setup) for s in shards}

    def claim(self, shard, phase=PARALLEL):
        """Return the number of the file of each claimed test."""
        units = self.units = self.choosers[shard].choose(self.open.values(), phase)
        if units and units.stop < (old := self.open.pop(units.start)).stop:
            self.open[units.stop] = old._replace(start=units.stop)
        return [int(self.layout.keys[self.layout.units[u][0]].partition(".")[0]) for u in units]


@given(
    st.lists(st.lists(st.sampled_from([0, 0.005, 1, 30]), min_size=1, max_size=9), max_size=8),
    st.sampled_from([0.0, 2.0, 100.0]),
    st.randoms(use_true_random=True),
)
def test_every_test_is_claimed_once_and_in_its_own_phase(files, setup, chance):
    serial = {at for at in range(len(files)) if chance.random() < 0.3}
    layout = layout_of(files, [chance.randint(1, 3) for _ in files], serial, setup)
    assert Layout.unpack(layout.pack()) == layout
    queue, claimed = Queue(layout, setup=setup), []
    while queue.open:
        phase = chance.choice([PARALLEL, SERIAL, None])
        got = queue.claim(chance.randint(1, 3), phase)
        assert got or phase, "any shard must be able to finish the run alone"
        phases = {SERIAL if file in serial else PARALLEL for file in got}
        assert len(phases) <= 1, "a claim holds one phase, even if the shard takes any"
        assert phase is None or phases <= {phase}
        claimed += (test for unit in queue.units for test in layout.units[unit])
    assert sorted(claimed) == list(range(len(layout.keys)))


def test_own_files_come_first_and_then_those_of_whoever_has_most_left():
    queue = Queue(layout_of([[1], [5], [4, 4]], [1, 2, 3]))
    assert [queue.claim(1) for _ in range(5)] == [[0], [2], [1], [2], []]


def test_returned_units_come_before_all_others():
    queue = Queue(layout_of([[9], [1]], [1, 2]))
    queue.open[1] = queue.open[1]._replace(is_returned=True)
    assert queue.claim(1) == [1]


def test_a_shard_with_most_left_goes_on_to_its_own_next_phase():
    queue = Queue(layout_of([[50], [1, 1]], [1, 2], serial={0}))
    assert (queue.claim(1), queue.claim(1, None)) == ([], [0])


def test_claims_keep_files_whole_and_shrink_toward_the_end():
    queue = Queue(layout_of([[1] * 10] * 40), num_shards=2)
    claims = list(iter(lambda: queue.claim(1), []))
    assert claims[0] == [0] * 10 + [1] * 10
    assert claims[-5:] == [[39]] * 5


def test_a_file_is_not_cut_where_its_fixtures_cost_more_than_its_tests():
    queue = Queue(layout_of([[1] * 10] * 3, setup=20), setup=20)
    assert list(iter(lambda: queue.claim(1), [])) == [[file] * 10 for file in range(3)]


def test_long_tests_and_files_that_were_skipped_start_early():
    files = [[1, 1], [1, 1, 50], [0.001, 0.001]]
    assert [test for (test,) in layout_of(files, workers=2).units] == [5, 6, 4, 2, 3, 0, 1]
    # One worker keeps the order within a file, as it does without a queue.
    assert [test for (test,) in layout_of(files).units] == [5, 6, 2, 3, 4, 0, 1]
