"""Tell from an imported test module, without making its items, whether other shards need them."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pytest

from pytest_gpushard import compat
from pytest_gpushard.runner.collection.bound_tests import BINDING_MARKS

_PARAMETER_SET = type(pytest.param())
_CONTAINERS: set[type] = {list, tuple, set, frozenset, dict, type({}.keys()), type({}.values())}
_WITHOUT_MARKS: set[type] = {range, str, type({}.items())}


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
            if fixture := compat.marker_if_fixture(value):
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
            elif fixture := compat.marker_if_fixture(value):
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
