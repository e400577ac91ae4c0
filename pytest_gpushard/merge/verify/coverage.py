"""Compare the tests that the shards of a group collected with those that they had to run."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from pytest_gpushard.keys import function_of, join_key
from pytest_gpushard.model import FileRecord, Receipt, Selection, TimingTable
from pytest_gpushard.support.parameter_values import Fingerprint, stable_values, values_by_function


@dataclass
class Coverage:
    """A coverage lists the tests and files on which a group's shards disagree.

    Each dictionary maps the key of a test, function or file to the shards concerned.
    """

    lost: dict[str, set[int]] = field(default_factory=dict)
    """These shards collected the test, but no shard owned it."""
    repeated: dict[str, set[int]] = field(default_factory=dict)
    """These shards together owned the test more often than it was collected."""
    uncollected_files: list[str] = field(default_factory=list)
    """Every shard left these files to another shard."""
    unmet_files: dict[str, set[int]] = field(default_factory=dict)
    """These shards did not find the file, though others did."""
    unshared: dict[str, set[int]] = field(default_factory=dict)
    """These shards ran part of the test's function, but did not collect this test."""
    lost_values: dict[str, set[int]] = field(default_factory=dict)
    """These shards ordered the function's parameter values differently, so one never ran."""
    unmatched: list[str] = field(default_factory=list)
    """The values of these functions cannot be compared: they are random, or look the same."""
    split_groups: dict[str, set[int]] = field(default_factory=dict)
    """These shards each owned a part of the test's group, which must run in one process."""


def check_coverage(receipts: Collection[Receipt]) -> Coverage:
    """Compare the receipts of one group file by file, and return the differences."""
    by_path: defaultdict[str, dict[int, FileRecord]] = defaultdict(dict)
    foreign_to: defaultdict[str, list[int]] = defaultdict(list)
    for receipt in receipts:
        for file in receipt.files:
            if file.status == "foreign":
                foreign_to[file.path].append(receipt.header.shard)
            else:
                by_path[file.path][receipt.header.shard] = file

    coverage = Coverage(split_groups=_split_groups(receipts))
    shards = {receipt.header.shard for receipt in receipts}
    for path in sorted(by_path.keys() | foreign_to.keys()):
        records, left_by = by_path.get(path, {}), foreign_to.get(path, ())
        if len(records) + len(left_by) < len(shards):
            coverage.unmet_files[path] = shards.difference(records, left_by)
        elif not records:
            coverage.uncollected_files.append(path)
        if len(records) > 1 or any(record.others for record in records.values()):
            _check_file(path, records, coverage)
            _check_values(records, coverage)
    return coverage


def unseen_tests(
    receipts: Iterable[Receipt], table: TimingTable, selection: Selection
) -> list[str]:
    """Return the tests that are in the timings, but that no shard collected.

    Such a test was deleted, or needs a package or device that the shards lacked.
    """
    if table.filters != selection.filters:
        return []
    seen: defaultdict[str, set[str]] = defaultdict(set)
    unknowable = set()
    for file in (file for receipt in receipts for file in receipt.files):
        seen[file.path].update(file.owned)
        if file.status in ("skipped", "error"):
            unknowable.add(file.path)
    return [
        join_key(path, name)
        for path, timings in table.files.items()
        if path not in unknowable and selection.covers(path)
        for name in timings.tests
        if name not in seen[path]
    ]


def _split_groups(receipts: Iterable[Receipt]) -> dict[str, set[int]]:
    """Return the tests whose group lies on several shards, each with those shards."""
    members: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for receipt in receipts:
        for file in receipt.files:
            for group, names in file.groups.items():
                members[group] |= {join_key(file.path, n): receipt.header.shard for n in names}
    split: dict[str, set[int]] = {}
    for tests in members.values():
        if len(shards := set(tests.values())) > 1:
            split |= dict.fromkeys(tests, shards)
    return split


def _check_file(path: str, records: Mapping[int, FileRecord], coverage: Coverage) -> None:
    """Add the lost, repeated and unshared tests of one file to ``coverage``."""
    owned: Counter[str] = Counter()
    for record in records.values():
        owned.update(record.owned)
    seen = {shard: Counter((*each.owned, *each.others)) for shard, each in records.items()}
    if all(names == owned for names in map(dict, seen.values())):
        return
    for names, owned_by_shard, seen_by_shard in _by_function(records):
        if _ran_whole_on_one_shard(owned_by_shard, seen_by_shard):
            continue
        for name in sorted(names):
            key = join_key(path, name)
            expected = max(counts[name] for counts in seen.values())
            seen_on = {shard for shard, counts in seen.items() if name in counts}
            if owned[name] < expected:
                coverage.lost[key] = seen_on
            elif owned[name] > expected:
                coverage.repeated[key] = {s for s in seen_on if name in records[s].owned}
            elif unseen_on := owned_by_shard.keys() - seen_on:
                coverage.unshared[key] = unseen_on


def _check_values(records: Mapping[int, FileRecord], coverage: Coverage) -> None:
    """Add to ``coverage`` the functions whose parameter values did not provably all run."""
    seen: defaultdict[str, dict[int, dict[str, Fingerprint]]] = defaultdict(dict)
    for shard, record in records.items():
        for function, values in values_by_function(record).items():
            seen[function][shard] = values
    claimed = {shard: {*record.owned, *record.left_out} for shard, record in records.items()}
    for function, by_shard in seen.items():
        orders = stable_values(list(by_shard.values()))
        wanted = Counter(orders[0].values())
        taken = Counter(
            digests
            for shard, values in zip(by_shard, orders, strict=True)
            for name, digests in values.items()
            if name in claimed[shard]
        )
        # The right number of tests ran, but one value ran in place of another.
        if wanted - taken and taken.total() == wanted.total():
            coverage.lost_values[function] = set(by_shard)
        elif len(by_shard) > 1 and max(wanted.values()) > 1:
            coverage.unmatched.append(function)


def _by_function(
    records: Mapping[int, FileRecord],
) -> Iterable[tuple[set[str], Counter[int], Counter[int]]]:
    """Return, for each function, its tests' names and how many each shard owned and collected."""
    functions: defaultdict[str, tuple[set[str], Counter[int], Counter[int]]] = defaultdict(
        lambda: (set(), Counter(), Counter())
    )
    for shard, record in records.items():
        for position, name in enumerate((*record.owned, *record.others)):
            names, owned, seen = functions[function_of(name)]
            names.add(name)
            seen[shard] += 1
            if position < len(record.owned):
                owned[shard] += 1
    return functions.values()


def _ran_whole_on_one_shard(owned: Counter[int], seen: Counter[int]) -> bool:
    """Return True if one shard owned all tests of a function.

    It then does not matter if the function's parameter ids differ between processes.
    """
    return len(owned) == 1 and max(owned.values()) == max(seen.values())
