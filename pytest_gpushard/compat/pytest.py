"""Our uses of the private API of pytest."""

import argparse
import inspect
import io
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import pytest
from _pytest.fixtures import FixtureFunctionDefinition
from _pytest.runner import runtestprotocol as _runtestprotocol

from pytest_gpushard.errors import GpushardError


def has_option(parser: pytest.Parser, flag: str) -> bool:
    """Return whether pytest or a plugin has declared a command-line flag."""
    groups = [*parser._groups, parser._anonymous]
    return any(flag in option.names() for group in groups for option in group.options)


def declared_options(config: pytest.Config) -> Iterator[tuple[str, argparse.Action]]:
    """Yield each option that pytest and its plugins know, after the name of its group."""
    parser: Any = config._parser
    for group in dict.fromkeys([*parser._groups, parser._anonymous]):
        for option in group.options:
            if action := parser.optparser._option_string_actions.get(option.names()[0]):
                yield group.name, action


def read_setup(
    cwd: Path,
    paths: Sequence[str],
    config_file: str | None,
    rootdir: str | None,
    overrides: Sequence[str] | None,
    load: Callable[[Path], dict[str, Any] | None] | None = None,
) -> tuple[Path, Path | None, dict[str, Any]]:
    """Return the rootdir that pytest would choose, its configuration file and the values there.

    ``load`` replaces pytest's own reader of such files.
    """
    from _pytest.config import findpaths

    arguments: dict[str, Any] = {
        "inifile": config_file,
        "override_ini": overrides,
        "args": paths,
        "rootdir_cmd_arg": rootdir or None,
        "invocation_dir": cwd,
    }
    accepted = inspect.signature(findpaths.determine_setup).parameters
    with pytest.MonkeyPatch.context() as patch:
        if load:
            patch.setattr(findpaths, "load_config_dict_from_file", load)
            # Newer releases search with a table of readers instead.
            for name in (readers := getattr(findpaths, "CONFIG_LOADERS_BY_NAME", {})):
                patch.setitem(readers, name, load)
        try:
            given = {name: arguments[name] for name in accepted}
            root, file, values, *_ = findpaths.determine_setup(**given)
        except pytest.UsageError as error:
            raise GpushardError(f"{error} Correct PYTEST_ADDOPTS.") from None
    return root, file, {name: getattr(value, "value", value) for name, value in values.items()}


def configured_values(config: pytest.Config) -> list[tuple[str, Any]]:
    """Return what the run's configuration file says to pytest."""
    if config.inipath is None:
        return []
    _, _, values = read_setup(config.rootpath, (), str(config.inipath), None, None)
    return sorted(values.items())


def fixtures_in_use(item: pytest.Item) -> list["pytest.FixtureDef[Any]"]:
    """Return a running test's fixtures, with those that it has asked for as it ran."""
    request = getattr(item, "_request", None)
    return list(request._fixture_defs.values()) if request else []


def shared_parameters(item: pytest.Item) -> list[tuple[str, str, int]]:
    """Return the scope, name and index of each parameter that outlives the test."""
    if (callspec := getattr(item, "callspec", None)) is None:
        return []
    return sorted(
        (scope.value, name, callspec.indices[name])
        for name, scope in callspec._arg2scope.items()
        if scope.value != "function"
    )


def marker_if_fixture(value: object) -> Any:
    """Return what ``pytest.fixture`` was given for a function, such as ``params``, or else None."""
    return value._fixture_function_marker if type(value) is FixtureFunctionDefinition else None


def collect_in_full_under_last_failed(config: pytest.Config) -> None:
    """Make ``--lf`` choose after collection only, as it does with explicit paths."""
    if config.pluginmanager.has_plugin("lfplugin-collwrapper"):
        config.pluginmanager.unregister(name="lfplugin-collwrapper")


def finish_teardown(item: pytest.Item, following: pytest.Item | None) -> pytest.TestReport | None:
    """End the fixtures of ``item`` that ``following`` does not share. A failure gives a report."""
    state = item.session._setupstate
    if following is not None and following.parent is item.parent:
        return None
    capture = item.config.pluginmanager.get_plugin("capturemanager")
    with capture.item_capture("teardown", item) if capture else nullcontext():
        call = pytest.CallInfo.from_call(lambda: state.teardown_exact(following), "teardown")
    return pytest.TestReport.from_item_and_call(item, call) if call.excinfo else None


def run_once(item: pytest.Item, following: Any, *, log: bool) -> list[pytest.TestReport]:
    """Set up, call and tear down a test that may have run before.

    Give its parent as ``following`` to keep every fixture but the test's own.
    """
    item._report_sections.clear()
    forget_instance(item)
    # pytest tears a TestCase's instance down even if setUpClass has kept it from making one.
    getattr(item, "instance", None)
    doctest = item.dtest if isinstance(item, pytest.DoctestItem) else None
    names = dict(doctest.globs) if doctest else {}
    reports = _runtestprotocol(item, log=log, nextitem=following)
    if doctest:
        # A doctest empties its namespace when it ends.
        doctest.globs = names
    return reports


def forget_instance(item: pytest.Item) -> None:
    """Drop a test method's ``self``, which pytest would keep alive and use again."""
    if vars(item).pop("_instance", None) is not None:
        vars(item)["_obj"] = None


def is_skip(error: BaseException) -> bool:
    """Return whether pytest takes an error for a skip or an xfail."""
    of_unittest = getattr(sys.modules.get("unittest"), "SkipTest", ())
    return isinstance(error, (pytest.skip.Exception, pytest.xfail.Exception, of_unittest))


def route_attempts(config: pytest.Config, attempt: Callable[..., list[pytest.TestReport]]) -> None:
    """Have pytest and pytest-rerunfailures call ``attempt`` in place of ``runtestprotocol``."""

    def route(item: pytest.Item, *args: Any, **kwargs: Any) -> list[pytest.TestReport]:
        # A test may run a pytest of its own in this process.
        return (attempt if item.config is config else _runtestprotocol)(item, *args, **kwargs)

    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for module in filter(None, map(sys.modules.get, ("_pytest.runner", "pytest_rerunfailures"))):
        patch.setattr(module, "runtestprotocol", route)


@contextmanager
def unreported(item: pytest.Item) -> Iterator[list[pytest.TestReport]]:
    """Keep from every plugin the reports that a test logs by itself, as subtests do. Yield them."""
    kept: list[pytest.TestReport] = []
    manager = item.config.pluginmanager
    call_hook = manager._inner_hookexec

    def quiet(name: str, hooks: Any, arguments: dict[str, Any], *args: Any) -> Any:
        if name == "pytest_runtest_logreport":
            kept.append(arguments["report"])
        elif name != "pytest_exception_interact":
            return call_hook(name, hooks, arguments, *args)
        return []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manager, "_inner_hookexec", quiet)
        yield kept


def is_from_shared_teardown(error: BaseException) -> bool:
    """Return whether an error was raised in the teardown of a fixture wider than a function."""
    if any(_is_ending_shared_fixture(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
        return True
    # pytest groups the errors of several finalizers.
    is_group = type(error).__name__.endswith("ExceptionGroup")
    return is_group and any(map(is_from_shared_teardown, getattr(error, "exceptions", ())))


def fixture_value(fixture: "pytest.FixtureDef[Any]") -> object:
    """Return the value that a fixture holds now, or None if it is not set up."""
    return fixture.cached_result[0] if fixture.cached_result else None


def _is_ending_shared_fixture(frame: FrameType) -> bool:
    owner = frame.f_locals.get("self") if frame.f_code.co_name == "finish" else None
    return isinstance(owner, pytest.FixtureDef) and owner.scope != "function"


class JunitState:
    """A snapshot of pytest's JUnit writer, which can be restored later."""

    def __init__(self, config: pytest.Config) -> None:
        from _pytest.junitxml import xml_key

        self._writer = writer = config.stash[xml_key]
        self._count = len(writer.node_reporters_ordered)
        self._stats = dict(writer.stats), writer.cnt_double_fail_tests

    def restore(self) -> None:
        """Take back the cases that have been added since."""
        writer = self._writer
        added = writer.node_reporters_ordered[self._count :]
        del writer.node_reporters_ordered[self._count :]
        writer.node_reporters = {k: v for k, v in writer.node_reporters.items() if v not in added}
        writer.stats, writer.cnt_double_fail_tests = self._stats

    def add_to_newest_case(self, element: str) -> None:
        """Append an XML element to the test case that was written last."""
        from xml.etree import ElementTree

        self._writer.node_reporters_ordered[-1].to_xml().append(ElementTree.fromstring(element))


def restore_subtest_parameters(report: pytest.TestReport, data: dict[str, Any]) -> None:
    """Undo the extra quotes that pytest puts on a subtest's parameters when it loads a report."""
    if "_subtest.context" in data:
        object.__setattr__(vars(report)["context"], "kwargs", data["_subtest.context"]["kwargs"])


def count_unittest_subtest(item: pytest.Item) -> None:
    """Count a failed unittest subtest. pytest counts only its own, and retries use that count."""
    if hasattr(item, "execution_count") and hasattr(item, "addSubTest"):
        _recount_subtests(item, lambda count: max(count, 1))


def forget_failed_subtests(item: pytest.Item, *, keep: int = 0) -> None:
    """Keep pytest from failing a test for the subtests of its earlier tries."""
    _recount_subtests(item, lambda count: min(count, keep))


def _recount_subtests(item: pytest.Item, change: Callable[[int], int]) -> None:
    if key := getattr(sys.modules.get("_pytest.subtests"), "failed_subtests_key", None):
        counts: dict[object, int] = item.config.stash.get(key, {})
        test = getattr(item, "id", item.nodeid)
        counts[test] = change(counts.get(test, 0))


def plugin_modules(config: pytest.Config) -> list[str]:
    """Return the modules of the installed plugins that this run has loaded."""
    plugins = (plugin for plugin, _ in config.pluginmanager.list_plugin_distinfo())
    return [plugin.__name__ for plugin in plugins if isinstance(plugin, ModuleType)]


def marked_for_rewriting(config: pytest.Config) -> list[str]:
    """Return the packages whose asserts pytest rewrites, such as those of its plugins."""
    return sorted(getattr(config.pluginmanager.rewrite_hook, "_must_rewrite", ()))


@contextmanager
def rewriting_asserts(packages: Sequence[str]) -> Iterator[None]:
    """Rewrite the asserts of these packages on import, in a process that runs no pytest yet."""
    from _pytest.assertion import install_importhook
    from _pytest.config import get_config

    config = get_config()
    vars(config).setdefault("inicfg", {})  # pytest 8.4 lacks it until it has parsed its arguments.
    hook = install_importhook(config)
    hook._must_rewrite.update(packages)
    try:
        yield
    finally:
        sys.meta_path.remove(hook)


@contextmanager
def sparing_the_rewrite(config: pytest.Config, path: Path) -> Iterator[None]:
    """Import one test file with its asserts as they are, unless pytest has it rewritten already."""
    from _pytest.assertion.rewrite import PYC_TAIL, get_cache_dir

    hook: Any = config.pluginmanager.rewrite_hook
    with pytest.MonkeyPatch.context() as patch:
        usual = getattr(hook, "_should_rewrite", None)
        if usual and not (get_cache_dir(path) / (path.stem + PYC_TAIL)).exists():

            def should_rewrite(name: str, file: str, state: object) -> bool:
                return file != str(path) and usual(name, file, state)

            patch.setitem(vars(hook), "_should_rewrite", should_rewrite)
        yield


def should_have_been_rewritten(modules: Mapping[str, ModuleType]) -> bool:
    """Return whether the suite wants the asserts of a module rewritten that was loaded without."""
    from _pytest.assertion.rewrite import AssertionRewritingHook

    hooks = [finder for finder in sys.meta_path if isinstance(finder, AssertionRewritingHook)]
    marked = {name for hook in hooks for name in hook._must_rewrite} & modules.keys()
    loaders = (getattr(modules[name], "__loader__", None) for name in marked)
    return any(isinstance(loader, SourceFileLoader) for loader in loaders)


@contextmanager
def muted_terminal(config: pytest.Config) -> Iterator[None]:
    """Drop what pytest's terminal reporter writes during the block."""
    with pytest.MonkeyPatch.context() as patch:
        if config.pluginmanager.has_plugin("terminalreporter"):
            patch.setattr(config.get_terminal_writer(), "_file", io.StringIO())
        yield


def shared_inputs(item: pytest.Item, wider: Iterable["pytest.FixtureDef[Any]"]) -> list[object]:
    """Return a test's parameters, its class, and the values of those fixtures that it may use."""
    values: list[object] = []
    if callspec := getattr(item, "callspec", None):
        values += callspec.params.values()
    if cls := getattr(item, "cls", None):
        values += cls.__mro__
    names = getattr(item, "fixturenames", ())
    # Through `request`, the test can ask for any fixture. Those that it names come first.
    for fixture in sorted(wider, key=lambda each: (each.argname not in names, each.argname)):
        if fixture.argname in names or "request" in names:
            values.append(fixture_value(fixture))
    return values


def own_modules(item: pytest.Item) -> list[ModuleType]:
    """Return a test's module, its conftests, and the modules beside it that they import."""
    modules = list(item.config.pluginmanager._getconftestmodules(item.path.parent))
    if module := getattr(item, "module", None):
        modules.insert(0, module)
    imported = [v for each in modules for v in vars(each).values() if type(v) is ModuleType]
    folder = str(item.path.parent)
    return modules + [
        m for m in imported if os.path.dirname(str(vars(m).get("__file__"))) == folder
    ]


def base_temp(config: pytest.Config) -> Path | None:
    """Return the folder of this process's ``tmp_path_factory``, without creating it."""
    factory: Any = getattr(config, "_tmp_path_factory", None)
    return factory._basetemp if factory else None
