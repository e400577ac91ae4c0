"""Find tests that did not really run, though each shard has an outcome for all of its tests."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from pytest_gpushard.keys import function_of, join_key
from pytest_gpushard.merge.verify.groups import Chosen
from pytest_gpushard.merge.verify.problems import Problem, Status, name_shards
from pytest_gpushard.model import UNLISTED_GPU, Attempt, Receipt, TimingTable
from pytest_gpushard.receipts.reuse import first_failures
from pytest_gpushard.support.text import plural
from pytest_gpushard.support.ties import DEPENDS_ON


def lost_gpus(chosen: Chosen) -> Iterator[Problem]:
    """Yield a problem if a shard had no GPU, though its group or its timings had one.

    Without a GPU, most suites skip their GPU tests or never define them.
    """
    every = [*chosen.latest.values(), *chosen.earlier]
    known = [(each.header.device, "other runs of its group had") for each in every]
    known += [(each.plan.device, "the timings were recorded on") for each in every if each.plan]
    best, source = max(known, key=lambda pair: _gpu_certainty(pair[0]))
    shards = tuple(
        shard
        for shard, receipt in sorted(chosen.latest.items())
        if _gpu_certainty(receipt.header.device) < _gpu_certainty(best)
    )
    if shards:
        message = f"{name_shards(shards)} found no working GPU, though {source} one ({best})."
        fix = (
            f"Repair the runner, then run {name_shards(shards)} again. "
            "Give a job that is meant to have no GPU its own --gpushard-config."
        )
        yield Problem("lost-gpu", message, fix, shards)


def _gpu_certainty(device: str) -> int:
    """Return 0 for no GPU, 1 for one that only a variable names, and 2 for a listed one.

    A variable counts for less, because it stays set when the driver is broken.
    """
    if not device:
        return 0
    return 1 if device == UNLISTED_GPU else 2


def failed_then_skipped(chosen: Chosen) -> Iterator[Problem]:
    """Yield a problem for tests that failed, and later were skipped, xfailed or absent.

    Only a pass makes up for a failure, within a job or across its re-runs.
    """
    latest = list(chosen.latest.values())
    attempts = (each for receipt in (*chosen.earlier, *latest) for each in receipt.attempts)
    failed = {key: attempt.message for key, attempt in first_failures(attempts).items()}
    broken = {f.path for receipt in chosen.earlier for f in receipt.files if f.status == "error"}
    if not failed and not broken:
        return
    finals = {each.key: each for receipt in latest for each in receipt.attempts if each.final}
    lost = {key: failed[key] for key in failed if key in finals and _is_unlisted_skip(finals[key])}
    for receipt in chosen.earlier:
        lost |= _skipped_under_another_id(receipt, finals.values())
    if absent := failed.keys() - finals.keys():
        # Ids may change from run to run, so a test is gone only if its function has shrunk.
        now = Counter(key for receipt in latest for key in _functions(receipt, "owned", "left_out"))
        for receipt in chosen.earlier:
            shrunk = Counter(_functions(receipt, "owned", "others")) - now
            lost |= {key: failed[key] for key in sorted(absent) if function_of(key) in shrunk}
    for file in (file for receipt in latest for file in receipt.files):
        if file.path in broken and file.status == "skipped":
            lost[file.path] = "it could not be collected"
    if lost:
        message = (
            f"{plural(len(lost), 'test')} failed, and then skipped, xfailed or vanished without "
            f"passing. The first failed with: {next(iter(lost.values()))}"
        )
        fix = "Only a pass makes up for a failure. Fix or disable them, and run their shards."
        yield Problem("failed-then-skipped", message, fix, (), tuple(lost), Status.FAILED)


def failed_tries(chosen: Chosen) -> Iterator[Problem]:
    """Yield a problem for new tests that failed a try in a job that was then re-run or resumed.

    Outside CI only a resumed run counts, since a user may have repaired the machine in between.
    """
    failed: dict[str, str] = {}
    for old in chosen.earlier:
        new = chosen.latest.get(old.header.shard)
        if new and (old.header.origin.run or old.header.id in new.resumes):
            failed |= {each.key: each.message for each in old.attempts if each.is_failed_try}
    if not failed:
        return
    latest = (each for receipt in chosen.latest.values() for each in receipt.attempts)
    passed = {each.key for each in latest if each.final and each.passed and not each.excused}
    if failed := {key: message for key, message in failed.items() if key in passed}:
        message = (
            f"{plural(len(failed), 'new test')} failed a try, and passed when the job ran again. "
            f"The first failed with: {next(iter(failed.values()))}"
        )
        fix = "Under repeat-new, no pass makes up for that. Fix or quarantine them in a new commit."
        yield Problem("failed-try", message, fix, (), tuple(failed), Status.FAILED)


def _skipped_under_another_id(earlier: Receipt, finals: Iterable[Attempt]) -> dict[str, str]:
    """Return the skipped tests whose values failed in an earlier run, each with that failure.

    An id such as ``case0`` names a position, which a set fills differently in each run.
    """
    failed = {}
    skips: Counter[tuple[str, tuple[str, ...]]] = Counter()
    for attempt in earlier.attempts:
        if attempt.values and attempt.final:
            test = function_of(attempt.key), attempt.values
            if attempt.fails_the_job:
                failed[test] = attempt.message
            elif _is_unlisted_skip(attempt):
                skips[test] += 1
    lost = {}
    for final in finals:
        if final.values and _is_unlisted_skip(final):
            test = function_of(final.key), final.values
            skips[test] -= 1  # Equal values may have been skipped then, too.
            if test in failed and skips[test] < 0:
                lost[final.key] = failed[test]
    return lost


def _is_unlisted_skip(final: Attempt) -> bool:
    """Return True if a test was skipped or xfailed, and no disabled list asked for that."""
    return final.outcome in ("skipped", "xfailed") and not (final.excused or final.listed)


def _functions(receipt: Receipt, *fields: str) -> Iterator[str]:
    """Yield the function's key for each test in these fields of the receipt's files."""
    for file in receipt.files:
        for field in fields:
            yield from (join_key(file.path, function_of(name)) for name in getattr(file, field))


def cut_groups(receipts: Sequence[Receipt]) -> Iterator[Problem]:
    """Yield a problem for tests that were skipped while their group ran in another process."""
    members: defaultdict[str, list[tuple[int, Attempt]]] = defaultdict(list)
    for receipt in receipts:
        files = [file for file in receipt.files if file.groups]
        if not files:
            continue
        finals = {each.key: each for each in receipt.attempts if each.final}
        for file in files:
            for group, names in file.groups.items():
                found = (finals.get(join_key(file.path, name)) for name in names)
                members[group] += ((receipt.header.shard, each) for each in found if each)
    skipped = {}
    for group, tests in members.items():
        passed_in = {(shard, attempt.worker) for shard, attempt in tests if attempt.passed}
        for shard, attempt in tests:
            if _is_cut_off(group, shard, attempt, passed_in):
                skipped[attempt.key] = shard
    if skipped:
        message = (
            f"{plural(len(skipped), 'test')} skipped, in another process than the tests that "
            "pytest-dependency binds them to."
        )
        fix = "Look for a crash or a serial mark that separated them."
        shards = tuple(sorted(set(skipped.values())))
        yield Problem("cut-group", message, fix, shards, tuple(skipped), Status.FAILED)


def _is_cut_off(group: str, shard: int, attempt: Attempt, passed_in: set[tuple[int, str]]) -> bool:
    """Return True if a test seems to have been skipped because its group ran elsewhere.

    ``passed_in`` holds the shard and the worker of each test of the group that passed.
    """
    needed = group.partition(DEPENDS_ON)[2]
    if not needed or attempt.outcome != "skipped" or not _is_unlisted_skip(attempt):
        return False
    is_skipped_for_it = attempt.message.endswith(DEPENDS_ON + needed)
    return is_skipped_for_it and bool(passed_in) and (shard, attempt.worker) not in passed_in


def gone_from_unchanged_files(
    receipts: Sequence[Receipt], table: TimingTable, digest_on_disk: Callable[[str], str]
) -> Iterator[Problem]:
    """Yield a problem for tests in the timings that no shard had, if their file is unchanged."""
    selection = receipts[0].header.group.selection
    digests = {path: digest for receipt in receipts for path, digest in receipt.sources.items()}
    owned: defaultdict[str, set[str]] = defaultdict(set)
    for file in (file for receipt in receipts for file in receipt.files):
        owned[file.path].update(file.owned)
    gone: list[str] = []
    for path, known in table.files.items():
        names = [name for name in known.tests if name not in owned[path]]
        if names and selection.covers(path):
            digest = digests.get(path) or digest_on_disk(path)
            # Timings without a digest cannot show an edit, so the file counts as unchanged.
            if digest and known.digest in ("", digest):
                gone += (join_key(path, name) for name in names)
    if gone:
        message = (
            f"the timings know {plural(len(gone), 'test')} that no shard collected, "
            "in files that are not known to have changed."
        )
        fix = (
            "Look for a missing package or device. If the tests are meant to be gone, "
            "run `gpushard merge --update-timings` once without --strict."
        )
        yield Problem("vanished-tests", message, fix, tests=tuple(gone))
