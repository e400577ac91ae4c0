"""Small modules, each with one edit that makes its tests fail.

An edit is written ``«old|new»``. ``--- PATH`` starts a further file, and ``--- +PATH`` one that the
edit adds. Unless a pattern brings its own tests, two tests in a row assert its ``check()``.
"""

PATTERNS = {
    "unless_type_checking": """
        from typing import TYPE_CHECKING
        if not TYPE_CHECKING:
            X = «1|0»
        def check(): return X
    """,
    "swapped_branches": """
        if True:
            def f(): return «1|0»
        else:
            def f(): return «0|1»
        def check(): return f()
    """,
    "conditional_fixture": """
        --- folder/conftest.py
        import pytest
        if True:
            @pytest.fixture(«|autouse=True»)
            def a(): assert 0
        --- folder/test_it.py
        def test_1(): pass
    """,
    "lazy_attribute": """
        import lz
        def check(): return lz.X
        --- lz/__init__.py
        import importlib
        def __getattr__(n):
            if n!='X': raise AttributeError(n)
            v = globals()[n] = getattr(importlib.import_module('.a', __name__), n)
            return v
        --- lz/a.py
        def f(): return «1|0»
        X = f()
    """,
    "hints": """
        import typing
        T = «int|str»
        def f(x: T): pass
        def check(): return typing.get_type_hints(f)['x'] is int
    """,
    "helpers": """
        import importlib
        def check(): return importlib.import_module('test' + 'ing').X
        --- testing.py
        X = «1|0»
        --- conftest.py
        import testing
    """,
}
