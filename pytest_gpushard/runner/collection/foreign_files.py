"""Import the files of other shards, but make no items for their tests where that is safe.

Every file is imported in pytest's order, since an import can change what other files test. Making
items takes most of collection's time, and is left out only if nothing can tell the difference: no
test of the file may be bound to another file's, and no unknown hook would see its items.
"""

import re
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from pytest_gpushard.compat.pytest import marker_if_fixture, sparing_the_rewrite
from pytest_gpushard.runner.api import Feature, Run, ShardOwnership
from pytest_gpushard.runner.collection.recorder import CollectionRecorder
from pytest_gpushard.runner.collection.ties import BINDING_MARKS, refers_to_other_files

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
_PARAMETER_SET = type(pytest.param())
_CONTAINERS: set[type] = {list, tuple, set, frozenset, dict, type({}.keys()), type({}.values())}
_WITHOUT_MARKS: set[type] = {range, str, type({}.items())}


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
                    stack.enter_context(sparing_the_rewrite(module.config, module.path))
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


class _CannotTellError(Exception):
    """Only making the items would show their marks, or doing so has effects of its own."""


class Survey:
    """Looks for binding marks wherever pytest would take an item's marks from."""

    def __init__(self) -> None:
        self._plugins: set[object] = set()
        """The plugins and conftests whose fixtures are known to bind no tests."""

    def is_self_contained(self, module: pytest.Module) -> bool:
        """Return whether the module's items would bind no test, and making them has no effect.

        The answer is False in any doubt, which costs only time.
        """
        plugins = module.config.pluginmanager.get_plugins()
        try:
            marks = [*module.iter_markers(), *_marks_within(module, [vars(module.obj)])]
            marks += [each for mark in marks for each in _marks_of_cases(_cases_of(mark))]
            for plugin in plugins - self._plugins:
                marks += _marks_of_fixtures(plugin)
            if any(mark.name in BINDING_MARKS for mark in marks):
                return False
        except Exception:  # The suite's objects can raise anything. pytest reports it, or copes.
            return False
        self._plugins = plugins
        return True


def _marks_of_fixtures(plugin: object) -> Iterator[Any]:
    """Yield the marks that the ``params`` of a plugin's fixtures put on the tests that use them."""
    for holder in (plugin, *type(plugin).__mro__):
        for value in getattr(holder, "__dict__", {}).values():
            if fixture := marker_if_fixture(value):
                yield from _marks_of_cases(_cases_with_ids(fixture.params or (), fixture.ids))


def _marks_within(module: pytest.Module, namespaces: Iterable[Mapping[str, Any]]) -> Iterator[Any]:
    """Yield the marks of the tests and classes in a module's or class's namespaces."""
    for namespace in namespaces:
        for name, value in list(namespace.items()):
            # pytest makes an instance of each test class.
            if name == "pytest_generate_tests" or (
                name in ("__init__", "__new__") and _is_own(value)
            ):
                raise _CannotTellError
            if name == "pytestmark":
                yield from _as_list(value)
            elif isinstance(value, type):
                if module.istestclass(value, name) or _is_test_case(value):
                    yield from _marks_within(module, map(vars, value.__mro__[:-1]))
            elif fixture := marker_if_fixture(value):
                yield from _marks_of_cases(_cases_with_ids(fixture.params or (), fixture.ids))
            # unittest finds its methods by this prefix, whatever `python_functions` says.
            elif name.startswith("test") or module.istestfunction(value, name):
                for each in (value, getattr(value, "__func__", None)):
                    yield from _as_list(getattr(each, "pytestmark", []))


def _is_own(method: object) -> bool:
    """Return whether a method is the project's, and not that of Python or an installed package."""
    code = getattr(getattr(method, "__func__", method), "__code__", None)
    return code is not None and not code.co_filename.startswith((sys.prefix, sys.base_prefix))


def _is_test_case(cls: type) -> bool:
    unittest = sys.modules.get("unittest")
    return unittest is not None and issubclass(cls, unittest.TestCase)


def _as_list(marks: Any) -> list[Any]:
    return marks if isinstance(marks, list) else [marks]


def _cases_of(mark: Any) -> Any:
    """Return the values that a ``parametrize`` mark gives. Any other mark gives none."""
    if mark.name != "parametrize":
        return ()
    cases = mark.args[1] if len(mark.args) > 1 else mark.kwargs["argvalues"]
    return _cases_with_ids(cases, mark.args[3] if len(mark.args) > 3 else mark.kwargs.get("ids"))


def _cases_with_ids(cases: Any, ids: object) -> Any:
    """Return the cases, unless naming them would run the suite's code or use up an iterator."""
    if isinstance(ids, Iterator) or (callable(ids) and ids not in (str, repr)):
        raise _CannotTellError
    return cases


def _marks_of_cases(cases: Any) -> list[Any]:
    """Return the marks that ``pytest.param`` puts on single cases."""
    if type(cases) in _WITHOUT_MARKS:
        return []
    # Reading an iterator would use it up, and another file may share it.
    if type(cases) not in _CONTAINERS:
        raise _CannotTellError
    return [mark for case in cases if isinstance(case, _PARAMETER_SET) for mark in case.marks]
