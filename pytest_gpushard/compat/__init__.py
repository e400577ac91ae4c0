"""Every use of another project's private API, with one file for each project.

A new release of one of them can break these. ``tests/compat`` then names what has moved.
"""

from pytest_gpushard.compat.coverage import is_any_measured, save_coverage
from pytest_gpushard.compat.environ import watch_environ
from pytest_gpushard.compat.importlib_bootstrap import noting_import_statements, surround_imports
from pytest_gpushard.compat.pytest import (
    JunitState,
    collect_in_full_under_last_failed,
    count_unittest_subtest,
    declared_options,
    finish_teardown,
    fixture_value,
    forget_instance,
    has_option,
    imported_module,
    is_from_shared_teardown,
    marked_for_rewriting,
    plugin_modules,
    read_setup,
    restore_subtest_parameters,
    rewriting_asserts,
    route_attempts,
    run_once,
    shared_parameters,
    should_have_been_rewritten,
    unreported,
)
from pytest_gpushard.compat.rerunfailures import (
    count_failures_with,
    end_rerun_connections_with_workers,
    forbid_reruns_here,
    passes_rerun_filters,
    rerun_condition_holds,
    rerun_count,
    rerun_delay,
    rerun_filter,
    set_rerun_counts,
)
from pytest_gpushard.compat.shutdown import call_as_shutdown_begins, run_exit_handlers
from pytest_gpushard.compat.triton import (
    building_without_loading,
    surround_launcher_builds,
    watch_compile_options,
)
from pytest_gpushard.compat.xdist import (
    XdistController,
    XdistWorker,
    disconnect,
    send_command,
    session_status,
    worker_specs,
)

__all__ = [
    "JunitState",
    "XdistController",
    "XdistWorker",
    "building_without_loading",
    "call_as_shutdown_begins",
    "collect_in_full_under_last_failed",
    "count_failures_with",
    "count_unittest_subtest",
    "declared_options",
    "disconnect",
    "end_rerun_connections_with_workers",
    "finish_teardown",
    "fixture_value",
    "forbid_reruns_here",
    "forget_instance",
    "has_option",
    "imported_module",
    "is_any_measured",
    "is_from_shared_teardown",
    "marked_for_rewriting",
    "noting_import_statements",
    "passes_rerun_filters",
    "plugin_modules",
    "read_setup",
    "rerun_condition_holds",
    "rerun_count",
    "rerun_delay",
    "rerun_filter",
    "restore_subtest_parameters",
    "rewriting_asserts",
    "route_attempts",
    "run_exit_handlers",
    "run_once",
    "save_coverage",
    "send_command",
    "session_status",
    "set_rerun_counts",
    "shared_parameters",
    "should_have_been_rewritten",
    "surround_imports",
    "surround_launcher_builds",
    "unreported",
    "watch_compile_options",
    "watch_environ",
    "worker_specs",
]
