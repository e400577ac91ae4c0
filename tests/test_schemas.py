"""The schemas are fresh, accept what any release writes, and refuse what a reader cannot use."""

import gzip
import json
import lzma
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

ROOT = Path(__file__).parent.parent
SCHEMAS = ROOT / "data/schemas"
RELEASED = ROOT / "tests/released"
FILES = {
    "baseline": ["*baseline.json"],
    "clock-lock": ["clock-lock.json"],
    "disabled": ["disabled.json"],
    "inputs": ["inputs.json"],
    "kernel-diff": ["kernel-diff.json"],
    "kernels": ["*-kernels*"],
    "memory": ["memory.json"],
    "merge": ["merge.json", "compiled.json", "queued.json", "resumed.json", "workers.json"],
    "receipt": ["*.jsonl"],
    "results": ["results.json"],
    "rotation": ["rotation.json"],
    "timings": ["gpushard-timings.json", "timings.json", "*-timings-*"],
}
"""By schema, the names of its files among the released ones and the samples."""


@cache
def validator(name, *, is_closed=False):
    """A closed schema also refuses the keys that it does not name."""

    def closed(part):
        is_record = is_closed and part.get("type") == "object" and "properties" in part
        return part | {"additionalProperties": False} if is_record else part

    schema = json.loads((SCHEMAS / f"{name}.schema.json").read_text(), object_hook=closed)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def documents(name, *folders):
    """Return the JSON documents of one format in these folders."""
    found = []
    for file in sorted(f for x in folders for glob in FILES[name] for f in x.rglob(glob)):
        unpack = {".gz": gzip.decompress, ".xz": lzma.decompress}.get(file.suffix, bytes)
        data = unpack(file.read_bytes())
        found += map(json.loads, data.splitlines() if file.suffix == ".jsonl" else [data])
    assert found
    return found


def test_the_generated_schemas_are_fresh(tmp_path):
    # In a process of its own, since other tests may have declared attachments in this one.
    subprocess.run([sys.executable, SCHEMAS / "generate.py", tmp_path], check=True)
    fresh = {file.name: file.read_text() for file in tmp_path.iterdir()}
    kept = {file.name: file.read_text() for file in SCHEMAS.glob("*.json")}
    generated = {name: text for name, text in kept.items() if "generate.py writes it" in text}
    assert generated == fresh, "A schema is stale. Run: python data/schemas/generate.py"


@pytest.mark.parametrize("name", sorted(f.name.split(".")[0] for f in SCHEMAS.glob("*.json")))
def test_a_schema_accepts_the_released_files_and_the_samples(name):
    for document in documents(name, RELEASED, ROOT / "data/samples"):
        validator(name).validate(document)


def test_the_schemas_name_every_key_that_a_run_writes(suite, gpushard):
    suite.write(
        "test_a.py",
        """
        import pytest
        @pytest.fixture(scope="module")
        def shared(): pass
        def test_passes(shared, record_property): record_property("size", 1)
        def test_skips(): pytest.skip()
        def test_quarantined(): assert 0
        @pytest.mark.serial
        def test_alone(): pass
        @pytest.mark.gpu_regression
        def test_speed(gpu_benchmark): gpu_benchmark(lambda: sum(range(999)))
        """,
    )
    listed = [{"test": "test_a.py::test_quarantined", "action": "quarantine"}]
    suite.write("disabled.json", json.dumps({"version": 1, "tests": listed}))
    assert suite.run("-n1", "--gpushard-disabled=disabled.json", "-k", "not other").ret == 0
    assert gpushard("merge", "--update-timings", "--update-baseline").exit_code == 0
    for name in ("receipt", "timings", "baseline"):
        for document in documents(name, suite.path):
            validator(name, is_closed=True).validate(document)


GONE = object()
TABLE = ("configs", "default")
KERNELS = ("configs", "kernels")


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        *((name, ["version"], x) for name in FILES if name != "receipt" for x in (GONE, 99)),
        ("header", ["version"], 99),
        ("header", ["version"], GONE),
        ("header", ["id"], GONE),
        ("header", ["group", "num_shards"], "2"),
        ("header", ["group", "tags"], [["no value"]]),
        ("plan", ["expected_seconds"], "long"),
        ("attempt", ["type"], GONE),
        ("attempt", ["type"], "closing"),
        ("attempt", ["key"], GONE),
        ("attempt", ["outcome"], "flaky"),
        ("attempt", ["cause"], "bad luck"),
        ("attempt", ["final"], "false"),
        ("attempt", ["growth"], [{"probe": "host"}]),
        ("attempt", ["measurements"], [{"median": "1 ms", "spread": 0, "samples": 1}]),
        ("attempt", ["compilations"], [{"cached": "no"}]),
        ("closing", ["exit_status"], 0.5),
        ("disabled-record", ["tests", 0, "action"], "ignore"),
        ("timings", ["configs"], GONE),
        ("timings", [*TABLE, "files"], GONE),
        ("timings", [*TABLE, "workers"], 0),
        ("timings", [*TABLE, "files", "test_a.py", "tests"], {"test_a": "slow"}),
        ("timings", [*TABLE, "files", "test_a.py", "tests"], {"test_a": -1}),
        ("baseline", ["baselines", 0, "median"], 0),
        ("baseline", ["baselines", 0, "device"], GONE),
        ("kernels", [*KERNELS, "kernels", 0, "recipe", "target"], GONE),
        ("kernels", [*KERNELS, "tests"], {"test_a.py::test": [-1]}),
        ("clock-lock", ["vendor"], "other"),
        ("clock-lock", ["uuid"], "GPU-1; reboot"),
        ("clock-lock", ["boot"], GONE),
        ("clock-lock", ["ranges"], [[0, 300]]),
    ],
    ids=lambda value: "gone" if value is GONE else str(value),
)
def test_a_schema_refuses_a_released_file_with_one_bad_value(name, path, value):
    if name in FILES:
        document = documents(name, RELEASED)[0]
    else:  # It names a type of record.
        lines, kind = documents("receipt", RELEASED), name.removesuffix("-record")
        name, document = "receipt", next(each for each in lines if each["type"] == kind)
    assert validator(name).is_valid(document)
    holder = document
    for step in path[:-1]:
        holder = holder[step]
    if value is GONE:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    assert not validator(name).is_valid(document)
