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
}
