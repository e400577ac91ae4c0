"""Run one trial in a process of its own, and note the state that its tests leave changed."""

import json
import os
import sys
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import pytest

from pytest_gpushard.bisect.checkout import Copy
from pytest_gpushard.bisect.inside import move_into, moved
from pytest_gpushard.compat.python import run_exit_handlers
from pytest_gpushard.conditions import Conditions
from pytest_gpushard.conditions.plugin import PLAN
from pytest_gpushard.decode import decode_as
from pytest_gpushard.keys import join_key
from pytest_gpushard.runner.preload.quick_exit import expect_abrupt_exit
from pytest_gpushard.runner.preload.watch import ImportWatch
from pytest_gpushard.support.paths import FileKeys
from pytest_gpushard.support.secrets import Secrets, masked_words

REQUEST, COPY, NOTES, LOG = "request.json", "copy.json", "notes.json", "log"
"""The files in a trial's folder, beside its receipt."""
_UNSET = "unset"
FILE = "the file "
"""Starts the name of a file in a state."""
_FILE_BEFORE = {"created": "missing", "edited": "as it was", "deleted": "present"}
_TORCH_SWITCHES = (
    *("get_default_dtype", "get_default_device", "get_float32_matmul_precision", "get_num_threads"),
    *("is_grad_enabled", "is_inference_mode_enabled", "is_anomaly_enabled", "is_autocast_enabled"),
    *("are_deterministic_algorithms_enabled", "backends.cuda.matmul.allow_tf32"),
    *("backends.cuda.matmul.fp32_precision", "backends.cudnn.allow_tf32"),
    *("backends.cudnn.enabled", "backends.cudnn.benchmark", "backends.cudnn.deterministic"),
)
"""Reading any of these leaves CUDA unstarted."""
State = Mapping[str, str]


class Request(NamedTuple):
    """What a trial runs."""

    arguments: tuple[str, ...]
    victim: str
    tests: tuple[str, ...] | None
    """The tests to keep, in order. None leaves that to the arguments."""
    plan: tuple[Conditions, ...] = ()
    """If there are any, the victim is tried once in each."""


class Notes(NamedTuple):
    """What a trial saw as the victim began."""

    state: State
    shuffles: bool = False
    """Whether pytest-randomly is on."""
    libraries: tuple[str, ...] = ()


def run_trial(folder_name: str) -> NoReturn:
    """Run pytest as the folder's request says. Its receipt tells how the victim fared."""
    folder = Path(folder_name)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(folder / LOG, os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    copy = Copy(**json.loads((folder / COPY).read_text()))
    move_into(copy)
    sys.path.append(os.getcwd())  # The recorded run may have been `python -m pytest`.
    request = decode_as(Request, json.loads((folder / REQUEST).read_text()))
    status = pytest.main(
        [moved(copy, each) for each in request.arguments], [_Trial(request, folder, copy)]
    )
    # Taking torch apart would last longer than the trial.
    expect_abrupt_exit()
    run_exit_handlers()
    os._exit(status)


class _Trial:
    def __init__(self, request: Request, folder: Path, copy: Copy) -> None:
        self._request = request
        self._copy = copy
        self._folder = folder
        self._secrets = Secrets(os.environ)
        self._keys: dict[pytest.Item, str] = {}

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None]:
        self._file_keys = FileKeys(early_config.rootpath)
        self._watch = ImportWatch.join(early_config)
        early_config.stash[PLAN] = self._request.plan
        return (yield)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        name = self._secrets.mask_id(item.nodeid.partition("::")[2])
        self._keys[item] = join_key(self._file_keys.key(item.path), name)

    # After every plugin that orders tests, and before the receipt lists them.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        if self._request.tests is not None:
            by_key = {self._keys.get(item): item for item in session.items}
            session.items[:] = [by_key[key] for key in self._request.tests if key in by_key]
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if self._keys.get(item) != self._request.victim:
            return (yield)
        # Each trial has another copy, and the user knows only the original.
        copy = self._copy
        began = {k: value.replace(copy.path, copy.original) for k, value in present_state().items()}
        began |= {FILE + self._secrets.mask(name): how for name, how in copy.changes()}
        self._write_notes(item, began)
        try:
            return (yield)
        finally:  # The victim may have been the first to import torch.
            later = {name: value for name, value in present_state().items() if "torch." in name}
            self._write_notes(item, {**later, **began})

    def _write_notes(self, item: pytest.Item, state: State) -> None:
        shuffles = item.config.pluginmanager.has_plugin("randomly")
        notes = Notes(state, shuffles, tuple(self._watch.suited if self._watch else ()))
        (self._folder / NOTES).write_text(json.dumps(notes._asdict()))


def present_state() -> State:
    """Return the environment without its secrets, the working folder and torch's switches."""
    entries = masked_words([f"{name}={value}" for name, value in os.environ.items()], os.environ)
    state = {f"${name}": value for name, _, value in (each.partition("=") for each in entries)}
    state.pop("$PYTEST_CURRENT_TEST", None)
    try:
        state["the working folder"] = os.getcwd()
    except OSError:
        state["the working folder"] = "deleted"
    for name in _TORCH_SWITCHES if "torch" in sys.modules else ():
        with suppress(Exception):  # Each release of torch has other ones.
            value = attrgetter(name)(sys.modules["torch"])
            state[f"torch.{name}{'()' * callable(value)}"] = str(
                value() if callable(value) else value
            )
    return state


def changes(clean: Sequence[State], polluted: Sequence[State]) -> dict[str, tuple[str, str]]:
    """Return what is always one way without the polluters, and never that way with them."""
    found = {}
    for name in sorted({name for state in (*clean, *polluted) for name in state}):
        before, after = ({state.get(name, _UNSET) for state in each} for each in (clean, polluted))
        # A switch of torch is unset only because torch was not loaded.
        is_known = name.startswith(("$", FILE)) or _UNSET not in before | after
        if len(before) == 1 and after and before.isdisjoint(after) and is_known:
            old, new = min(before), min(after)
            if name.startswith(FILE) and old == _UNSET:
                old = _FILE_BEFORE[new]
            found[name] = (old, new)
    return found
