"""Sum up all that decides how a kernel's tuning goes, so that an edit costs it its winners.

Triton's own digest holds line numbers, so that an edit above a kernel would cost them too.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from pytest_gpushard.receipts.inputs import digest_of

_HOOKS = ("pre_hook", "post_hook", "early_config_prune", "perf_model")
_SWITCHES = ("reset_to_zero", "restore_value", "configs_top_k")


def digests_of(tuner: Any, arguments: Iterable[Any]) -> tuple[str, str]:
    """Return digests of a tuner with its kernel, and of the Triton functions among ``arguments``.

    Both are empty if they cannot be known.
    """
    try:
        from triton.runtime.cache import triton_key
        from triton.runtime.jit import JITCallable

        hooks = [getattr(tuner, name, None) for name in _HOOKS]
        hooks += (config.pre_hook for config in tuner.configs)
        kernel = tuner.fn
        while not isinstance(kernel, JITCallable):  # Heuristics may lie between.
            hooks += getattr(kernel, "values", {}).values()
            kernel = kernel.fn
        tuning = [*map(str, tuner.configs), *(getattr(tuner, name, None) for name in _SWITCHES)]
        codes = [_code_of(each) for each in dict.fromkeys(hooks)]
        values = (each.value if _is_constexpr(each) else each for each in arguments)
        callees = [each for each in values if isinstance(each, JITCallable)]
        source = digest_of([triton_key(), tuning, codes, *_texts([kernel])])
        return source, digest_of(list(_texts(callees)))
    except Exception:  # As under Triton's interpreter, or in a release that we do not know.
        return "", ""


def _texts(functions: list[Any]) -> Iterator[str]:
    """Yield the text of Triton functions and their callees, and the values that those name."""
    from triton.runtime.jit import JITCallable

    from pytest_gpushard.caches.triton_keys import meaning_of
    from pytest_gpushard.kernels.ahead.triton_recipes import references

    for function in functions:
        yield function.src
        for path, _, value in references(function, with_defaults=True):
            meant = value.value if _is_constexpr(value) else value
            if not isinstance(meant, JITCallable | ModuleType):
                yield f"{path}={meaning_of(meant)}"
            elif callable(meant) and all(meant is not each for each in functions):
                functions.append(meant)


def _is_constexpr(value: Any) -> bool:
    return type(value).__name__ == "constexpr"


def _code_of(hook: Any) -> object:
    """Describe a Python function's code without its place."""
    if isinstance(hook, partial):
        return _code_of(hook.func), hook.args, hook.keywords
    code = getattr(hook, "__code__", hook)
    if isinstance(code, frozenset):  # Its order differs between processes.
        return sorted(map(repr, code))
    if not isinstance(code, CodeType):
        return code
    return code.co_code, code.co_names, [_code_of(each) for each in code.co_consts]
