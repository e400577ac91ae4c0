"""Define the history's tables, and open and migrate its file."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_gpushard.errors import GpushardError, NewerVersionError
from pytest_gpushard.model import Outcome, is_possible
from pytest_gpushard.modes import MODES
from pytest_gpushard.support import files

if TYPE_CHECKING:
    from sqlite_utils import Database


APPLICATION_ID = int.from_bytes(b"gpus", "big")
"""Tells our files from other programs' databases."""

COUNTS_FLAKES = f"mode IN ({', '.join(repr(m.name) for m in MODES.values() if m.counts_flakes)})"
GIVES_TIMINGS = f"mode IN ({', '.join(repr(m.name) for m in MODES.values() if m.gives_timings)})"
"""Conditions on the table ``receipts``."""

OUTCOMES: tuple[Outcome, ...] = ("passed", "skipped", "xfailed", "xpassed", "failed", "error")
"""An outcome is stored as its place here. Failures come last, so that one index holds them."""

PASSED = "outcome IN (0, 3)"
SKIPPED = "outcome = 1"
FAILED = "outcome >= 4"
MAY_BE_FLAKE = f"({FAILED} AND NOT victim)"
PLAIN_PASS = "(outcome = 0 AND final AND number = 1)"
"""Conditions on the table ``attempts``. Each says in SQL what ``Attempt`` says in Python."""

MIGRATIONS: list[tuple[str, ...]] = [
    (
        f"PRAGMA application_id = {APPLICATION_ID}",
        "CREATE TABLE tests (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE)",
        """CREATE TABLE receipts (
            id INTEGER PRIMARY KEY,
            header_id TEXT NOT NULL UNIQUE,
            config TEXT NOT NULL,
            mode TEXT NOT NULL,
            tags TEXT NOT NULL, -- JSON
            group_name TEXT NOT NULL,
            shard INTEGER NOT NULL,
            num_shards INTEGER NOT NULL,
            commit_id TEXT NOT NULL,
            branch TEXT NOT NULL,
            run TEXT NOT NULL,
            run_attempt INTEGER NOT NULL,
            device TEXT NOT NULL,
            started REAL NOT NULL,
            attempt_count INTEGER NOT NULL,
            stop_reason TEXT -- NULL when the receipt was cut off
        )""",
        # The key keeps a receipt's rows together and finds one test's among them, so neither
        # pruning nor the record of a single test needs a second copy of the table as an index.
        """CREATE TABLE attempts (
            receipt INTEGER NOT NULL REFERENCES receipts (id),
            test INTEGER NOT NULL REFERENCES tests (id),
            position INTEGER NOT NULL,
            outcome INTEGER NOT NULL,
            number INTEGER NOT NULL,
            final INTEGER NOT NULL,
            victim INTEGER NOT NULL, -- it failed through other tests
            listed INTEGER NOT NULL, -- a list disabled the test in this job
            elapsed_us INTEGER, -- NULL when impossible
            own_us INTEGER,
            message TEXT, -- failures only
            PRIMARY KEY (receipt, test, position)
        ) WITHOUT ROWID""",
        "CREATE INDEX failures ON attempts (receipt, test) WHERE outcome >= 4",
        "CREATE INDEX listed ON attempts (receipt, test) WHERE listed",
        # A running sum, so that a rate needs no walk through millions of passes.
        """CREATE TABLE passes (
            config TEXT NOT NULL,
            test INTEGER NOT NULL REFERENCES tests (id),
            count INTEGER NOT NULL,
            PRIMARY KEY (config, test)
        ) WITHOUT ROWID""",
        """CREATE TABLE leaks (
            receipt INTEGER NOT NULL REFERENCES receipts (id),
            test INTEGER NOT NULL REFERENCES tests (id),
            probe TEXT NOT NULL,
            device TEXT NOT NULL,
            bytes INTEGER NOT NULL -- for each run
        )""",
        """CREATE TABLE horizons (
            config TEXT NOT NULL,
            mode TEXT NOT NULL,
            started REAL NOT NULL, -- of the newest receipt that was pruned
            PRIMARY KEY (config, mode)
        )""",
    ),
    # 1 if no other test had run in the attempt's process, 0 if one had, and NULL in older rows.
    ("ALTER TABLE attempts ADD fresh INTEGER",),
    # 1 if a new test failed this try under repeat-new, 0 if not, and NULL in older rows.
    ("ALTER TABLE attempts ADD failed_try INTEGER",),
    # Earlier versions left the unexpected passes out of the running sums.
    (
        """INSERT INTO passes SELECT config, test, count(*)
        FROM receipts JOIN attempts ON receipt = id
        WHERE mode IN ('normal', 'rerun-disabled-tests') AND outcome = 3 GROUP BY config, test
        ON CONFLICT (config, test) DO UPDATE SET count = count + excluded.count""",
    ),
    (
        """CREATE TABLE explanations (
            test INTEGER PRIMARY KEY REFERENCES tests (id),
            found REAL NOT NULL,
            cause TEXT NOT NULL,
            evidence TEXT NOT NULL -- JSON
        )""",
    ),
]
"""Step N takes a file from version N to N + 1. Append steps, and never edit a released one."""

StoredText = str | bytes


def pack_text(text: str) -> StoredText:
    """Return text for storage. Text with a NUL or a lone surrogate becomes a blob."""
    try:
        data = text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-8", "surrogatepass")
    return data if "\0" in text else text


def unpack_text(value: StoredText) -> str:
    """Return the text that ``pack_text`` stored."""
    return value if isinstance(value, str) else value.decode("utf-8", "surrogatepass")


def pack_seconds(seconds: float) -> int | None:
    """Return whole microseconds, which are smaller to store, or None for an impossible time."""
    return round(seconds * 1e6) if is_possible(seconds) else None


def unpack_seconds(microseconds: int) -> float:
    """Return the seconds that ``pack_seconds`` stored."""
    return microseconds / 1e6


def pack_count(count: int) -> int:
    """Return the count, or 0 if it is negative or too large for SQLite."""
    return count if 0 <= count < 1 << 63 else 0


@contextmanager
def connect(path: Path) -> Iterator["Database"]:
    """Open the history for the block, creating or migrating it if needed."""
    from sqlite_utils import Database

    with files.locked(Path(f"{path}.lock")):
        try:
            with closing(sqlite3.connect(path, timeout=files.LOCK_SECONDS)) as connection:
                database = Database(connection, execute_plugins=False)
                _bring_up_to_date(database, path)
                yield database
        except sqlite3.DatabaseError as error:
            raise _explain(error, path) from None


@contextmanager
def transaction(database: "Database") -> Iterator[None]:
    """Commit all of the block's changes or none, even if the process is killed."""
    with database.conn:
        database.conn.execute("BEGIN IMMEDIATE")
        yield


def _bring_up_to_date(database: "Database", path: Path) -> None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    (application,) = database.execute("PRAGMA application_id").fetchone()
    if version > len(MIGRATIONS):
        raise NewerVersionError(path, version, len(MIGRATIONS))
    is_ours = application == APPLICATION_ID and version > 0
    if not is_ours and (version or database.table_names()):
        raise GpushardError(
            f"{path} is another program's database, not a gpushard history. "
            "Move it away, or choose another folder with the dir setting."
        )
    if version < len(MIGRATIONS):
        with transaction(database):
            for statement in chain.from_iterable(MIGRATIONS[version:]):
                database.execute(statement)
            database.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")


def _explain(error: sqlite3.DatabaseError, path: Path) -> GpushardError:
    # Before Python 3.11 the text is all that tells a lost table from a full disk.
    if isinstance(error, sqlite3.OperationalError) and "no such" not in str(error):
        return GpushardError(
            f"cannot use the history {path}: {error}. "
            "Choose a folder that can be written, and has room, with the dir setting."
        )
    return GpushardError(
        f"the history {path} is damaged ({error}). Restore it, or delete it: "
        "the next merge starts a new one, and the timings file is not affected."
    )
