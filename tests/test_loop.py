"""A fixed set of draws from the generated test of the whole loop."""

import sys

import pytest

from tests.loop.draws import draw_still
from tests.loop.queue_play import play_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")

# The later ones each catch a fault that the product once had.
SEEDS = [*range(5), 13, 19, 81, 142, 178, 207, 274, 311, 702]
SEEDS += [104]  # It kills the controller, and resumes.
SEEDS += [51]  # It repeats a new test.
SEEDS += [55, 75, 45, 295]  # A queue: killed, paused, a restarted server, and sets in the timings.
SEEDS += [1156]  # It bisects, and the polluter's parameters come from a set.


@pytest.mark.parametrize("seed", SEEDS)
def test_the_merge_agrees_with_what_really_ran(tmp_path, seed):
    play = play_for(draw_still(seed), tmp_path)
    assert play.run() == [], "\n".join(play.transcript)
