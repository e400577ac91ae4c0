"""Show the history of a moved file's tests under their new ids."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from pytest_gpushard.history.schema import pack_text
from pytest_gpushard.history.store import History
from pytest_gpushard.keys import join_key, split_key

FindMoves = Callable[[Iterable[str]], Mapping[str, str]]
"""Takes paths, and gives the new path of each that has moved."""


@contextmanager
def following_moves(history: History, find_moves: FindMoves) -> Iterator[None]:
    """Rename the tests for the time of a block that only reads.

    Nothing is saved, since another branch of this checkout may still have the old paths.
    """
    ids = {key: test for test, key in history.keys_by_id().items()}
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
                if ids.setdefault(new_key, test) == test:
                    execute("UPDATE tests SET key = ? WHERE id = ?", [pack_text(new_key), test])
                else:
                    execute("INSERT INTO joined VALUES (?, ?)", [test, ids[new_key]])
        for table in ("attempts", "leaks"):
            execute(
                f"UPDATE {table} SET test = (SELECT new FROM joined WHERE old = test) "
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
