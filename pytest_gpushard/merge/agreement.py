"""Check that the shards of a group agreed on its tests, so that each test had one owner."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pytest_gpushard.keys import function_of, join_key, split_key
from pytest_gpushard.merge.verdict import Problem, name_shards
from pytest_gpushard.model import FileRecord, Group, Receipt, Shard
from pytest_gpushard.support.parameter_values import Fingerprint, stable_values, values_by_function
from pytest_gpushard.support.text import plural


@dataclass
class Differences:
    """This lists the tests and files on which a group's shards disagree.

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


def compare_shards(group: Group, shards: Sequence[Shard]) -> Differences:
    """Compare the tests of a group's shards. Tests that ``--lf`` left out do not count as lost."""
    if not group.partial:
        return _compare(shards)
    if any(shard.header.command is None for shard in shards):
        return Differences()  # Release 0.1.0 did not record what --lf left out.
    diff = _compare(shards)
    for file in (file for shard in shards for file in shard.files):
        for name in file.left_out:
            diff.lost.pop(join_key(file.path, name), None)
            diff.unshared.pop(join_key(file.path, name), None)
    return diff


def other_plans(
    group: Group, receipts: list[Receipt], diff: Differences, has_all_shards: bool = False
) -> list[Problem]:
    """Return a problem if some shards used a different plan from the rest."""
    shards_by_digest = defaultdict(list)
    for receipt in sorted(receipts, key=lambda each: each.header.shard):
        assert receipt.plan
        shards_by_digest[receipt.plan.digest].append(receipt.header.shard)
    if len(shards_by_digest) < 2:
        return []
    usual = max(shards_by_digest, key=lambda digest: len(shards_by_digest[digest]))
    odd = {digest: shards for digest, shards in shards_by_digest.items() if digest != usual}
    shards = tuple(sorted(shard for each in odd.values() for shard in each))
    effects = []
    if has_all_shards and diff.lost:
        effects.append(f"{plural(len(diff.lost), 'test')} never ran")
    if has_all_shards and diff.uncollected_files:
        effects.append(f"no shard collected {len(diff.uncollected_files):,} of the files")
    if diff.repeated:
        effects.append(f"{plural(len(diff.repeated), 'test')} ran twice")
    consequence = f", so {' and '.join(effects)}" if effects else ""
    message = (
        f"{name_shards(shards)} of {group.num_shards} used other timings, files or settings "
        f"(plan {', '.join(odd)}, the rest {usual}){consequence}."
    )
    fix = (
        "Give every shard the same checkout and gpushard-timings.json, "
        f"then re-run {name_shards(shards)}."
    )
    tests = []
    if has_all_shards:
        tests = [*diff.lost, *diff.uncollected_files]
    return [Problem("other-plan", message, fix, shards, (*tests, *diff.repeated))]


def other_selections(shards: Sequence[Shard]) -> Iterator[Problem]:
    """Yield a problem unless all shards have left out the same tests as unaffected."""
    left_out = {
        shard.header.shard: {join_key(f.path, name) for f in shard.files for name in f.unaffected}
        for shard in shards
    }
    every = set().union(*left_out.values())
    if odd := tuple(shard for shard, keys in left_out.items() if keys != every):
        tests = tuple(sorted(every - set.intersection(*left_out.values())))
        message = (
            f"{name_shards(odd)} did not find {plural(len(tests), 'test')} unaffected that other "
            "shards left out."
        )
        fix = "Give every shard the same packages, variables and record, and run all of them again."
        yield Problem("other-selection", message, fix, odd, tests)


def other_tests(diff: Differences, has_all_shards: bool) -> list[Problem]:
    """Return problems for tests that were lost or repeated though the shards shared a plan."""
    usual_fix = (
        "Give every shard the same checkout and packages. Where a function's ids change from "
        "run to run, name it in --gpushard-together."
    )
    findings: list[tuple[str, Mapping[str, set[int]], str]] = [
        (
            "other-files",
            diff.unmet_files,
            "{shards} did not find files that other shards found.",
        ),
        ("ran-twice", diff.repeated, "{tests} ran more than once, on {shards}."),
    ]
    if has_all_shards:
        findings += [
            ("lost-tests", diff.lost, "{tests} seen by {shards} never ran."),
            ("other-tests", diff.unshared, "{shards} did not collect {tests} that others did."),
        ]
    problems = []
    for kind, found, template in findings:
        if found:
            shards = tuple(sorted(set().union(*found.values())))
            message = template.format(shards=name_shards(shards), tests=plural(len(found), "test"))
            problems.append(Problem(kind, message, usual_fix, shards, tuple(found)))
    if diff.split_groups:
        shards = tuple(sorted(set().union(*diff.split_groups.values())))
        message = f"{name_shards(shards)} each ran a part of tests that must run in one process."
        fix = "Give these tests the same xdist_group or dependency marks on every shard."
        problems.append(Problem("split-group", message, fix, shards, tuple(diff.split_groups)))
    if has_all_shards and diff.lost_values:
        shards = tuple(sorted(set().union(*diff.lost_values.values())))
        message = (
            f"{name_shards(shards)} gave the same ids to different parameter values, "
            "so some values of these functions never ran."
        )
        fix = "Their values come in a random order, as from a set. Use sorted() on them."
        problems.append(Problem("lost-values", message, fix, shards, tuple(diff.lost_values)))
    if has_all_shards and diff.uncollected_files:
        message = "no shard collected these files: each left them to another shard."
        problems.append(
            Problem("lost-files", message, usual_fix, (), tuple(diff.uncollected_files))
        )
    return problems


def _compare(listed: Sequence[Shard]) -> Differences:
    """Compare the shards file by file, and return the differences."""
    by_path: defaultdict[str, dict[int, FileRecord]] = defaultdict(dict)
    foreign_to: defaultdict[str, list[int]] = defaultdict(list)
    for shard in listed:
        number = shard.header.shard
        for file in _files_as_they_ran(shard):
            if file.status == "foreign":
                foreign_to[file.path].append(number)
            else:
                by_path[file.path][number] = file

    diff = Differences(split_groups=_split_groups(shard.receipt for shard in listed))
    shards = {shard.header.shard for shard in listed}
    for path in sorted(by_path.keys() | foreign_to.keys()):
        records, left_by = by_path.get(path, {}), foreign_to.get(path, ())
        if len(records) + len(left_by) < len(shards):
            diff.unmet_files[path] = shards.difference(records, left_by)
        elif not records:
            diff.uncollected_files.append(path)
        if len(records) > 1 or any(record.others for record in records.values()):
            _check_file(path, records, diff)
            _check_values(records, diff)
    return diff


def _files_as_they_ran(shard: Shard) -> Iterator[FileRecord]:
    """Yield a shard's files, with the parameter values that its reused functions had as they ran.

    An id such as ``case0`` may stand for another value in each process.
    """
    ran_with: dict[str, Mapping[str, tuple[str, ...]]] = {}
    for holder, finals in shard.counted[:-1]:
        values = {file.path: file.values for file in holder.files}
        ran_with |= {function_of(a.key): values.get(split_key(a.key)[0], {}) for a in finals}
    for file in shard.files:
        if not (ran_with and file.reused and file.values):
            yield file
            continue
        then = {
            name: ran_with.get(function_of(join_key(file.path, name)), {}).get(name, now)
            for name, now in file.values.items()
        }
        yield file._replace(values=then)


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


def _check_file(path: str, records: Mapping[int, FileRecord], diff: Differences) -> None:
    """Add the lost, repeated and unshared tests of one file to ``diff``."""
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
                diff.lost[key] = seen_on
            elif owned[name] > expected:
                diff.repeated[key] = {s for s in seen_on if name in records[s].owned}
            elif unseen_on := owned_by_shard.keys() - seen_on:
                diff.unshared[key] = unseen_on


def _check_values(records: Mapping[int, FileRecord], diff: Differences) -> None:
    """Add to ``diff`` the functions whose parameter values did not provably all run."""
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
            diff.lost_values[function] = set(by_shard)
        elif len(by_shard) > 1 and max(wanted.values()) > 1:
            diff.unmatched.append(function)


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
