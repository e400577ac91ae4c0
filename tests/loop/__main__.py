"""Play many seeds: ``python -m tests.loop FIRST_SEED COUNT [JOBS]``."""

import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from tests.loop.draws import draw
from tests.loop.queue_play import play_for


def play(seed):
    with tempfile.TemporaryDirectory() as folder:
        game = play_for(draw(seed), Path(folder))
        try:
            complaints = game.run()
        except subprocess.TimeoutExpired:
            complaints = ["a run did not end"]
    if complaints:
        print(f"seed {seed}: {complaints}", flush=True)
        print(*game.transcript, sep="\n", file=sys.stderr, flush=True)
        return "wrong"
    return "green" if game.is_green else "red"


if __name__ == "__main__":
    first, count, *jobs = map(int, sys.argv[1:])
    # The default of newer Pythons, a fork server, cannot import a package's __main__.
    with ProcessPoolExecutor(*jobs, mp_context=get_context("fork")) as pool:
        results = Counter(pool.map(play, range(first, first + count)))
    print(dict(results))
    sys.exit(bool(results["wrong"]))
