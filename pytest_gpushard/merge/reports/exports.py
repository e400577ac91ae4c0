"""Export a verdict for programs: as JSON, as JUnit, and as benchmark results in two formats."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pytest_gpushard.benchmarks.report import label
from pytest_gpushard.keys import join_key
from pytest_gpushard.merge.features import FEATURES
from pytest_gpushard.merge.table import Table
from pytest_gpushard.merge.verdict import GroupVerdict, Problem, Verdict
from pytest_gpushard.model import Attempt, Header, Measurement, Outcome, Shard
from pytest_gpushard.receipts.junit import Case, write_junit
from pytest_gpushard.support.commands import reproduction
from pytest_gpushard.support.files import write_text
from pytest_gpushard.support.text import whole_number

_SEVERITY: dict[Outcome, int] = {
    "skipped": 0,
    "xfailed": 1,
    "xpassed": 2,
    "passed": 2,
    "error": 3,
    "failed": 4,
}


def verdict_data(verdict: Verdict) -> dict[str, Any]:
    """Return the verdict as the data that ``--json`` prints."""
    return {
        "version": 1,
        "status": verdict.status.name.lower(),
        "exit_code": int(verdict.status),
        "groups": list(map(_group_data, verdict.groups)),
        "problems": [_problem_data(problem) for problem in verdict.problems],
        "unmatched": verdict.unmatched_entries,
        "set_aside": [receipt.source for receipt in verdict.set_aside],
    }


def _group_data(group: GroupVerdict) -> dict[str, Any]:
    return {
        "name": group.group.describe(),
        "config": group.group.config,
        "mode": group.group.mode,
        "tags": dict(group.group.tags),
        "num_shards": group.group.num_shards,
        "status": group.status.name.lower(),
        "unstable": group.unstable,
        "planned": group.planned,
        "ran": len(group.finals),
        "outcomes": dict(group.outcomes),
        "shards": [_shard_data(shard) for shard in group.shards],
        "failures": [
            {"test": each.key, "message": each.message, "shard": receipt.header.shard}
            | _pollution_data(group, each.key)
            for receipt, each in group.failures
        ],
        "causes": [
            {"message": cause.message, "tests": [each.attempt.key for each in cause.failures]}
            for cause in group.causes
        ],
        "precedents": [{"test": key, **each._asdict()} for key, each in group.precedents.items()],
        "flaky": [
            {
                "test": f.key,
                "failures": f.failures,
                "passes": f.passes,
                "message": f.first_failure.message,
            }
            | _pollution_data(group, f.key)
            for f in group.flakes
        ],
        "newly_skipped": [
            {"test": key, "reason": reason} for key, reason in group.newly_skipped.items()
        ],
        "ran_twice": list(group.ran_twice),
        **{key: value for each in FEATURES for key, value in each.data(group).items()},
        "time_spent": group.time_spent.as_data(),
        "coverage": group.coverage and group.coverage.as_data(),
        "skipped_files": [file.path for file in group.files_with("skipped")],
        "collection_errors": [file.path for file in group.broken_files],
        "problems": [_problem_data(problem) for problem in group.problems],
        "unproved": list(group.unproved),
    }


def _pollution_data(group: GroupVerdict, key: str) -> dict[str, Any]:
    return {"likely_polluted": key in group.polluted, "bisect": group.polluted.get(key)}


def _shard_data(shard: Shard) -> dict[str, Any]:
    receipt = shard.receipt
    return {
        "shard": receipt.header.shard,
        "receipt": receipt.source,
        "plan": receipt.plan and receipt.plan.digest,
        "tests": len(shard.finals),
        "reused": shard.reused,
        "seconds": round(receipt.seconds, 3),
        "expected_seconds": receipt.plan and receipt.plan.expected_seconds,
        "stopped": receipt.closing and receipt.closing.reason,
    }


def _problem_data(problem: Problem) -> dict[str, Any]:
    return asdict(problem) | {"status": problem.status.name.lower()}


def export_junit(path: Path, verdict: Verdict) -> None:
    """Write one suite for each group, and a last one with an error for each problem.

    So the report fails whenever the merge does.
    """
    suites = [(each.group.describe(), junit_cases(each.table)) for each in verdict.groups]
    errors = []
    for each in (*verdict.problems, *(p for group in verdict.groups for p in group.problems)):
        # The tests that never ran have errors of their own.
        if each.status and each.kind != "not-run":
            key, text = join_key("gpushard", each.kind), f"{each.message} {each.cure}"
            errors.append(Case(Attempt(key, "error", message=text, details=text)))
    write_junit(path, [*suites, ("gpushard", errors)] if errors else suites)


def junit_cases(table: Table) -> list[Case]:
    """Return one case for each test. If a test has several verdicts, use the worst."""
    worst: dict[tuple[str, int], Case] = {}
    for shard in table.shards:
        for copy, case in _cases_of(shard, table):
            test = case.verdict.key, copy
            known = worst.get(test)
            if known is None or _SEVERITY[case.verdict.outcome] > _SEVERITY[known.verdict.outcome]:
                worst[test] = case
    return list(worst.values())


def _cases_of(shard: Shard, table: Table) -> Iterator[tuple[int, Case]]:
    """Yield each case of a shard, with a number that tells tests of the same name apart."""
    for file in shard.receipt.files:
        if file.status == "skipped":
            yield 0, Case(Attempt(file.path, "skipped", message=file.message))
        elif file.status == "error":
            error = Attempt(file.path, "error", message="collection failure", details=file.message)
            yield 0, Case(error)

    header, owned = shard.header, Counter(shard.owned)
    counts_flakes = header.group.mode_rules.counts_flakes
    for (receipt, verdict, copy), tries in table.rows(shard):
        failures: Sequence[Attempt] = ()
        if len(tries) > 1 and counts_flakes:
            failures = [a for _, a, _ in tries if a.may_be_flake and a is not verdict]
        if verdict.is_excused_failure:  # It must not fail the program that reads the report.
            verdict = verdict._replace(outcome="skipped")
        elif verdict.failed:
            advice = f"Reproduce it with: {reproduction(receipt, verdict).command}"
            verdict = verdict._replace(details=f"{verdict.details}\n\n{advice}")
        # A test that ran more often than planned is still one case.
        yield copy and min(copy, max(owned[verdict.key] - 1, 0)), Case(verdict, failures)

    name = f"shard {header.shard} of {header.group.num_shards}"
    message = f"no result: {name} stopped before this test had finished"
    finished = Counter(each.key for each in shard.finals)
    for key, count in owned.items():
        for copy in range(finished[key], count):
            tried = [each.attempt for each in table.tries.get(key, ()) if each.copy == copy]
            error = Attempt(
                key, "error", message=message, details=tried[-1].details if tried else ""
            )
            yield copy, Case(error, [each for each in tried if each.may_be_flake and counts_flakes])


def export_results(path: Path, verdict: Verdict) -> None:
    """Write the benchmark results as JSON."""
    results = [
        {
            "test": attempt.key,
            "outcome": attempt.outcome,
            **asdict(each),
            "clock": each.clock,
            "bytes_per_second": each.bytes_per_second,
            "flops_per_second": each.flops_per_second,
            "config": header.group.config,
            "tags": dict(header.group.tags),
            "commit": header.origin.commit,
            "started": attempt.started,
        }
        for header, attempt, each in _measurements(verdict)
    ]
    write_text(path, json.dumps({"version": 1, "results": results}, indent=2) + "\n")


def export_pytorch_results(path: Path, verdict: Verdict) -> None:
    """Write one of PyTorch's benchmark records for each metric. The uploader adds what we lack."""
    records = []
    for header, attempt, each in _measurements(verdict):
        metrics = {
            "latency (ms)": each.median * 1e3,
            "bandwidth (GB/s)": (each.bytes_per_second or 0) / 1e9,
            "throughput (TFLOP/s)": (each.flops_per_second or 0) / 1e12,
        }
        shared = _metadata(header, attempt, os.environ) | _description(header, attempt, each)
        about = {"spread": f"{each.spread:.4f}", "samples": str(each.samples)}
        records += [
            shared | {"metric": {"name": name, "benchmark_values": [value], "extra_info": about}}
            for name, value in metrics.items()
            if value
        ]
    write_text(path, json.dumps(records, indent=2) + "\n")


def _metadata(header: Header, attempt: Attempt, environ: Mapping[str, str]) -> dict[str, Any]:
    origin, job = header.origin, environ.get("JOB_ID", "")
    known = {
        "schema_version": "v3",
        "name": header.group.config,
        "timestamp": int(attempt.started),
        "repo": environ.get("GITHUB_REPOSITORY"),
        "head_branch": origin.branch,
        "head_sha": origin.commit,
        "workflow_id": whole_number(origin.run),
        "run_attempt": origin.attempt,
        "job_id": whole_number(job),
    }
    return {name: value for name, value in known.items() if value}


def _description(header: Header, attempt: Attempt, each: Measurement) -> dict[str, Any]:
    tags = dict(header.group.tags)
    machine = {"clock": each.clock, "driver": each.driver}
    return {
        "benchmark": {
            "name": header.group.config,
            "dtype": each.problem.get("dtype", ""),
            "extra_info": tags | machine | {"device": each.device},
        },
        "model": {
            "name": label(attempt, each),
            "type": each.problem.get("kernelType", "kernel"),
            "backend": tags.get("backend", ""),
            "extra_info": dict(each.problem),
        },
        "runners": [{"name": each.device, "gpu_info": each.device, "extra_info": machine}],
    }


def _measurements(verdict: Verdict) -> Iterator[tuple[Header, Attempt, Measurement]]:
    for shard in (shard for group in verdict.groups for shard in group.shards):
        for attempt in shard.finals:
            yield from ((shard.header, attempt, each) for each in attempt.measurements)
