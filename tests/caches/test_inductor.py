"""Keep the real Inductor's code, but not its graphs. This takes a minute, and needs torch."""

import os
import shutil

import pytest

from tests.caches.test_kept import no_caches_of_the_users  # noqa: F401

pytestmark = pytest.mark.skipif("TEST_INDUCTOR" not in os.environ, reason="set TEST_INDUCTOR=1")

TESTS = """
    import torch, torch._inductor.config, values

    # Probing the processor and precompiling headers would take most of the time.
    torch._inductor.config.cpp.vec_isa_ok = False
    torch._inductor.config.cpp_cache_precompile_headers = False

    @torch.library.custom_op("ours::widen", mutates_args=())
    def widen(x: torch.Tensor) -> torch.Tensor: return x.repeat(values.N)
    widen.register_fake(lambda x: x.new_empty(len(x) * values.N))

    def test_same(): assert torch.compile(lambda x: x.sin() + 1)(torch.zeros(8)).sum() == 8
    def test_edited(): assert len(torch.compile(lambda x: widen(x))(torch.ones(2))) == 2 * values.N
"""


def test_its_code_is_kept_and_an_edited_operator_is_seen(suite, monkeypatch):
    def built_after_a_run(folder):
        suite.run(f"--gpushard-cache-dir={folder}", isolated=True).assert_outcomes(passed=2)
        return {each.name: each.stat().st_mtime_ns for each in suite.path.glob(f"{folder}/**/*.so")}

    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    suite.write("values.py", "N = 2")
    suite.write("test_a.py", TESTS)
    assert (built := built_after_a_run("first"))
    shutil.move(suite.path / "first", suite.path / "second")
    suite.write("values.py", "N = 3")
    assert built_after_a_run("second") == built
