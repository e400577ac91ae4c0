"""Add receipts to the history, prune it, and read durations, failed tries, leaks and causes."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_gpushard import walltime
from pytest_gpushard.history.schema import (
    COUNTS_FLAKES,
    FAILED,
    GIVES_TIMINGS,
    OUTCOMES,
    PASSED,
    PLAIN_PASS,
    StoredText,
    connect,
    pack_count,
    pack_seconds,
    pack_text,
    transaction,
    unpack_seconds,
    unpack_text,
)
from pytest_gpushard.keys import join_key, split_key
from pytest_gpushard.model import EXPLANATIONS, Explanation, Header, Receipt
from pytest_gpushard.modes import RERUN_DISABLED

if TYPE_CHECKING:
    from sqlite_utils import Database


MAX_MESSAGE = 300
"""How many characters of a failure's message are kept."""
_CODES = {outcome: code for code, outcome in enumerate(OUTCOMES)}
_BOUNDARY = re.compile(r"/|::|\[|$")
_NEWEST_FIRST = "ORDER BY started DESC, header_id DESC"
_Series = tuple[StoredText, StoredText]
"""A config and a mode. Each pair keeps its own runs."""
_NOT_ITS_ORDER = Explanation("unknown", ("It passed in a replay of the order that it failed in.",))
FindMoves = Callable[[Iterable[str]], Mapping[str, str]]
"""Takes paths, and gives the new path of each that has moved."""


class FailedTry(NamedTuple):
    """Names a new test that failed a try under ``repeat-new``, with its group and commit."""

    group: str
    commit: str
    key: str
    message: str


class _StoredReceipt(NamedTuple):
    """Holds the columns of ``receipts`` that pruning reads."""

    id: int
    started: float
    run: StoredText
    commit_id: StoredText
    group_name: StoredText
    shard: int
    num_shards: int


@contextmanager
def open_history(path: Path) -> Iterator["History"]:
    """Open or create the history at ``path``. Other processes wait until the block ends."""
    with connect(path) as database:
        yield History(database)


def record_explanation(path: Path, key: str, explanation: Explanation) -> None:
    """Keep a test's cause, found just now, in the history at ``path`` if there is one."""
    if path.is_file():
        with open_history(path) as history, transaction(history.database):
            history.explain(key, explanation, walltime.now())


def explanations_in(receipt: Receipt) -> dict[str, Explanation]:
    """Return what a receipt knows of its tests' causes, by key."""
    attached = {
        attempt.key: each
        for attempt in receipt.attempts
        if attempt.attachments
        for each in EXPLANATIONS.of(attempt)
    }
    return dict.fromkeys(receipt.replayed, _NOT_ITS_ORDER) | attached


class History:
    """Reads and changes an open history. ``open_history`` provides one."""

    def __init__(self, database: "Database") -> None:
        self.database = database

    def add(self, receipts: Iterable[Receipt]) -> int:
        """Store the receipts, all or none, and return how many changed the history.

        Skip a receipt that was pruned earlier, or that is already stored and has not grown.
        """
        added = replaced = 0
        with transaction(self.database):
            tests = self.ids_by_key()
            for receipt in self._within_horizon(list(receipts)):
                stored = self.database.execute(
                    "SELECT id, attempt_count, stop_reason NOT NULL FROM receipts "
                    "WHERE header_id = ?",
                    [pack_text(receipt.header.id)],
                ).fetchone()
                if stored is None:
                    added += 1
                elif (len(receipt.attempts), receipt.closing is not None) > stored[1:]:
                    # The stored copy was cut off earlier than this one.
                    self._delete(stored[0])
                    replaced += 1
                else:
                    continue
                row = self._insert_header(receipt)
                self._insert_attempts(row, receipt, tests)
                self._insert_leaks(row, receipt, tests)
                for key, explanation in explanations_in(receipt).items():
                    self.explain(key, explanation, _start_of(receipt.header))
            if replaced:
                self._delete_orphans()
        return added + replaced

    def prune(self, keep_runs: int) -> None:
        """Keep the newest CI runs of each config and mode. Later merges reuse the freed pages."""
        with transaction(self.database):
            every = self.database.execute("SELECT DISTINCT config, mode FROM receipts").fetchall()
            if sum(self._prune_series(series, keep_runs) for series in every):
                self._delete_orphans()

    def recent_seconds(self, config: str, limit: int = 5) -> dict[str, list[float]]:
        """Return each test's own seconds in its latest first-attempt passes, newest first.

        Only runs in the normal mode count.
        """
        receipts = self.database.execute(
            f"SELECT id FROM receipts WHERE config = ? AND {GIVES_TIMINGS} {_NEWEST_FIRST}",
            [pack_text(config)],
        ).fetchall()
        samples: dict[int, list[float]] = {}
        for (receipt,) in receipts:
            for test, microseconds in self.database.execute(
                f"SELECT test, own_us FROM attempts WHERE receipt = ? AND {PLAIN_PASS} "
                "AND own_us NOT NULL ORDER BY test DESC, position DESC",
                [receipt],
            ):
                seconds = samples.setdefault(test, [])
                if len(seconds) < limit:
                    seconds.append(unpack_seconds(microseconds))
        return {key: samples[test] for test, key in self.keys_by_id().items() if samples.get(test)}

    def failed_tries(self, run: str) -> list[FailedTry]:
        """Return the tries that tests failed for good in any attempt of a CI run."""
        rows = self.database.execute(
            "SELECT group_name, commit_id, key, message FROM receipts "
            "JOIN attempts ON receipt = receipts.id JOIN tests ON tests.id = test "
            f"WHERE run = ? AND {FAILED} AND failed_try",  # The outcome selects an index.
            [pack_text(run)],
        )
        return [FailedTry(*map(unpack_text, row)) for row in rows]

    def leaks_before(self, header: Header) -> set[str]:
        """Return the tests that leaked in a run's config before that run began."""
        rows = self.database.execute(
            "SELECT DISTINCT key FROM leaks JOIN tests ON tests.id = test "
            "JOIN receipts ON receipts.id = receipt WHERE config = ? AND started < ?",
            [pack_text(header.group.config), header.started],
        )
        return {unpack_text(key) for (key,) in rows}

    def explain(self, key: str, explanation: Explanation, found: float) -> None:
        """Keep a test's cause, unless a later one is kept. ``unknown`` replaces no known cause."""
        self.database.execute("INSERT OR IGNORE INTO tests (key) VALUES (?)", [pack_text(key)])
        self.database.execute(
            "INSERT INTO explanations SELECT id, ?, ?, ? FROM tests WHERE key = ? "
            "ON CONFLICT (test) DO UPDATE "
            "SET found = excluded.found, cause = excluded.cause, evidence = excluded.evidence "
            "WHERE (excluded.cause != 'unknown', excluded.found) >= (cause != 'unknown', found)",
            [found, explanation.cause, json.dumps(explanation.evidence), pack_text(key)],
        )

    def explanations(self) -> dict[str, Explanation]:
        """Return the latest known cause of each test that has one, by key."""
        rows = self.database.execute(
            "SELECT key, cause, evidence FROM explanations JOIN tests ON id = test"
        )
        return {
            unpack_text(key): Explanation(cause, tuple(json.loads(evidence)))
            for key, cause, evidence in rows
        }

    def attempt_counts(self) -> dict[str, int]:
        """Return how many attempts each stored receipt has, by its id."""
        rows = self.database.execute("SELECT header_id, attempt_count FROM receipts")
        return {unpack_text(receipt): count for receipt, count in rows}

    def keys_by_id(self) -> dict[int, str]:
        """Return the key of every stored test by its row id."""
        rows = self.database.execute("SELECT id, key FROM tests")
        return {test: unpack_text(key) for test, key in rows}

    def ids_by_key(self) -> dict[str, int]:
        """Return the row id of every stored test by its key."""
        return {key: test for test, key in self.keys_by_id().items()}

    def _within_horizon(self, receipts: list[Receipt]) -> list[Receipt]:
        """Return the receipts that are newer than all pruned ones, or part of a kept run."""
        rows = self.database.execute("SELECT config, mode, started FROM horizons")
        horizons: dict[_Series, float] = {(config, mode): time for config, mode, time in rows}

        def is_recent(header: Header) -> bool:
            return _start_of(header) > horizons.get(_series_of(header), -math.inf)

        def run_of(header: Header) -> tuple[StoredText, ...]:
            return (*_series_of(header), pack_text(header.origin.run))

        runs = set(self.database.execute("SELECT config, mode, run FROM receipts"))
        runs.update(run_of(each.header) for each in receipts if is_recent(each.header))
        return [
            each
            for each in receipts
            if is_recent(each.header) or (each.header.origin.run and run_of(each.header) in runs)
        ]

    def _insert_header(self, receipt: Receipt) -> int | None:
        header, group, origin = receipt.header, receipt.header.group, receipt.header.origin
        row = {
            "header_id": pack_text(header.id),
            "config": pack_text(group.config),
            "mode": pack_text(group.mode),
            "tags": json.dumps(sorted(group.tags)),
            "group_name": pack_text(group.describe()),
            "shard": pack_count(header.shard),
            "num_shards": pack_count(group.num_shards),
            "commit_id": pack_text(origin.commit),
            "branch": pack_text(origin.branch),
            "run": pack_text(origin.run),
            "run_attempt": pack_count(origin.attempt),
            "device": pack_text(header.device),
            "started": _start_of(header),
            "attempt_count": len(receipt.attempts),
            "stop_reason": receipt.closing.reason if receipt.closing else None,
        }
        # Table.insert() of sqlite-utils 3 would commit the transaction that we are in.
        sql = f"INSERT INTO receipts ({', '.join(row)}) VALUES (:{', :'.join(row)})"
        return self.database.execute(sql, row).lastrowid

    def _insert_attempts(self, row: int | None, receipt: Receipt, tests: dict[str, int]) -> None:
        """Store a receipt's attempts, and enter their new keys in ``tests``."""
        (highest,) = self.database.execute("SELECT ifnull(max(id), 0) FROM tests").fetchone()
        keys = dict.fromkeys(each.key for each in receipt.attempts if each.key not in tests)
        new = {key: test for test, key in enumerate(keys, highest + 1)}
        tests.update(new)
        insert = self.database.conn.executemany
        insert("INSERT INTO tests VALUES (?, ?)", ((new[key], pack_text(key)) for key in new))
        listed = _listed_keys(receipt)
        fresh = receipt.fresh_positions
        rows = (
            (
                row,
                tests[attempt.key],
                position,
                _CODES[attempt.outcome],
                pack_count(attempt.number),
                int(attempt.final),
                int(attempt.is_victim),
                int(attempt.key in listed),
                pack_seconds(attempt.elapsed),
                pack_seconds(attempt.own_seconds),
                pack_text(attempt.message[:MAX_MESSAGE]) if attempt.failed else None,
                int(position in fresh),
                int(receipt.is_failed_try(attempt)),
            )
            for position, attempt in enumerate(receipt.attempts)
        )
        insert(f"INSERT INTO attempts VALUES ({', '.join('?' * 13)})", sorted(rows))
        self._count_passes(row, 1)

    def _count_passes(self, receipt: int | None, sign: int) -> None:
        """Add a receipt's passes to the running sums, or subtract them if ``sign`` is -1."""
        self.database.execute(
            "INSERT INTO passes SELECT config, test, ? FROM receipts JOIN attempts ON receipt = id "
            f"WHERE id = ? AND {COUNTS_FLAKES} AND {PASSED} "
            "ON CONFLICT (config, test) DO UPDATE SET count = count + excluded.count",
            [sign, receipt],
        )

    def _insert_leaks(self, row: int | None, receipt: Receipt, tests: dict[str, int]) -> None:
        leaks = (
            (row, tests[a.key], pack_text(g.probe), pack_text(g.device), pack_count(g.size))
            for a in receipt.attempts
            if a.leaked
            for g in a.growth
        )
        self.database.conn.executemany("INSERT INTO leaks VALUES (?, ?, ?, ?, ?)", leaks)

    def _prune_series(self, series: _Series, keep_runs: int) -> int:
        rows = self.database.execute(
            f"SELECT {', '.join(_StoredReceipt._fields)} FROM receipts "
            f"WHERE config = ? AND mode = ? {_NEWEST_FIRST}",
            series,
        )
        runs = _runs_of(map(_StoredReceipt._make, rows))
        expired = [receipt for run in runs[keep_runs:] for receipt in run]
        for receipt in expired:
            self._delete(receipt.id)
        if expired:
            self.database.execute(
                "INSERT INTO horizons VALUES (?, ?, ?) ON CONFLICT (config, mode) "
                "DO UPDATE SET started = max(started, excluded.started)",
                [*series, max(receipt.started for receipt in expired)],
            )
        elif len(runs) < keep_runs:
            # The limit was raised, so there is room for older runs again.
            self.database.execute("DELETE FROM horizons WHERE config = ? AND mode = ?", series)
        return len(expired)

    def _delete(self, receipt: int) -> None:
        self._count_passes(receipt, -1)
        self.database.execute("DELETE FROM attempts WHERE receipt = ?", [receipt])
        self.database.execute("DELETE FROM leaks WHERE receipt = ?", [receipt])
        self.database.execute("DELETE FROM receipts WHERE id = ?", [receipt])

    def _delete_orphans(self) -> None:
        self.database.execute("DELETE FROM passes WHERE count = 0")
        self.database.execute("DELETE FROM tests WHERE id NOT IN (SELECT test FROM attempts)")
        # A cause that is older than every kept run has probably been fixed.
        self.database.execute(
            "DELETE FROM explanations WHERE test NOT IN (SELECT id FROM tests) "
            "OR found < (SELECT min(started) FROM receipts)"
        )


@contextmanager
def following_moves(history: History, find_moves: FindMoves) -> Iterator[None]:
    """Rename the tests for the time of a block that only reads.

    Nothing is saved, since another branch of this checkout may still have the old paths.
    """
    ids = history.ids_by_key()
    if not (moves := find_moves({split_key(key)[0] for key in ids})):
        yield
        return
    execute = history.database.execute
    execute("SAVEPOINT moves")
    try:
        execute("CREATE TEMP TABLE joined (old INTEGER PRIMARY KEY, new INTEGER)")
        for key, test in list(ids.items()):
            file, name = split_key(key)
            if file in moves:
                new_key = join_key(moves[file], name)
                # If the test has run under its new path too, the two records become one.
                if ids.setdefault(new_key, test) == test:
                    execute("UPDATE tests SET key = ? WHERE id = ?", [pack_text(new_key), test])
                else:
                    execute("INSERT INTO joined VALUES (?, ?)", [test, ids[new_key]])
        for table in ("attempts", "leaks", "explanations"):
            conflicts = "OR IGNORE" if table == "explanations" else ""  # The new path's is newer.
            execute(
                f"UPDATE {conflicts} {table} SET test = (SELECT new FROM joined WHERE old = test) "
                "WHERE test IN (SELECT old FROM joined)"
            )
        execute(
            "INSERT INTO passes SELECT config, new, count FROM passes JOIN joined ON old = test "
            "WHERE true ON CONFLICT (config, test) DO UPDATE SET count = count + excluded.count"
        )
        execute("DELETE FROM passes WHERE test IN (SELECT old FROM joined)")
        execute("DELETE FROM tests WHERE id IN (SELECT old FROM joined)")
        yield
    finally:
        execute("ROLLBACK TO moves")
        execute("RELEASE moves")


def _series_of(header: Header) -> _Series:
    return pack_text(header.group.config), pack_text(header.group.mode)


def _start_of(header: Header) -> float:
    return float(header.started) if math.isfinite(header.started) else 0.0


def _listed_keys(receipt: Receipt) -> set[str]:
    """Return the keys of the receipt's tests that a disabled list applied to.

    In a normal run, this misses tests skipped by entries that are not node ids.
    """
    if receipt.header.group.mode == RERUN_DISABLED.name:
        return {attempt.key for attempt in receipt.attempts}
    keys = {attempt.key for attempt in receipt.attempts if attempt.excused}
    if entries := {each.test.rstrip("/") for each in receipt.listed if each.applies}:
        keys.update(
            attempt.key
            for attempt in receipt.attempts
            if any(attempt.key[: end.start()] in entries for end in _BOUNDARY.finditer(attempt.key))
        )
    return keys


def _runs_of(newest_first: Iterable[_StoredReceipt]) -> list[list[_StoredReceipt]]:
    """Return the receipts grouped by run, the newest run first.

    Receipts without a run id are grouped by commit: each shard's latest receipt belongs to one run,
    each shard's previous receipt to the next, and so on. Counting from the newest keeps these
    groups the same after pruning.
    """
    runs: dict[Hashable, list[_StoredReceipt]] = {}
    rounds: Counter[Hashable] = Counter()
    for receipt in newest_first:
        run: Hashable = receipt.run
        if not run:
            job = (receipt.commit_id, receipt.group_name, receipt.shard, receipt.num_shards)
            rounds[job] += 1
            run = (receipt.commit_id, rounds[job])
        runs.setdefault(run, []).append(receipt)
    return list(runs.values())
