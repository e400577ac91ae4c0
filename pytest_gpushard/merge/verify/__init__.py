"""Decide from the receipts whether a merge passes. Nothing here does I/O.

A merge fails if a test failed, a file could not be collected, or a check found a ``Problem``.
``GroupVerdict.status`` and ``Verdict.status``, in verdict.py, turn these into the exit code.
A group whose jobs the CI matrix marks as unstable cannot fail the merge.

These are the checks, each with the ``Problem.kind`` that ``--json`` shows. Those marked * give
exit code 1 (failed). The others give exit code 3 (incomplete), which wins if both occur.

checks.py: did every shard finish, and run each of its tests once?
    missing-shard          A shard left no receipt.
    missing-attempt        A resumed shard builds on a receipt that is missing.
    ambiguous-shard        Two different jobs ran the same shard.
    incomplete-shard       A shard died, was interrupted or ended early.
    not-run *              A shard stopped at --maxfail or at a collection error.
    teardown-error *       A shared fixture failed to tear down.
    exit-status *          pytest exited with an error, though no test failed.
    no-tests *             No test was selected.
    other-plan             The shards used different plans.
    other-files            Some shards did not find a file that others found.
    other-tests            The shards collected different tests.
    lost-files             No shard collected a file.
    lost-tests             No shard ran a collected test. With a queue, this replaces the
                           problems of a shard that is missing or ended early.
    lost-values            No shard ran one of a function's parameter values.
    split-group            The shards disagreed about a group of tests, and each ran a part.
    ran-twice              A test ran more than once.
lost_tests.py: were tests skipped or dropped unnoticed?
    lost-gpu               A shard had no GPU, though it should have.
    failed-then-skipped *  A test failed, and then did not run instead of passing.
    failed-try *           A new test failed under repeat-new, and passed in a re-run.
    cut-group *            A test was skipped because its dependency ran in another process.
    vanished-tests         With --strict: known tests are gone from unchanged files.
re_runs.py: do the results from before a re-run still hold?
    other-inputs           A package, variable or file has changed since a shard ran.
    order-dependent *      A test failed after other tests, and has passed only without them.
new_skips.py: do the tests that passed in the last recorded run still run?
    newly-skipped *        More of them skip than there are tests that ran.
    unknown-skips          That may be so, and the timings cannot be read.
stale_receipts.py: are the receipts up to date?
    outdated               The checkout has changed since the run.
    incomplete-shard       A later run of a shard stopped before collection.
expected.py: did every job of --matrix run?
    missing-group          A job of the matrix has no group of receipts.
verdict.py: is there a run to verify, and was it flaky?
    no-receipts            There is nothing to verify.
    flaky *                With fail-on-flaky: a test both failed and passed.
../earlier_runs.py: did an earlier attempt's merge record a failed try (failed-try, above)?
    unknown-tries          The store or the history cannot be read to tell.
../code_coverage.py: do the shards together reach the threshold for coverage?
    low-coverage *         The total is below it.
    unknown-coverage       Data is missing or damaged, so there is no total.
../cli.py: can every receipt be read?
    unreadable-receipt     A receipt has no readable header.

To add a check, call it from ``find_problems`` in checks.py. The other files support the checks:
groups.py chooses the receipts that count and joins resumed ones, queued.py credits each test of a
queue to one shard, coverage.py compares the tests that the shards collected, problems.py defines
``Problem``, and limits.py writes the "Not proved" notes, which fail nothing.
"""

from pytest_gpushard.merge.verify.coverage import unseen_tests
from pytest_gpushard.merge.verify.problems import Problem, Status
from pytest_gpushard.merge.verify.verdict import GroupVerdict, Verdict, failing_on_flakes, verify

__all__ = [
    "GroupVerdict",
    "Problem",
    "Status",
    "Verdict",
    "failing_on_flakes",
    "unseen_tests",
    "verify",
]
