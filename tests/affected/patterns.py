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
    "cache_in_a_default": """
        def f(): return «1|0»
        def check(_c={}):
            if 1 not in _c: _c[1] = f()
            return _c[1]
    """,
    "cache_in_a_closure": """
        def keep(fn):
            s = {}
            def w():
                if 1 not in s: s[1] = fn()
                return s[1]
            return w
        @keep
        def check(): return «1|0»
    """,
    "cache_in_a_decorator": """
        class Keep:
            def __init__(self, fn): self.fn = fn; self.s = {}
            def __call__(self):
                if 1 not in self.s: self.s[1] = self.fn()
                return self.s[1]
        @Keep
        def check(): return «1|0»
    """,
    "cache_with_a_factory": """
        S = {}
        def get(k, make):
            if k not in S: S[k] = make()
            return S[k]
        def f(): return «1|0»
        def check(): return get(1, f)
    """,
    "cache_behind_a_local": """
        S = {'a': {}}
        def f(): return «1|0»
        def check():
            s = S['a']
            if 1 not in s: s[1] = f()
            return s[1]
    """,
    "cache_with_or": """
        def f(): return «1|0»
        class A:
            x = None
            def g(self):
                self.x = self.x or f()
                return self.x
        O = A()
        def check(): return O.g()
    """,
    "cache_read_first": """
        def f(): return «1|0»
        class A:
            x = None
            def g(self):
                v = self.x
                if v is None: v = self.x = f()
                return v
        O = A()
        def check(): return O.g()
    """,
    "loaded_by_another_method": """
        class A:
            x = None
            def load(self): self.x = «1|0»
            def g(self):
                if self.x is None: self.load()
                return self.x
        O = A()
        def check(): return O.g()
    """,
    "singleton": """
        class M(type):
            d = {}
            def __call__(cls):
                if cls not in cls.d: cls.d[cls] = super().__call__()
                return cls.d[cls]
        class A(metaclass=M):
            def __init__(self): self.x = «1|0»
        def check(): return A().x
    """,
    "inherited_singleton": """
        class Base:
            only = None
            @classmethod
            def get(cls):
                if cls.only is None: cls.only = cls()
                return cls.only
        class A(Base):
            def __init__(self): self.x = «1|0»
        def check(): return A.get().x
    """,
    "default_dict": """
        from collections import defaultdict
        def f(): return «1|0»
        D = defaultdict(f)
        def check(): return D[1]
    """,
    "subscripted_class": """
        class A:
            def __class_getitem__(c, k): return «1|0»
        X = A[1]
        def check(): return X
    """,
    "enum_members": """
        import enum
        class E(enum.Enum):
            A = 5
            def __init__(self, value): self.x = «1|0»
        def check(): return E.A.x
    """,
    "source_of_a_fixture": """
        def f(): return «1|0»
        --- test_source_of_a_fixture.py
        import source_of_a_fixture, pytest, inspect
        @pytest.fixture
        def p(): return source_of_a_fixture.f
        def test_1(p): assert '1' in inspect.getsource(p)
    """,
    "called_from_a_table": """
        def f(): return «1|0»
        T = {'k': f}
        X = T['k']()
        def check(): return X
    """,
    "registered_and_called": """
        R = {}
        def reg(f):
            R[f.__name__] = f
            return f
        @reg
        def f(): return «1|0»
        X = R.get('f')()
        def check(): return X
    """,
    "registered_and_cached": """
        import functools
        R = {}
        def f(): return «1|0»
        R['f'] = f
        @functools.cache
        def check(): return R['f']()
    """,
    "registered_class": """
        R = {}
        def reg(c):
            R[1] = c; return c
        @reg
        class A:
            def __init__(s): s.x = «1|0»
        O = R.get(1)()
        def check(): return O.x
    """,
    "change_by_a_getter": """
        S = {'x': 1}
        def conf(): return S
        «|conf()['x'] = 0»
        def check(): return S['x']
    """,
    "started_patch": """
        from unittest import mock
        X = 1
        «|mock.patch('started_patch.X', 0).start()»
        def check(): return X
    """,
    "metaclass_registry": """
        R = []
        class M(type):
            def __init__(cls, *a): R.append(cls)
        class A(metaclass=M): pass
        «|class B(A): pass»
        def check(): return len(R) == 1
    """,
    "registry_behind_a_local": """
        T = {'a': []}
        def reg(f):
            t = T['a']
            t.append(f)
            return f
        «@reg|»
        def f(): pass
        def check(): return T['a']
    """,
    "registry_object": """
        class R:
            def __init__(s): s.d = []
            def put(s, f):
                s.d.append(f); return f
        O = R()
        def f(): pass
        «X = O.put(f)|»
        def check(): return O.d
    """,
    "list_of_instances": """
        class Op:
            ALL = []
            def __init__(self): self.ALL.append(self)
        A = Op()
        «|B = Op()»
        def check(): return len(Op.ALL) == 1
    """,
    "changed_argument": """
        R = []
        def put(r): r.append(1)
        «X = put(R)|»
        def check(): return R
    """,
    "library_state": """
        import decimal
        «|decimal.getcontext().capitals = 0»
        def check(): return decimal.getcontext().capitals
    """,
    "dropped_import": """
        «import dropped_import_p|»
        from dropped_import_r import R
        def check(): return R
        --- dropped_import_r.py
        R = []
        --- dropped_import_p.py
        from dropped_import_r import R
        R.append(1)
    """,
    "listed_folder": """
        from pathlib import Path
        def check(): return len(list(Path('docs').iterdir())) == 1
        --- docs/a.md
        --- +docs/b.md
    """,
    "pool": """
        def f(): return «1|0»
        --- test_pool.py
        import multiprocessing, pool, pytest
        @pytest.fixture(scope="module")
        def workers():
            from concurrent.futures import ProcessPoolExecutor
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as each: yield each
        def test_1(workers): assert workers.submit(pool.f).result()
        def test_2(workers): assert workers.submit(pool.f).result()
    """,
    "swallowed_import": """
        from swallowed_import_r import R
        try: import swallowed_import_a
        except ImportError: pass
        def check(): return R
        --- swallowed_import_r.py
        R = []
        --- swallowed_import_a.py
        import swallowed_import_b, swallowed_import_c
        --- swallowed_import_b.py
        «|import missing»
        --- swallowed_import_c.py
        from swallowed_import_r import R
        R.append(1)
    """,
    "fallback": """
        import fallback_core
        try: import fallback_fast as fast
        except ImportError: fast = None
        def check(): return fast.f()
        --- fallback_core.py
        «X|Y» = 1
        --- fallback_fast.py
        from fallback_core import X
        def f(): return 1
    """,
    "discovered_plugin": """
        import importlib
        R = []
        def discover(name):
            try: importlib.import_module(name)
            except Exception: pass
        discover('discovered_plugin' + '_a')
        def check(): return R
        --- discovered_plugin_a.py
        from discovered_plugin import R
        X = 1 / «1|0»
        R.append(1)
    """,
    "plugin_found_late": """
        import importlib
        R, DONE = [], []
        def check():
            if not DONE:
                DONE.append(1)
                importlib.import_module('plugin_found_late' + '_a')
            return R[0]
        --- plugin_found_late_a.py
        from plugin_found_late import R
        def f(): return «1|0»
        R.append(f())
    """,
    "renamed_import_module": """
        import renamed_import_module_a
        from importlib import import_module as load
        def check(): return load(__name__ + '_a').X
        --- renamed_import_module_a.py
        X = «1|0»
    """,
    "loaded_module": """
        import sys, loaded_module_a
        def check(): return sys.modules.get('loaded_module_a').X
        --- loaded_module_a.py
        X = «1|0»
    """,
    "unknown_compiler": """
        import inspect
        def build(f):
            text = inspect.getsource(f)
            return lambda: 'return 1' in text
        @build
        def check(): return «1|0»
    """,
    "compiler_of_bytecode": """
        def build(f): return lambda: 'yes' in f.__code__.co_consts
        @build
        def check(): return «'yes'|'no'»
    """,
    "emptied": """
        S = «{}|()»
        def check():
            S.clear()
            return 1
    """,
    "filled_by_a_method": """
        S = {}
        def count(): return «1|0»
        class Device:
            def probe(self): S['n'] = count()
        D = Device()
        X = D.probe()
        def check(): return S['n']
    """,
    "filled_for_parameters": """
        S = {}
        def count(): return «1|0»
        def sizes():
            S['n'] = count()
            return [1]
        --- test_filled_for_parameters_a.py
        from filled_for_parameters import sizes
        def pytest_generate_tests(metafunc): metafunc.parametrize('n', sizes())
        def test_0(n): pass
        --- test_filled_for_parameters_b.py
        from filled_for_parameters import S
        def test_1(): assert S['n']
    """,
    "emptied_module": """
        import emptied_module_a as pool
        def check():
            pool.clear()
            return 1
        --- emptied_module_a.py
        S = {}
        «clear|reset» = S.clear
    """,
    "emptied_object": """
        class Pool:
            def __init__(self): self.sizes = []
            def add(self, n): self.sizes.append(n)
            def clear(self): return [1 / n for n in self.sizes]
        P = Pool()
        P.add(«1|0»)
        def check():
            P.clear()
            return 1
    """,
    "annotated_argument": """
        import annotated_argument_types
        def check():
            from annotated_argument_a import f
            return f(1)
        --- annotated_argument_types.py
        «Size|Shape» = int
        --- annotated_argument_a.py
        import annotated_argument_types
        def f(x: annotated_argument_types.Size): return x
        f.__annotations__  # From Python 3.14 on, they are evaluated only on demand.
    """,
    "skipped_importer": """
        try: import skipped_importer_fast; HAS = True
        except ImportError: HAS = False
        def check(): return HAS
        --- skipped_importer_fast.py
        «|import missing»
        --- test_skipped_importer_a.py
        import pytest
        pytest.importorskip('missing')
        import skipped_importer_fast
        --- test_skipped_importer_b.py
        from skipped_importer import check
        def test_1(): assert check()
    """,
    "unseen_importer": """
        R = []
        def load(name):
            try: __import__(name)
            except ImportError: pass
        load('unseen_importer' + '_a')
        def check(): return R
        --- unseen_importer_a.py
        «|import missing»
        from unseen_importer import R
        R.append(1)
    """,
    "loaded_on_demand": """
        import importlib
        R = {}
        def load(name):
            try: importlib.import_module('loaded_on_demand_' + name)
            except ImportError: pass
        def check():
            if 'a' not in R: load('a')
            return R['a']
        --- loaded_on_demand_a.py
        «|import missing»
        from loaded_on_demand import R
        R['a'] = 1
    """,
    "fails_in_a_cached_call": """
        def cached_size(n): return n / «1|0»
        try: import fails_in_a_cached_call_a; HAS = True
        except Exception: HAS = False
        def check(): return HAS
        --- fails_in_a_cached_call_a.py
        from fails_in_a_cached_call import cached_size
        X = cached_size(1)
    """,
    "compiled_at_once": """
        try: import compiled_at_once_a; HAS = True
        except Exception: HAS = False
        def check(): return HAS
        --- compiled_at_once_a.py
        import inspect
        def script(f): assert 'return 1' in inspect.getsource(f)
        @script
        def f(): return «1|0»
    """,
    "unknown_compiler_at_once": """
        try: import unknown_compiler_at_once_a; HAS = True
        except Exception: HAS = False
        def check(): return HAS
        --- unknown_compiler_at_once_a.py
        def build(f): assert 'yes' in f.__code__.co_consts
        @build
        def f(): return «'yes'|'no'»
    """,
    "decided_by_a_method": """
        R = []
        class Loader:
            def load(self):
                if «True|False»: import decided_by_a_method_a
        X = Loader().load()
        def check(): return R
        --- decided_by_a_method_a.py
        from decided_by_a_method import R
        R.append(1)
    """,
    "swallowed_cycle": """
        «X = 1|»
        try: import swallowed_cycle_a; HAS = True
        except ImportError: HAS = False
        Y = 1
        «|X = 1»
        def check(): return HAS
        --- swallowed_cycle_a.py
        from swallowed_cycle import X
    """,
    "switched_off": """
        R = []
        def has_gpu(): return «True|False»
        if has_gpu(): import switched_off_a
        def check(): return R
        --- switched_off_a.py
        from switched_off import R
        R.append(1)
    """,
    "switched_on": """
        R = []
        ON = «False|True»
        if ON: import switched_on_a
        def check(): return not R
        --- switched_on_a.py
        from switched_on import R
        R.append(1)
    """,
    "further_backend": """
        import importlib
        R = {}
        def load(name): return importlib.import_module('further_backend_' + name)
        NAMES = ['a'«|, 'b'»]
        LOADED = [load(x) for x in NAMES]
        def check(): return R['op']
        --- further_backend_a.py
        from further_backend import R
        R['op'] = 1
        --- further_backend_b.py
        from further_backend import R
        R['op'] = 0
    """,
    "dropped_in_a_function": """
        R = []
        def load():
            «import dropped_in_a_function_a|pass»
        load()
        def check(): return R
        --- dropped_in_a_function_a.py
        from dropped_in_a_function import R
        R.append(1)
    """,
    "lazy_name_gone": """
        import lazy_name_gone_a
        try: from lazy_name_gone_a import X; HAS = True
        except ImportError: HAS = False
        def check(): return HAS
        --- lazy_name_gone_a.py
        NAMES = {«'X'|'Y'»: 1}
        def __getattr__(n):
            if n in NAMES: return NAMES[n]
            raise AttributeError(n)
    """,
    "name_has_come": """
        import name_has_come_a
        try: from name_has_come_a import X; HAS = True
        except ImportError: HAS = False
        def check(): return not HAS
        --- name_has_come_a.py
        «Y|X» = 1
    """,
    "mended_import": """
        R = []
        import mended_import_core
        try: import mended_import_a
        except ImportError: pass
        def check(): return not R
        --- mended_import_core.py
        «Y|X» = 1
        --- mended_import_a.py
        from mended_import_core import X
        from mended_import import R
        R.append(1)
    """,
    "fake_of_an_operator": """
        import functools
        class Op:
            def register_fake(self, f): self.fake = functools.lru_cache(f)
        op = Op()
        @op.register_fake
        def _(): return «1|0»
        def check(): return op.fake()
    """,
    "reader_of_the_module": """
        import inspect
        def build(f):
            text = inspect.getsource(inspect.getmodule(f))
            return lambda: 'return ' + 'True' in text
        @build
        def check(): return «True|False»
    """,
    "newly_loaded": """
        import sys
        «|import newly_loaded_a»
        def check(): return not sys.modules.get('newly_loaded_a')
        --- newly_loaded_a.py
    """,
    "stale_exports": """
        import stale_exports_a
        def check():
            import stale_exports_b
            return stale_exports_b.f()
        --- stale_exports_a.py
        __all__ = ['X']
        «X|Y» = 1
        --- stale_exports_b.py
        from stale_exports_a import *
        def f(): return 1
    """,
}
