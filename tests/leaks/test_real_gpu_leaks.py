"""The leak check's GPU probes, on a real NVIDIA GPU. They only allocate and read counters."""

import importlib.util

import pytest

from tests.runner.test_real_gpu import gpu_model  # noqa: F401

pytestmark = pytest.mark.usefixtures("gpu_model")


def check(suite, source):
    suite.write("test_ops.py", source)
    return suite.run("--gpushard-mode=mem-leak-check", isolated=True)


def leaking_probes(suite):
    return [
        {growth.probe for growth in attempt.growth if growth.verdict == "leak"}
        for attempt in suite.receipt().attempts
    ]


def test_a_kept_tensor_fails_and_a_workspace_does_not(suite):
    result = check(
        suite,
        """\
        import torch
        RESULTS = []
        def test_first_matmul(): torch.eye(64, device="cuda") @ torch.eye(64, device="cuda")
        def test_leaks(): RESULTS.append(torch.ones(1, 2, dtype=torch.half, device="cuda"))
        """,
    )
    assert leaking_probes(suite) == [set(), {"torch"}]
    result.stdout.fnmatch_lines(
        [
            "  Tensor of shape (1, 2) and torch.float16 on cuda:0, allocated at test_ops.py:4, "
            "held by test_ops.RESULTS[[]4[]]"
        ]
    )


def test_kept_pinned_memory_fails_and_freed_pinned_memory_does_not(suite):
    result = check(
        suite,
        """\
        import pytest, torch
        KEPT = []
        def test_before_cuda_starts(): KEPT.append(torch.empty(1 << 20).pin_memory())
        def test_frees(): [torch.empty(1000).pin_memory() for _ in range(8)]
        def test_takes_a_freed_block(): KEPT.append(torch.empty(1000).pin_memory())
        def test_copies(): torch.empty(1 << 24).pin_memory().cuda(non_blocking=True)
        def test_copies_back(): torch.ones(1 << 24, device="cuda").to("cpu", non_blocking=True)
        def test_scalar(): assert torch.ones(1, device="cuda").item() == 1
        def test_small(): KEPT.append(torch.empty(8, pin_memory=True))
        """,
    )
    pinned, clean = {"pinned"}, set()
    assert leaking_probes(suite) == [pinned, clean, pinned, clean, clean, clean, pinned]
    result.stdout.fnmatch_lines(
        [
            "Memory leak: 4 MiB a run (pinned, host).",
            "  Tensor of shape (1048576,) and torch.float32 on cpu, allocated at test_ops.py:3, *",
        ]
    )


def test_tensors_in_garbage_neither_fail_a_test_nor_hide_a_leak(suite):
    check(
        suite,
        """\
        import torch
        KEPT = []
        def test_cycle():
            cycle = [torch.ones(1024, device="cuda")]
            cycle.append(cycle)
        def test_cycle_and_leak():
            test_cycle()
            KEPT.append(torch.ones(1, device="cuda"))
        """,
    )
    assert leaking_probes(suite) == [set(), {"torch"}]


def test_a_new_stream_for_each_run_neither_repeats_every_test_nor_hides_a_leak(suite):
    check(
        suite,
        """\
        import pytest, torch
        KEPT = []
        @pytest.fixture(autouse=True)
        def new_stream():
            with torch.cuda.stream(torch.cuda.Stream()): yield
        def test_first(): torch.eye(64, device="cuda") @ torch.eye(64, device="cuda")
        def test_second(): test_first()
        def test_leaks(): KEPT.append(torch.eye(64, device="cuda"))
        """,
    )
    # Each stream's first tensor also takes a new block from the driver.
    assert [probes - {"driver"} for probes in leaking_probes(suite)] == [set(), set(), {"torch"}]
    assert suite.ran().count("test_ops.py::test_second") == 1


GRAPH = """\
import pytest, torch
KEPT = []
@pytest.fixture(scope="module")
def captured():
    # cuBLAS splits so long a sum, and keeps the parts in the workspace of the warmed-up stream.
    left = torch.ones(64, 1 << 17, device="cuda")
    right, stream, graph = left.T.contiguous(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        result = left @ right
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        torch.mm(left, right, out=result)
    return graph, result, (left, right), blocks_of(stream)
def blocks_of(stream):
    segments = [s for s in torch.cuda.memory_snapshot() if s["stream"] == stream.cuda_stream]
    return {s["address"] for s in segments if s["allocated_size"]}
def replay(graph, result, inputs, blocks):
    result.zero_()
    graph.replay()
    assert result.eq(1 << 17).all()
    assert blocks <= {s["address"] for s in torch.cuda.memory_snapshot() if s["allocated_size"]}
def test_before(captured): replay(*captured)
def test_leaks(captured): KEPT.append(torch.ones(1, device="cuda"))
def test_after(captured): replay(*captured)
def test_new_stream(captured):
    with torch.cuda.stream(torch.cuda.Stream()):
        layer = torch.nn.Linear(64, 64, device="cuda")
        layer(torch.ones(64, 64, device="cuda")).sum().backward()
def test_at_last(captured): replay(*captured)
"""


def test_a_live_graph_keeps_its_workspace(suite):
    check(suite, GRAPH).assert_outcomes(passed=4, failed=1)
    assert leaking_probes(suite) == [set(), {"torch"}, set(), set(), set()]


def test_extra_runs_do_not_train_a_shared_model(suite):
    result = check(
        suite,
        """\
        import pytest, torch
        @pytest.fixture(scope="module")
        def training():
            model = torch.nn.Linear(4, 4, device="cuda")
            torch.nn.init.zeros_(model.bias)
            return model, torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
        def test_step(training):
            model, optimizer = training
            model(torch.ones(4, device="cuda")).sum().backward()
            optimizer.step()
        def test_stepped_once(training):
            bias = training[0].bias
            assert (bias.tolist(), bias.grad.tolist()) == ([-1] * 4, [1] * 4)
        """,
    )
    result.assert_outcomes(passed=2)
    assert suite.ran().count("test_ops.py::test_step") > 1


def test_extra_runs_do_not_change_a_shared_cupy_array(suite):
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("needs cupy")
    result = check(
        suite,
        """\
        import cupy
        STATE = {"sum": cupy.zeros(4)}
        def test_adds(): STATE["sum"] += STATE.setdefault("ones", cupy.ones(4))
        def test_added_once(): assert STATE["sum"].tolist() == [1] * 4
        """,
    )
    result.assert_outcomes(passed=2)
    assert suite.ran().count("test_ops.py::test_adds") > 1


@pytest.mark.parametrize(
    ("probe", "module", "allocation"),
    [
        ("driver", "cupy", "cuda.runtime.malloc(32 << 20)"),
        ("cupy", "cupy", "ones(8)"),
        ("jax", "jax", "numpy.ones(8)"),
    ],
    ids=["driver", "cupy", "jax"],
)
def test_each_probe_sees_its_own_leak(suite, monkeypatch, probe, module, allocation):
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"needs {module}")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    source = f"import {module}\nKEPT = []\ndef test_leaks(): KEPT.append({module}.{allocation})"
    result = check(suite, source)
    if probe == "driver" and "the driver does not list this process" in result.stdout.str():
        pytest.skip("this container hides our pid from the driver")
    assert leaking_probes(suite) == [{probe}]
