"""Export benchmark results, in gpushard's format and as PyTorch's benchmark records (v3)."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from pytest_gpushard.benchmarks.report import label
from pytest_gpushard.merge.verify import Verdict
from pytest_gpushard.model import Attempt, Header, Measurement
from pytest_gpushard.support.text import whole_number


def results_data(verdict: Verdict) -> dict[str, Any]:
    """Return the JSON data that ``--results`` writes."""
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
    return {"version": 1, "results": results}


def pytorch_records(verdict: Verdict, environ: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return one record for each metric. Unknown fields are left for the uploader to add."""
    records = []
    for header, attempt, each in _measurements(verdict):
        metrics = {
            "latency (ms)": each.median * 1e3,
            "bandwidth (GB/s)": (each.bytes_per_second or 0) / 1e9,
            "throughput (TFLOP/s)": (each.flops_per_second or 0) / 1e12,
        }
        shared = _metadata(header, attempt, environ) | _description(header, attempt, each)
        about = {"spread": f"{each.spread:.4f}", "samples": str(each.samples)}
        records += [
            shared | {"metric": {"name": name, "benchmark_values": [value], "extra_info": about}}
            for name, value in metrics.items()
            if value
        ]
    return records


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
    for receipt in (receipt for group in verdict.groups for receipt in group.receipts):
        for attempt in receipt.attempts:
            if attempt.final:
                for measurement in attempt.measurements:
                    yield receipt.header, attempt, measurement
