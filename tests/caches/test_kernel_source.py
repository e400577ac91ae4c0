"""Tell a kernel's own names from those that Triton looks up outside it."""

import ast

from pytest_gpushard.caches.kernel_source import outside_paths

KERNEL = """
def kernel(X, size=size):
    local, other = tl.load(X), X
    step = step(local + other)
    total += 1
    if X:
        both = once = 1
    else:
        both = 2
    for index in items:
        late = early + index
        early = late
    return [each.real for each in (both, once, X.to(config.kind).T)]
"""


def test_a_name_is_from_outside_until_it_is_surely_assigned():
    paths = outside_paths(ast.parse(KERNEL).body[0], with_defaults=True)
    assert paths == ["tl.load", "step", "total", "items", "early", "once", "config.kind", "size"]
