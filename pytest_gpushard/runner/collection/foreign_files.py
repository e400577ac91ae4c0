"""Import the files of other shards, but make no items for their tests where that is safe.

Every file is imported in pytest's order, since an import can change what other files test. Making
items takes most of collection's time, and is left out only if nothing can tell the difference: no
test of the file may be bound to another file's, and no unknown hook would see its items.
"""

import re
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import pytest

from pytest_gpushard import compat
from pytest_gpushard.runner.api import Feature, Run, ShardOwnership
from pytest_gpushard.runner.collection.bound_tests import BINDING_MARKS, refers_to_other_files
from pytest_gpushard.runner.collection.recorder import CollectionRecorder
from pytest_gpushard.runner.collection.survey import Survey

_SESSION_HOOKS = ("pytest_collection_modifyitems",)
"""These see the items of all files, wherever they are defined."""
_FILE_HOOKS = (
    "pytest_collectstart",
    "pytest_make_collect_report",
    "pytest_pycollect_makeitem",
    "pytest_generate_tests",
    "pytest_make_parametrize_id",
    "pytest_itemcollected",
    "pytest_collectreport",
)
"""In a ``conftest.py``, these see only the files below it."""
_KNOWN_PLUGINS = frozenset(
    {
        "__channelexec__",  # xdist's worker.
        "_hypothesis_pytestplugin",
        "_pytest",
        "anyio",
        "pytest_asyncio",
        "pytest_benchmark",
        "pytest_gpushard",
        "pytest_html",
        "pytest_order",
        "pytest_randomly",
        "pytest_repeat",
        "pytest_shard",
        "pytest_sugar",
        "xdist",
    }
)
"""Their hooks bind no tests, and treat a test alike whichever other files are collected."""


class ForeignFiles(Feature):
    """Decides, for each file that the plan gives to other shards, whether its items are made."""

    def __init__(self, run: Run, ownership: ShardOwnership, recorder: CollectionRecorder) -> None:
        self._run = run
        self._ownership = ownership
        self._recorder = recorder
        self._survey = Survey()
        self._put_off: dict[pytest.Module, int] = {}
        """The modules without items, each with the place that its items would have."""
        self.note = ""
        """A line for the header, if a hook has made collection slower."""

    @pytest.hookimpl(wrapper=True, trylast=True)  # So that other wrappers see the final report.
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        if not isinstance(collector, pytest.File) or collector in self._put_off:
            return (yield)
        if self._ownership.plans_tests_in(self._run.file_keys.key(collector.path)):
            return (yield)
        self._recorder.note_foreign(collector.path)
        # Only its own code knows what another kind of collector does, such as that of doctests.
        if type(collector) is pytest.Module:
            self._put_off_if_safe(collector)
        report = yield
        # The file's own shard reports a skip. An error stops every shard, as it stops pytest.
        if report.skipped or collector in self._put_off:
            # Under the file's own id, the --lf cache would forget that it once failed to import.
            return pytest.CollectReport(f"{collector.nodeid} (another shard)", "passed", None, [])
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # Before any other hook sees the items.
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        """Make the missing items after all, if a later ``conftest.py`` or test needs them."""
        if self._put_off and (
            self._has_unknown_hook(session.config.hook, _SESSION_HOOKS)
            or refers_to_other_files(items)
        ):
            made = 0
            for module, place in self._put_off.items():
                missing = _items_of(module)
                items[place + made : place + made] = missing
                made += len(missing)
        self._put_off.clear()
        return (yield)

    def _put_off_if_safe(self, module: pytest.Module) -> None:
        """Step into ``collect``, so that pytest itself reports how the import went."""
        make_items = module.collect

        def collect() -> Iterable[pytest.Item | pytest.Collector]:
            __tracebackhide__ = True
            module.collect = make_items  # type: ignore[method-assign]
            with ExitStack() as stack:
                if not self._is_watched(module) and self._is_never_run(module.path):
                    stack.enter_context(compat.sparing_the_rewrite(module.config, module.path))
                _ = module.obj  # This imports it, which may also load plugins.
            if self._is_watched(module) or not self._survey.is_self_contained(module):
                return make_items()
            self._put_off[module] = len(module.session.items)
            return []

        module.collect = collect  # type: ignore[method-assign]

    def _is_watched(self, module: pytest.Module) -> bool:
        return self._has_unknown_hook(module.config.hook, _SESSION_HOOKS) or self._has_unknown_hook(
            module.ihook, _FILE_HOOKS
        )

    def _is_never_run(self, path: Path) -> bool:
        """Return whether a file's text shows that no test of this shard will run its asserts.

        In a fresh checkout, rewriting them takes ten times as long as the import.
        """
        if sys.flags.optimize or path.stem.encode() in self._imported_names:
            return False
        text = _text_of(path)
        if any(mark.encode() in text for mark in BINDING_MARKS):
            return False
        # Any module may import a helper. So each assert must follow the `def` of a test.
        return all(each.startswith(b"test") for each in text.split(b"def ") if b"assert " in each)

    @cached_property
    def _imported_names(self) -> set[bytes]:
        """The words in the test files' import statements, since one may inherit from another."""
        root = self._run.config.rootpath
        texts = (_text_of(root / file) for file in self._run.timings.table.files)
        lines = (line for text in texts for line in text.splitlines() if b"import" in line)
        return {word for line in lines for word in re.findall(rb"\w+", line)}

    def _has_unknown_hook(self, hooks: object, names: Iterable[str]) -> bool:
        """Return whether the project or an unknown plugin has such a hook, and note the first."""
        for name, home in _implementations(hooks, names):
            if home.partition(".")[0] not in _KNOWN_PLUGINS:
                self.note = self.note or (
                    f"other shards' tests were collected too, for {name} in {home}"
                )
                return True
        return False


def _text_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:  # The timings may name a file that is gone.
        return b""


def _items_of(module: pytest.Module) -> list[pytest.Item]:
    """Collect a module a second time, which pytest 8 would refuse as a duplicate."""
    report = module.ihook.pytest_make_collect_report(collector=module)
    items = [item for node in report.result for item in module.session.genitems(node)]
    module.ihook.pytest_collectreport(report=report)
    return items


def _implementations(hooks: object, names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the name of each hook with each module that implements it."""
    for name in names:
        for each in getattr(hooks, name).get_hookimpls():
            yield name, str(getattr(each.function, "__module__", each.plugin_name))
