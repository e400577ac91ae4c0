"""Name each use of private API, so that a new release of a dependency says what has moved."""

import ast
import importlib.metadata
import os
import pkgutil
import re
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import coverage
import pytest

import pytest_gpushard
from tests.fakes import needs_triton

PACKAGE = Path(pytest_gpushard.__file__).parent

IMPORTABLE = [
    "coverage.files:GlobMatcher",
    "coverage.files:prep_patterns",
    "coverage.results:display_covered",
    "coverage.results:should_fail_under",
    "_pytest.assertion:install_importhook",
    "_pytest.assertion.rewrite:AssertionRewritingHook",
    "_pytest.assertion.rewrite:AssertionRewritingHook._should_rewrite",
    "_pytest.assertion.rewrite:PYC_TAIL",
    "_pytest.assertion.rewrite:get_cache_dir",
    "_pytest.config:get_config",
    "_pytest.capture:CaptureManager.item_capture",
    "_pytest.config.findpaths:determine_setup",
    "_pytest.config.findpaths:load_config_dict_from_file",
    "_pytest.fixtures:FixtureDef.finish",
    "_pytest.fixtures:FixtureFunctionDefinition",
    "_pytest.junitxml:xml_key",
    "_pytest.junitxml:_NodeReporter.to_xml",
    "_pytest.runner:runtestprotocol",
    "_pytest.runner:SetupState.teardown_exact",
    "atexit:_run_exitfuncs",
    "execnet.gateway_io:Popen2IOMaster",
    "execnet.gateway_io:create_io",
    "execnet.gateway_io:popen_args",
    "importlib._bootstrap:_find_and_load",
    "pytest_rerunfailures:_get_rerun_filter_regex",
    "pytest_rerunfailures:_should_hard_fail_on_error",
    "pytest_rerunfailures:evaluate_condition",
    "pytest_rerunfailures:get_reruns_count",
    "pytest_rerunfailures:get_reruns_delay",
    "pytest_rerunfailures:runtestprotocol",
    "pytest_rerunfailures:StatusDB.add_test_failure",
    "pytest_rerunfailures:StatusDB.get_test_failures",
    "pytest_rerunfailures:StatusDB.set_test_reruns",
    "numpy.random:MT19937._legacy_seeding",
    "numpy.random.bit_generator:randbits",
    "numpy.random.mtrand:_rand",
    "os:environ.decodekey",
    "os:environ.encodekey",
    "random:_inst",
    "threading:_register_atexit",
    "xdist.dsession:DSession.loop_once",
    "xdist.dsession:DSession.triggershutdown",
    "xdist.dsession:DSession.worker_collectreport",
    "xdist.dsession:DSession.worker_errordown",
    "xdist.dsession:DSession.worker_internal_error",
    "xdist.dsession:DSession.worker_testreport",
    "xdist.dsession:DSession.worker_workerfinished",
    "xdist.remote:WorkerInteractor.sendevent",
    "xdist.workermanage:NodeManager.setup_node",
    "xdist.workermanage:WorkerController.ensure_teardown",
    "xdist.workermanage:WorkerController.sendcommand",
]
ON_A_REQUEST = [
    "node._request._fixture_defs",
    "config._parser._anonymous",
    "config._parser._groups",
    "config._parser.optparser._option_string_actions",
    "config._tmp_path_factory._basetemp",
    "config.pluginmanager._getconftestmodules",
    "config.pluginmanager._inner_hookexec",
    "config.pluginmanager.rewrite_hook._must_rewrite",
    "node._instance",
    "node._obj",
    "node._report_sections",
    "node.callspec._arg2scope",
    "node.callspec.indices",
    "session._setupstate",
]
ON_A_FIXTURE = ["_fixture_function_marker.params"]
IN_THE_CONTROLLER = [
    "config.failures_db",
    "dsession._active_nodes",
    "dsession.nodemanager.group.allocate_id",
    "dsession.nodemanager.group.makegateway",
    "dsession.nodemanager.specs",
    "dsession.queue",
    "dsession.shouldstop",
    "dsession.shuttingdown",
    "junit.cnt_double_fail_tests",
    "junit.node_reporters",
    "junit.node_reporters_ordered",
    "junit.stats",
    "node.workeroutput",
]
IN_A_WORKER = [
    "config.failures_db.sock",
    "interactor.channel",
    "interactor.item_index",
    "item.execution_count",
]
ONLY_IN_SOME_RELEASES = [
    "_pytest.config.findpaths:CONFIG_LOADERS_BY_NAME",
    "_pytest.subtests:failed_subtests_key",
    "pytest_rerunfailures:_is_rerun_path_excluded",
    "pytest_rerunfailures:get_reruns_delay_backoff_factor",
    "pytest_rerunfailures:ServerStatusDB.run_connection",
]
"""The code works without these, so it would not notice if a new release renamed one."""
OF_TRITON = [
    "triton.compiler.compiler:get_cache_key",
    "triton.compiler.compiler:ASTSource.make_ir",
    "triton.compiler.compiler:IRSource.make_ir",
    "triton.runtime.autotuner:Autotuner._bench",
    "triton.runtime.cache:FileCacheManager.put_group",
    "triton.runtime.jit:JITFunction._do_compile",
    "triton.runtime.build:_build",
    "triton.runtime.build:_load_module_from_path",
    "triton.runtime.cache:_base32",
    "triton.runtime.cache:get_cache_key",
]
OF_JAX = [
    "jax._src.compilation_cache:_cache",
    "jax._src.compilation_cache:get_executable_and_time",
]
OF_TORCH = [
    "torch._dynamo.callback:CompilationCallbackHandler.run_end_callbacks",
    "torch._dynamo.callback:CompilationCallbackHandler.run_start_callbacks",
    "torch._dynamo.utils:cumulative_time_spent_ns.get",
    "torch._inductor.async_compile:_pool_set",
    "torch.autograd:_profiler_enabled",
    "torch._C:DisableTorchFunction",
    "torch._C:_construct_storage_from_data_pointer",
    "torch._C:_get_default_device",
    "torch._C:_len_torch_dispatch_stack",
    "torch._C:_len_torch_function_stack",
]
OF_TORCH_WITH_CUDA = [
    "torch._C:_cuda_clearCublasWorkspaces",
    "torch._C:_cuda_hostMemoryStats",
    "torch._C:_host_emptyCache",
]
ON_A_TERMINAL_WRITER = ["_file"]
ON_A_COVERAGE = ["_inorout.should_trace"]

NOT_PRIVATE = {
    "_replace",
    "_asdict",
    "_fields",
    "_field_defaults",
    "_make",
    "_exit",
    "_current_frames",
}
"""Documented names of the standard library."""


@pytest.mark.parametrize("name", IMPORTABLE)
def test_private_name_exists(name):
    assert pkgutil.resolve_name(name)


on_the_newest_stack = pytest.mark.skipif(
    "REQUIRE_NEWEST" not in os.environ, reason="tox's environment `newest` runs it"
)


@on_the_newest_stack
@pytest.mark.parametrize("name", ONLY_IN_SOME_RELEASES)
def test_private_name_exists_in_the_newest_release(name):
    assert pkgutil.resolve_name(name)


@on_the_newest_stack
def test_a_serialized_subtest_has_its_parameters_under_a_private_key(pytester):
    pytester.makepyfile("def test(subtests):\n    with subtests.test(size=1): pass")
    reports = pytester.inline_run().getreports("pytest_runtest_logreport")
    (report,) = (each for each in reports if isinstance(each, pytest.SubtestReport))
    data = pytester.parseconfig().hook.pytest_report_to_serializable(config=None, report=report)
    assert list(data["_subtest.context"]["kwargs"]) == ["size"]


def resolve_in_a_new_process(names):
    """Triton and torch would slow down the other tests of this process, and change some."""
    code = f"import pkgutil\nfor name in {names}: pkgutil.resolve_name(name)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@needs_triton
def test_private_name_of_triton_exists():
    resolve_in_a_new_process(OF_TRITON)


@pytest.mark.skipif("REQUIRE_VOUCHED" not in os.environ, reason="tox's `vouched` runs it")
def test_private_name_of_jax_exists():
    resolve_in_a_new_process(OF_JAX)


@pytest.mark.skipif("REQUIRE_VOUCHED" not in os.environ, reason="tox's `vouched` runs it")
def test_private_name_of_torch_exists():
    has_cuda = "libtorch_cuda.so" in (each.name for each in importlib.metadata.files("torch"))
    resolve_in_a_new_process(OF_TORCH + (OF_TORCH_WITH_CUDA if has_cuda else []))


def test_private_attributes_of_a_terminal_writer_exist(pytestconfig):
    assert attrgetter(*ON_A_TERMINAL_WRITER)(pytestconfig.get_terminal_writer())


def test_private_attributes_of_a_started_coverage_exist():
    measuring = coverage.Coverage(data_file=None, config_file=False)
    measuring.start()
    measuring.stop()
    assert attrgetter(*ON_A_COVERAGE)(measuring)


class TestOnARequest:
    @pytest.mark.parametrize("path", ON_A_REQUEST)
    def test_private_attribute_exists(self, request, path):
        assert attrgetter(path)(request) is not None


def test_private_attributes_of_a_run_with_workers_exist(suite):
    suite.pytester.makeconftest(
        f"""
        from operator import attrgetter
        from types import SimpleNamespace
        from _pytest.junitxml import xml_key

        def look(paths, **objects):
            attrgetter(*paths)(SimpleNamespace(**objects))

        def pytest_testnodedown(node):
            config = node.config
            dsession, junit = config.pluginmanager.get_plugin("dsession"), config.stash[xml_key]
            look({IN_THE_CONTROLLER}, config=config, dsession=dsession, junit=junit, node=node)
            print("looked in the controller")

        def pytest_runtest_call(item):
            plugins = {{type(p).__name__: p for p in item.config.pluginmanager.get_plugins()}}
            interactor = plugins["WorkerInteractor"]
            look({IN_A_WORKER}, config=item.config, interactor=interactor, item=item)
        """
    )
    suite.write("test_a.py", "def test(): pass")
    result = suite.run("-n1", "--reruns=1", "--junitxml=junit.xml")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*looked in the controller*"])


@pytest.mark.parametrize("path", ON_A_FIXTURE)
def test_private_attribute_of_a_fixture_exists(path):
    assert attrgetter(path)(pytest.fixture(params=[1])(lambda: None))


def test_last_failed_filters_collection_through_a_named_plugin(pytester):
    config = pytester.parseconfigure("--lf")
    assert config.pluginmanager.has_plugin("lfplugin-collwrapper")


def private_names_in(file):
    """The names with one leading underscore that a file looks up on other objects than itself."""
    names = set()
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "cls"):
            names.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", "get", "pop")):
            names.update(each.value for each in node.args if isinstance(each, ast.Constant))
    return {name for name in map(str, names) if re.fullmatch(r"_[a-z]\w*", name)} - NOT_PRIVATE


def test_every_private_name_that_compat_uses_is_listed_here():
    lists = IMPORTABLE, ON_A_REQUEST, IN_THE_CONTROLLER, IN_A_WORKER, ONLY_IN_SOME_RELEASES
    lists += ON_A_FIXTURE, ON_A_TERMINAL_WRITER, ON_A_COVERAGE, OF_TRITON, OF_TORCH, OF_JAX
    listed = set(re.findall(r"\w+", str(lists)))
    used = set().union(*map(private_names_in, (PACKAGE / "compat").glob("*.py")))
    assert "_setupstate" in used
    assert used - listed == set()


def test_no_other_module_uses_a_private_name():
    found = {
        file.relative_to(PACKAGE).as_posix(): names
        for file in PACKAGE.rglob("*.py")
        if file.parent.name != "compat" and (names := private_names_in(file))
    }
    assert found == {
        "__init__.py": {"_must_rewrite"},
        # These are torch's, and the probes work without them.
        "leaks/probes.py": {name.partition(":")[2] for name in OF_TORCH_WITH_CUDA},
    }
