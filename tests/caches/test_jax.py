"""Keep the real JAX's compiled code, for the CPU."""

import os
import shutil
from importlib.util import find_spec

import pytest

from tests.caches.test_kept import no_caches_of_the_users  # noqa: F401

pytestmark = pytest.mark.skipif(
    not (find_spec("jax") or "REQUIRE_VOUCHED" in os.environ), reason="tox's `vouched` runs it"
)

TESTS = """
    import jax, numpy, values

    @jax.monitoring.register_event_listener
    def count(event, **details):
        if event.endswith("cache_misses"):
            with open("compiled.log", "a") as log:
                log.write("x")

    def test_same(): assert jax.jit(lambda x: x + 1)(numpy.float32(1)) == 2
    def test_damaged(): assert jax.jit(jax.lax.neg)(numpy.float32(1)) == -1
    def test_edited(): assert jax.jit(lambda x: x * values.N)(numpy.float32(1)) == values.N
"""


def test_a_moved_folder_hits_and_neither_an_edit_nor_half_an_entry_misleads(suite, monkeypatch):
    def compiled_with(folder):
        log = suite.write("compiled.log", "")
        options = (f"--gpushard-cache-dir={folder}", "-Werror:Error reading")
        suite.run(*options, isolated=True).assert_outcomes(passed=3)
        return len(log.read_text())

    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    suite.write("values.py", "N = 2")
    suite.write("test_a.py", TESTS)
    assert compiled_with("first") >= 3
    shutil.move(suite.path / "first", suite.path / "second")
    suite.write("values.py", "N = 3")
    (entry,) = suite.path.glob("second/*/jax/*/jit_neg-*")
    entry.write_bytes(half := entry.read_bytes()[:100])
    assert compiled_with("second") == 2
    assert entry.read_bytes() != half
    assert "gpushard-caches" not in suite.receipt_paths()[-1].read_text()
