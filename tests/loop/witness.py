"""The conftest of a drawn suite. It injects the faults, and logs what really happens."""

import atexit
import ctypes
import json
import os
import random
import resource
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_gpushard.live_queue import server

server.LEASE_SECONDS = 3.0
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
STATE = Path(os.environ["LOOP_STATE"])
SCENARIO = json.loads((STATE / "faults.json").read_text())
# Read through os.environ, the job's number would be an input, and nothing would ever be reused.
getenv = ctypes.CDLL(None).getenv
getenv.restype = ctypes.c_char_p
JOB = "replay" if "GPUSHARD_CONFIRMING" in os.environ else (getenv(b"GITHUB_LOOP") or b"").decode()
RUNS_TESTS = "PYTEST_XDIST_WORKER" in os.environ or not SCENARIO["workers"]
os.environ.setdefault("LOOP_CONTROLLER", str(os.getpid()))
TOKEN = os.environ["LOOP_TOKEN"]
context = {"is_dead": False, "polluter": "", "test": "", "id": ""}


class Case:
    def __init__(self, value):
        self.value = value


def shuffled(values):
    order = random.sample(values, len(values))
    log("shuffle", " ".join(each.value for each in order), "ok")
    return order


def rotated(values):
    start = int(JOB) % len(values) if JOB.isdigit() else 0
    return values[start:] + values[:start]


def log(point, target, event):
    line = {"job": JOB, "pid": os.getpid(), "point": point, "target": target, "event": event}
    with (STATE / "log").open("a") as file:
        file.write(json.dumps(line | context) + "\n")


def fault_at(point, target):
    for number, fault in enumerate(SCENARIO["faults"]):
        if (fault["point"], fault["target"]) == (point, target):
            for visit, kind in enumerate(fault["visits"][:-1]):
                with suppress(FileExistsError):
                    (STATE / f"visited-{number}-{visit}").touch(exist_ok=False)
                    return kind
            return fault["visits"][-1]
    return ""


def read_world():
    if SCENARIO["world"] == "variable":
        return os.environ["LOOP_WORLD"]
    if SCENARIO["world"] == "data":
        return Path("world.txt").read_text()
    return __import__(f"world_of_{SCENARIO['world']}").VALUE


def leave_a_child():
    """In a session of its own, and holding the worker's pipes."""
    if child := os.fork():
        log("child", child, "ok")
    else:
        os.setsid()
        time.sleep(100)
        os._exit(0)


def cover(label):
    """Run the line of the measured module that only this test runs."""
    if SCENARIO["coverage"]:
        from measured import lines

        getattr(lines, label.replace(":", "_"))()


def use_memory(label):
    """Log how much the living processes of this job then hold together."""
    if gib := SCENARIO["gib"][label.partition(":")[0]]:
        import torch

        torch.use(gib)
        (STATE / f"held-{JOB}-{os.getpid()}-{gib}").touch()
        held = {}
        for file in STATE.glob(f"held-{JOB}-*"):
            pid, size = file.name.split("-")[2:]
            if Path(f"/proc/{pid}/exe").exists():
                held[pid] = max(held.get(pid, 0), int(size))
        log("memory", sum(held.values()), "ok")


def launch_kernel():
    if SCENARIO["autotune"]:
        from tuned_kernel import launch

        total = launch(1)
        log("launch", {"block": total.block, "is_timed": total.is_timed}, "ok")


def visit(point, target="", fits_the_world=True):
    kind = fault_at(point, target) if RUNS_TESTS else ""
    if context["is_dead"] and point == "call":
        log(point, target, "victim")
        cover(target)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if kind == "pollute":
        context["polluter"], kind = context["id"], ""
    elif (context["polluter"] and point == "call") or (not kind and not fits_the_world):
        kind = "fail"
    if kind == "unlucky":  # Its own seed passes.
        kind = "fail" if random.Random(0).random() < 0.4 else ""
    if kind == "overrun":
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        driver.launch(b"write drawn kernels.py:1\n")
    if kind == "pause controller":
        os.kill(int(os.environ["LOOP_CONTROLLER"]), signal.SIGSTOP)
        kind = ""
    log(point, target, kind or "ok")
    if point == "call":
        cover(target)
        use_memory(target)
        launch_kernel()
    if kind in ("crash", "exit", "kill", "hang") and SCENARIO["workers"] and point != "atexit":
        leave_a_child()
    if kind == "fail":
        print("The token is", TOKEN)
        raise AssertionError(f"drawn to fail with {TOKEN}")
    if kind == "skip":
        pytest.skip(f"drawn to skip with {TOKEN}")
    if kind == "xfail":
        pytest.xfail(f"drawn to xfail with {TOKEN}")
    if kind == "stop":
        pytest.exit(f"drawn to stop with {TOKEN}", 0)
    if kind == "crash":
        ctypes.string_at(0)
    if kind == "exit":
        os._exit(0)
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "hang":
        ctypes.PyDLL(None).sleep(100)
    if kind == "dead":
        context["is_dead"] = True
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if kind == "kill controller":
        os.kill(int(os.environ["LOOP_CONTROLLER"]), signal.SIGKILL)


def label(item):
    case = item.callspec.params["case"] if hasattr(item, "callspec") else "v0"
    value = case[0] if isinstance(case, tuple) else getattr(case, "value", case)
    return f"{item.originalname}:{value.partition('-')[0]}"


def pytest_addoption(parser):
    parser.addoption("--device")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    context["test"], context["id"] = label(item), item.nodeid.removesuffix("@g")
    visit("before", label(item))
    result = yield
    visit("after", label(item))
    context["test"] = ""
    return result


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    log("attempt", label(item), "ok")


@pytest.fixture
def body(request):
    name = label(request.node)
    visit("setup", name)

    def call():
        needs = SCENARIO["needs"].get(name)
        visit("call", name, fits_the_world=not needs or read_world() in needs)

    yield call
    visit("teardown", name)


def _shared(scope):
    @pytest.fixture(scope=scope, name=f"{scope}_fixture")
    def fixture():
        visit("shared-setup", scope)
        yield
        visit("shared-teardown", scope)

    return fixture


class_fixture, module_fixture = _shared("class"), _shared("module")
package_fixture, session_fixture = _shared("package"), _shared("session")


def pytest_sessionfinish():
    visit("sessionfinish")


def pytest_unconfigure():
    visit("unconfigure")


if os.environ.get("LOOP_BROKEN"):
    raise ImportError(f"drawn to be broken with {TOKEN}")
atexit.register(visit, "atexit")
visit("conftest")
