"""A project in which each test depends on the source in another way."""

FILES = {
    "README.md": "Words.",
    "data.txt": "1",
    "cached.txt": "2",
    "cases.txt": "3",
    "model.npy": "0",
    "op.cu": "// native",
    "lib/__init__.py": """
        import importlib, sys
        from .core import add, kernel
        from .star import *

        # These two must not make each edit select every test.
        def load(name): importlib.import_module(f"lib.{name}")
        def replace(name):
            if vendor := sys.modules.get("vendor.ops"):
                globals()[name] = importlib.import_module(vendor.NAME)

        load("backend")
        replace("add")
    """,
    "lib/backend.py": """
        from . import core
        BACKENDS = []
        def announce(function):
            BACKENDS.append(function)
            return function
        @announce
        def never_called(): return core.add(1)
        def count(): return len(BACKENDS)
    """,
    "lib/config.py": "WIDTH = 4\nDEPTH = 2\nAREA = WIDTH * DEPTH\nUNUSED = 0\n",
    "lib/star.py": "STARRED = 7\n",
    "lib/lazy.py": "LATE = 5\nIDLE = 6\n",
    "lib/core.py": '''
        """The core."""
        import functools, os
        from pathlib import Path
        from . import config
        from .config import AREA as SIZE

        REGISTRY = {}
        _KEPT = {}

        def add(a, b=1):
            """Add."""
            return a + b  # plainly

        def width(): return config.WIDTH
        def size(): return SIZE
        def never(): return 0

        def at_import(): return 10
        COMPUTED = at_import()

        def register(function):
            REGISTRY[function.__name__] = function
            return function

        @register
        def registered(): return 11

        def slow(): return int(Path("cached.txt").read_text())

        @functools.lru_cache
        def memoized(): return slow()

        def costly(): return 12
        def by_hand():
            if "key" not in _KEPT:
                _KEPT["key"] = costly()
            return _KEPT["key"]

        def forget(): _KEPT.clear()

        def jit(function):  # Like Triton's, it never calls the function.
            return lambda: function.__name__
        def callee(): return BLOCK
        BLOCK = 64
        @jit
        def kernel(): return callee()

        def for_the_fixture(): return 13
        def to_tear_down(): return 14
        def flag(): return os.environ.get("LIB_FLAG")

        class Shape:
            SIDES = 3
            def sides(self): return self.SIDES
            def other(self): return 15
            @property
            def filled(self):
                if not hasattr(self, "_filled"):
                    self._filled = self.other()
                return self._filled

        SHAPE = Shape()

        def late():
            from . import lazy
            return lazy.LATE
    ''',
    "tests/conftest.py": """
        import pytest
        from lib import core

        def pytest_configure(config): pass

        @pytest.fixture(scope="session")
        def shared():
            yield core.for_the_fixture()
            core.to_tear_down()
    """,
    "tests/test_a.py": """
        import subprocess, sys, unittest
        from pathlib import Path
        from unittest import mock
        import pytest
        import lib
        from lib import core

        CASES = Path("cases.txt").read_text().split()

        def test_add(): assert lib.add(1) == 2
        def test_width(): assert core.width() == 4
        def test_size(): assert core.size() == 8
        def test_star(): assert lib.STARRED == 7
        def test_getattr(): assert getattr(lib.config, "DEP" + "TH") == 2
        def test_computed(): assert core.COMPUTED == 10
        def test_registry(): assert list(core.REGISTRY) == ["registered"]
        def test_registered(): assert core.registered() == 11
        def test_memo_1(): assert core.memoized() == 2
        def test_memo_2(): assert core.memoized() == 2
        def test_hand_1(): assert core.by_hand() == 12
        def test_hand_2(): assert core.by_hand() == 12
        def test_forget(): core.forget()
        def test_backends(): assert lib.backend.count() == 1
        def test_filled_1(): assert core.SHAPE.filled == 15
        def test_filled_2(): assert core.SHAPE.filled == 15
        def test_sides(): assert core.Shape().sides() == 3
        def test_kernel(): assert core.kernel()
        def test_shared_1(shared): assert shared == 13
        def test_shared_2(request): assert request.getfixturevalue("shared") == 13
        def test_data(): assert Path("data.txt").read_text() == "1"
        def test_flag(): assert not core.flag()
        def test_late_1(): assert core.late() == 5
        def test_late_2(): assert core.late() == 5
        def test_hot(): assert all(core.add(n) for n in range(50))
        def test_hot_again(): assert core.add(0)

        def test_patch():
            with mock.patch("lib.core.never"): pass

        @pytest.mark.parametrize("case", CASES, ids=lambda case: "it")
        def test_cases(case): assert case == "3"

        class Base:
            VALUE = 1
            def test_value(self): assert self.VALUE
        class TestInherits(Base):
            VALUE = 2

        def test_child(): subprocess.run([sys.executable, "-S", "-c", "pass"])
        def test_skips(): pytest.skip()
        @pytest.mark.xdist_group("g")
        def test_tied(): pass
    """,
    "tests/other/test_b.py": """
        def helper(): return 1
        def test_b(): assert helper()
        def test_c(tmp_path): pass
    """,
}
ALWAYS = {"child", "skips"}
