"""Fill a store with 200 runs of 100,000 tests, and time a shard's read beside a plain file's.

Each run brings new timings, and goes to a folder and to a git repository on the same disk. The read
has nothing cached. A real network adds the time to download about 1 MB.
"""

import functools
import lzma
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from common import check_targets, measure, print_table

from pytest_gpushard.history.packing import pack_receipts
from pytest_gpushard.model import Attempt, FileTimings, Header, Receipt, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.access import Addition, open_store
from pytest_gpushard.store.index import StoredRun
from pytest_gpushard.timings import native

FILES, RUNS, SHARDS = 500, 200, 16
MAX_SECONDS, MAX_MEGABYTES = 3, 200
READ = """
import sys, time, pathlib
from pytest_gpushard.settings.loader import load_settings
from pytest_gpushard.timings import load_table
started, here = time.perf_counter(), pathlib.Path.cwd()
settings = load_settings(here, here, {"store": sys.argv[1], "shard": "1/2"}, {})
table = load_table(settings, print).table
print(sum(len(file.tests) for file in table.files.values()), time.perf_counter() - started)
"""


def make_run() -> tuple[bytes, bytes]:
    """Return one run and its timings. Each file has 20 functions of 10 cases, with random names."""
    chance, files, attempts = random.Random(0), {}, []
    words = [
        "".join(chance.choices("abcdefghilmnoprstu", k=chance.randint(3, 9))) for _ in range(3000)
    ]
    for _ in range(FILES):
        file = f"tests/{chance.choice(words)}/test_{'_'.join(chance.sample(words, 2))}.py"
        functions = ["_".join(chance.sample(words, 3)) for _ in range(20)]
        cases = [f"{chance.choice(words)}-{2 ** chance.randint(1, 12)}-{n}" for n in range(10)]
        tests = {
            f"test_{f}[{c}]": chance.lognormvariate(-2, 2) for f, c in product(functions, cases)
        }
        files[file] = FileTimings(tests)
        attempts += (Attempt(f"{file}::{name}", "passed", 0, each) for name, each in tests.items())
    size = len(attempts) // SHARDS
    receipts = [
        Receipt(Header(str(shard), 0), attempts=attempts[shard * size : (shard + 1) * size])
        for shard in range(SHARDS)
    ]
    return pack_receipts(receipts), native.render({"default": TimingTable(files)}).encode()


def git(folder: Path, *arguments: object) -> None:
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com"]
    subprocess.run(["git", *identity, *map(str, arguments)], cwd=folder, check=True)


def read_seconds(project: Path, store: str) -> float:
    shutil.rmtree(project / ".gpushard", ignore_errors=True)
    count, seconds = measure([sys.executable, "-c", READ, store], project).output.split()
    if int(count) != FILES * 200:
        sys.exit(f"{store} gave the times of {count} tests")
    return float(seconds)


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def main() -> None:
    run, timings = make_run()
    # Compressing once saves minutes. The random tail keeps git from storing two files as one.
    compress = functools.cache(lzma.compress)
    lzma.compress = lambda data, preset: compress(data, preset=preset) + os.urandom(8)
    with tempfile.TemporaryDirectory(prefix="gpushard-benchmark-") as name:
        project, remote, folder = (Path(name, each) for each in ("project", "remote", "folder"))
        git(Path(name), "init", "-q", project)
        git(Path(name), "init", "-q", "--bare", remote)
        git(remote, "config", "gc.auto", 0)
        git(project, "remote", "add", "origin", remote)
        places = {"git": "git:data", "folder": folder}
        for number, place in product(range(RUNS), places.values()):
            stored = StoredRun("default", "normal", number, (str(number),), str(number))
            with open_store(Settings(project, {"store": place})) as store:
                store.add(functools.partial(Addition, [(stored, run)], timings), RUNS)
                index = store.index
        time.sleep(1)  # A commit's date has whole seconds.
        git(project, "commit", "-q", "--allow-empty", "-m", "The commit under test")
        git(remote, "-c", "pack.window=0", "gc", "-q", "--prune=now")
        sizes = {"git": megabytes(remote), "folder": megabytes(folder)}
        seconds = {kind: read_seconds(project, str(place)) for kind, place in places.items()}
        (project / native.FILE_NAME).write_bytes(timings)
        plain = read_seconds(project, "off")
    rows = [[k, f"{s:.2f}", f"{s / plain:.1f}", f"{sizes[k]:.0f}"] for k, s in seconds.items()]
    rows.append(["committed file", f"{plain:.2f}", "1.0", f"{len(timings) / 1e6:.0f}"])
    print_table(["timings from", "s to read", "ratio", "MB"], rows)
    print(
        f"\nThe store kept {len(index.runs)} runs and {len(index.timings)} versions of the timings."
    )
    check_targets(
        {
            f"a shard reads in under {MAX_SECONDS} s": max(seconds.values()) < MAX_SECONDS,
            f"under {MAX_MEGABYTES} MB": max(sizes.values()) < MAX_MEGABYTES,
            f"all {RUNS} runs are kept": len(index.runs) == RUNS,
        }
    )


if __name__ == "__main__":
    main()
