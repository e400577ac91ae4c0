"""What ``merge --update-timings`` makes of receipts."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.keys import split_key
from pytest_gpushard.model import (
    Attempt,
    FileRecord,
    FileTimings,
    Filters,
    Group,
    Header,
    Origin,
    PlanRecord,
    Receipt,
    Selection,
    Shard,
    TimingTable,
    WorkerRecord,
)
from pytest_gpushard.settings import Settings
from pytest_gpushard.timings import load_table, native
from pytest_gpushard.timings.refresh import refresh
from pytest_gpushard.timings.update import UpdateSummary, update_timings

TODAY = "2026-03-02"
GPU = Filters(markexpr="gpu")


def ran(key, seconds, outcome="passed", **fields):
    return Attempt(key, outcome, elapsed=seconds, **fields)


def shard(*attempts, files=(), config="default", partial=False, workers=1, **selection):
    owned = {}
    for file, name in (split_key(each.key) for each in attempts):
        owned.setdefault(file, []).append(name)
    records = [*(FileRecord(file, owned=tuple(names)) for file, names in owned.items()), *files]
    group = Group(config, selection=Selection(**selection), partial=partial)
    return Receipt(Header("id", 0.0, group=group, workers=workers), None, records, attempts)


def table_of(times, **fields):
    files = {}
    for key, seconds in times.items():
        file, name = split_key(key)
        files.setdefault(file, {})[name] = seconds
    timings = {file: FileTimings(tests, passed=frozenset(tests)) for file, tests in files.items()}
    return TimingTable(timings, **fields)


def times(table):
    return {f"{f}::{n}": s for f, file in table.files.items() for n, s in file.tests.items()}


def after(table, *shards, recent=None, warn=pytest.fail):
    return refresh(table, [list(map(Shard.of, shards))], recent or {}, TODAY, warn)


def update(root, *shards, **values):
    def settings_for(config):
        return Settings(root, {"config": config, **values})

    groups = [[Shard.of(each)] for each in shards]
    return update_timings(settings_for, groups, lambda _: {}, pytest.fail)


def stored(root, **values):
    return load_table(Settings(root, values), pytest.fail).table


def test_the_median_of_recent_passes_outweighs_one_slow_run():
    recent = {"a.py::t": [90.0, 2.0, float("nan"), 2.1]}
    assert times(after(TimingTable(), shard(ran("a.py::t", 90)), recent=recent)) == {"a.py::t": 2.1}


def with_a_slow(part, seconds):
    shared = {"session": 1, "module": 1, "class": 1}
    times = {"test": 1, "start-up": 1, **shared, part: seconds}
    shared = {scope: times[scope] for scope in shared}
    attempt = ran("a.py::C::t", times["test"] + sum(shared.values()), shared=shared)
    return replace(shard(attempt), plan=PlanRecord("", startup_seconds=times["start-up"]))


@pytest.mark.parametrize("part", ["test", "class", "module", "session", "start-up"])
def test_a_jump_counts_only_when_the_next_run_repeats_it(tmp_path, part):
    def table_after(seconds):
        update(tmp_path, with_a_slow(part, seconds))
        return replace(stored(tmp_path), unconfirmed={}, updated="")

    usual = table_after(2)
    # A freak, the same run merged again, a normal run, and another freak.
    assert [table_after(seconds) for seconds in (60, 60, 2, 61)] == [usual] * 4
    assert table_after(62) == after(TimingTable(), with_a_slow(part, 62))
    assert table_after(2) == usual


def test_a_jump_waits_through_a_re_run_and_a_run_of_other_files():
    table = after(
        table_of({"a.py::t": 1, "b.py::t": 1}), shard(ran("a.py::t", 60), paths=("a.py",))
    )
    again = shard(ran("a.py::t", 30), paths=("a.py",))
    table = after(table, replace(again, header=replace(again.header, origin=Origin(attempt=2))))
    table = after(table, shard(ran("b.py::t", 1), paths=("b.py",)))
    assert times(table)["a.py::t"] == 1
    assert times(after(table, shard(ran("a.py::t", 61), paths=("a.py",))))["a.py::t"] == 61


def test_a_freak_among_two_passes_is_not_averaged():
    table = table_of({"a.py::t": 1})
    for passes in ([60, 1], [1, 60]):
        table = after(table, shard(ran("a.py::t", passes[0])), recent={"a.py::t": passes})
        assert times(table) == {"a.py::t": 1}


def test_only_real_moves_are_rewritten():
    table = table_of({"a.py::relative": 10, "a.py::absolute": 0.001, "a.py::both": 1})
    run = shard(ran("a.py::relative", 11), ran("a.py::absolute", 0.01), ran("a.py::both", 2.0049))
    assert times(after(table, run)) == times(table) | {"a.py::both": 2.0}


@pytest.mark.parametrize(
    "attempt",
    [
        ran("a.py::t", 50, number=2),
        ran("a.py::t", 50, final=False),
        ran("a.py::t", 1.6e9),
        ran("a.py::t", -3),
        ran("a.py::t", float("nan")),
        ran("a.py::t", 1, shared={"module": 9}),
        ran("a.py::t", 600, "failed"),
        ran("a.py::t", 0, "skipped"),
    ],
)
def test_a_good_time_outlives_an_odd_attempt(attempt):
    table = table_of({"a.py::t": 5})
    assert times(after(table, shard(attempt))) == times(table)


def test_new_tests_get_a_time_whatever_their_outcome():
    run = shard(ran("a.py::failed", 3, "failed"), ran("a.py::skipped", 0, "skipped"))
    assert times(after(TimingTable(), run)) == {"a.py::failed": 3, "a.py::skipped": 0}


@pytest.mark.parametrize(("updated", "expected"), [(TODAY, 8), ("2026-03-01", 4)])
def test_a_test_that_stays_skipped_halves_once_a_day(updated, expected):
    table = table_of({"a.py::t": 8}, updated=updated)
    assert times(after(table, shard(ran("a.py::t", 0, "skipped")))) == {"a.py::t": expected}


def test_fixtures_are_summed_in_a_process_and_not_across_processes():
    def process(worker, name):
        first = {"session": 3, "module": 1, "class": 4}
        return (
            ran(f"a.py::C::{name}[x::y]", 9, shared=first, worker=worker),
            ran(f"a.py::C::{name}", 2, shared={"module": 1}, worker=worker),
        )

    one = shard(*process("gw0", "a"), *process("gw1", "b"), workers=2)
    table = after(TimingTable(), one, shard(*process("gw0", "c"), workers=2))
    assert table.files["a.py"].setups == {"": 2, "C": 4}
    assert set(times(table).values()) == {1}
    assert (table.session_seconds, table.workers) == (3, 2)


@pytest.mark.parametrize("scope", ["class", "module", "session"])
@pytest.mark.parametrize("other_shards", [0, 1])
@pytest.mark.parametrize(
    "first",
    [{"outcome": "error"}, {"outcome": "error", "final": False}],
    ids=["failed", "retried"],
)
def test_a_set_up_that_broke_off_leaves_the_fixtures_time(scope, other_shards, first):
    whole = shard(ran("a.py::C::x", 11, shared={scope: 10}))
    broken = shard(
        ran("a.py::C::y", 0.1, shared={scope: 0.1}, **first),
        ran("a.py::C::z", 1.1, shared={scope: 0.1}),
    )
    table = after(after(TimingTable(), whole), broken, *[whole] * other_shards)
    assert table.session_seconds + sum(table.files["a.py"].setups.values()) == 10


def test_a_fixture_that_skips_on_one_shard_keeps_its_time():
    skipping = shard(ran("a.py::y", 0.1, "skipped", shared={"module": 0.1}))
    table = after(TimingTable(), shard(ran("a.py::x", 11, shared={"module": 10})), skipping)
    assert table.files["a.py"].setups == {"": 10}


def test_a_measured_file_loses_its_totals_and_takes_its_records():
    record = FileRecord("a.py", owned=("t",), import_seconds=0.5, alone=("t",), uncut=("t",))
    run = replace(shard(ran("a.py::t", 1)), files=[record, FileRecord("b.py", "skipped")])
    table = TimingTable({"a.py": FileTimings(totals={"": 9}, alone=frozenset({"gone"}))})
    only = frozenset("t")
    assert after(table, run).files == {
        "a.py": FileTimings({"t": 1}, alone=only, uncut=only, passed=only),
        "b.py": FileTimings(),
    }


def test_import_times_of_the_first_release_move_into_the_start_up_time():
    record = FileRecord("a.py", owned=("t",), import_seconds=3)
    run = replace(shard(ran("a.py::t", 1)), files=[record], plan=PlanRecord("", startup_seconds=2))
    table = after(TimingTable({"a.py": FileTimings({"t": 1}, import_seconds=3)}), run)
    assert (table.startup_seconds, table.files["a.py"].import_seconds) == (5, 0)


def test_only_what_the_selection_should_have_seen_is_dropped():
    kept = ["t/a.py::t", "t/skipped.py::t", "t/error.py::t", "t/ignored.py::t", "other/a.py::t"]
    table = table_of(dict.fromkeys([*kept, "t/a.py::deleted", "t/deleted.py::t"], 1))
    files = [FileRecord("t/skipped.py", "skipped"), FileRecord("t/error.py", "error")]
    run = shard(ran("t/a.py::t", 1), files=files, paths=("t",), ignore=("t/ignored.py",))
    assert times(after(table, run)) == dict.fromkeys(kept, 1)


def test_a_test_that_any_group_saw_stays():
    table = table_of({"a.py::cuda": 1, "a.py::rocm": 1})
    groups = [[Shard.of(shard(ran(key, 1)))] for key in ("a.py::cuda", "a.py::rocm")]
    assert refresh(table, groups, {}, TODAY, pytest.fail) == table


def test_a_table_keeps_its_first_filters_until_a_run_has_none():
    first = after(TimingTable(), shard(ran("a.py::one", 1), ran("b.py::two", 1), filters=GPU))
    assert first.filters == GPU
    warnings = []
    other = shard(ran("a.py::one", 2), ran("a.py::new", 1), filters=Filters(keyword="a"))
    expected = table_of({"a.py::one": 2, "b.py::two": 1}, filters=GPU)
    assert after(first, other, warn=warnings.append) == expected
    assert "config of its own" in warnings[0]
    assert after(first, shard(ran("a.py::one", 1))) == table_of({"a.py::one": 1})


def test_a_run_of_the_last_failures_drops_nothing():
    table = table_of({"a.py::one": 1, "a.py::two": 1, "b.py::three": 1})
    run = shard(ran("a.py::one", 2), partial=True)
    assert times(after(table, run)) == times(table) | {"a.py::one": 2}


def importing(*libraries, **options):
    """Return a shard with one worker for each text of one-letter names."""
    workers = [WorkerRecord("gw0", 0, 1, libraries=dict.fromkeys(each, 1.0)) for each in libraries]
    return replace(shard(ran("a.py::t", 1), **options), workers=workers)


@pytest.mark.parametrize(
    ("old", "orders", "expected"),
    [
        ("", ["zb", "ya", "by"], "abyz"),
        ("ba", ["ab"], "ba"),
        ("ab", ["b", ""], "b"),
        ("ab", [], "ab"),
    ],
)
def test_the_modules_to_preload_follow_the_workers(old, orders, expected):
    table = TimingTable(preload=tuple(old))
    shards = [importing(), *map(importing, orders)]
    assert after(table, *shards).preload == after(table, *shards[::-1]).preload == tuple(expected)


def test_only_full_groups_change_the_modules_to_preload(tmp_path):
    update(tmp_path, importing("ba"), importing("c", partial=True))
    update(tmp_path, importing("d", partial=True))
    assert stored(tmp_path).preload == ("a", "b")


keys = st.sampled_from([f"{file}.py::{name}" for file in "ab" for name in ("t", "u", "C::t")])
attempts = st.builds(
    ran,
    keys,
    st.floats(-1, 50) | st.floats(),
    st.sampled_from(["passed", "failed", "skipped"]),
    number=st.integers(1, 2),
    shared=st.dictionaries(st.sampled_from(["session", "module", "class"]), st.floats(0, 1)),
)


@given(
    st.dictionaries(keys, st.integers(0, 50)),
    st.lists(st.tuples(st.lists(attempts), st.sampled_from([Filters(), GPU])), min_size=1),
)
def test_applying_the_same_groups_twice_changes_nothing(known, runs):
    groups = [[Shard.of(shard(*each, filters=filters))] for each, filters in runs]
    once = refresh(table_of(known), groups, {}, TODAY, lambda _: None)
    assert refresh(once, groups, {}, TODAY, lambda _: None) == once
    assert all(0 <= seconds <= 604800 for seconds in times(once).values())


def test_the_file_is_untouched_until_something_moves(tmp_path):
    path = tmp_path / "gpushard-timings.json"
    old = table_of({"a.py::one": 1, "a.py::two": 1}, updated="2020-01-01")
    path.write_text(text := native.render({"default": old, "h100": old}))
    calm = shard(ran("a.py::one", 1.1), ran("a.py::two", 0.9))
    assert update(tmp_path, calm) == [UpdateSummary(path)]
    assert path.read_text() == text
    moved = shard(ran("a.py::one", 2), ran("a.py::three", 1))
    assert update(tmp_path, moved) == [UpdateSummary(path, added=1, changed=1, dropped=1)]
    assert stored(tmp_path).updated > old.updated
    assert stored(tmp_path, config="h100") == old


def test_pytest_splits_file_is_carried_over_and_left_alone(tmp_path):
    old = tmp_path / ".test_durations"
    old.write_text(text := json.dumps({"t/a.py::t": 9, "t/gone.py::t": 1, "u/b.py::t": 2}))
    update(tmp_path, shard(ran("t/a.py::t", 1), paths=("t",)), shard(ran("c.py::t", 3), config="x"))
    assert times(stored(tmp_path)) == {"t/a.py::t": 1, "u/b.py::t": 2}
    assert times(stored(tmp_path, config="x")) == {"c.py::t": 3}
    assert old.read_text() == text


@pytest.mark.parametrize("text", ['{"a.py::t": 1}', '{"version": 2}', '{"version": 1, "conf'])
def test_a_foreign_newer_or_broken_file_is_never_overwritten(tmp_path, text):
    (path := tmp_path / "named.json").write_text(text)
    with pytest.raises(GpushardError, match=r"named\.json"):
        update(tmp_path, shard(ran("a.py::t", 5)), timings=path)
    assert path.read_text() == text


def test_each_config_goes_to_the_file_that_it_names(tmp_path):
    paths = {"a": tmp_path / "new" / "a.json.gz", "b": tmp_path / "b.json"}
    paths["b"].write_text("{}")
    summaries = update_timings(
        lambda config: Settings(tmp_path, {"timings": paths[config]}),
        [[Shard.of(shard(ran("a.py::t", 1), config=config))] for config in paths],
        lambda config: {"a.py::t": [7]} if config == "a" else {},
        pytest.fail,
    )
    assert summaries == [UpdateSummary(path, added=1) for path in paths.values()]
    assert times(stored(tmp_path, timings=paths["a"], config="a")) == {"a.py::t": 7}


def test_updates_at_once_lose_nothing(tmp_path):
    files = [f"test_{index}.py" for index in range(8)]
    runs = [shard(ran(f"{file}::t", 1), paths=(file,)) for file in files]
    with ThreadPoolExecutor(len(runs)) as pool:
        list(pool.map(lambda run: update(tmp_path, run), runs))
    assert list(stored(tmp_path).files) == files
