"""The one-line reason and the full text that a receipt stores for a failure."""

from importlib.util import find_spec

import pytest

from pytest_gpushard.runner.failures import MAX_DETAILS, failure_message, failure_text

NUMPY_ARRAYS = """
Not equal to tolerance rtol=0.001, atol=0

Mismatched elements: 1 / 3 (33.3%)
Mismatch at index:
 [2]: 3.1 (ACTUAL), 3.0 (DESIRED)
Max absolute difference among violations: 0.1
Max relative difference among violations: 0.03333333
 ACTUAL: array([1. , 2. , 3.1])
 DESIRED: array([1., 2., 3.])"""
TORCH_TENSORS = """Tensor-likes are not close!

Mismatched elements: 1 / 3 (33.3%)
Greatest absolute difference: 0.1 at index (2,) (up to 1e-05 allowed)
Greatest relative difference: 0.03 at index (2,) (up to 1.3e-06 allowed)"""
TRITON_SOURCE = "at 2:8:\ndef kernel(x):\n    y = z\n        ^\nNameError('z is not defined')"
REASONS = {
    NUMPY_ARRAYS: "Not equal to tolerance rtol=0.001, atol=0; Mismatched elements: 1 / 3 (33.3%); "
    "Max absolute difference among violations: 0.1",
    "\nItems are not equal:\n ACTUAL: 1\n DESIRED: 2": "Items are not equal: ACTUAL: 1; DESIRED: 2",
    TORCH_TENSORS: "Tensor-likes are not close!; Mismatched elements: 1 / 3 (33.3%); "
    "Greatest absolute difference: 0.1 at index (2,) (up to 1e-05 allowed)",
    TRITON_SOURCE: "at 2:8: NameError('z is not defined')",
    "no kernel image\nFor debugging, consider...": "no kernel image",
    "\x1b[31m\x1b[0m\n\x1b[1mbad\x1b[0m launch": "bad launch",
    "": "raised at test_a.py:4",
}


def attempts_of(suite, source, *arguments, isolated=False):
    suite.write("test_a.py", source)
    suite.run("--gpushard", *arguments, isolated=isolated)
    return suite.receipt().attempts


def failed_report(when, text, sections):
    return pytest.TestReport("t.py::a", ("t.py", 0, "a"), {}, "failed", text, when, sections)


def test_a_reason_says_what_went_wrong(suite):
    source = f"""\
import pytest
@pytest.mark.parametrize("text", {list(REASONS)!r}, ids=range({len(REASONS)}))
def test_a(text):
    raise AssertionError(text)
"""
    messages = [each.message for each in attempts_of(suite, source)]
    assert messages == [f"AssertionError: {reason}" for reason in REASONS.values()]


def test_the_reason_of_real_numpy(suite):
    if not find_spec("numpy"):  # It loads only once in a process, so the run gets its own.
        pytest.skip("needs numpy")
    source = "import numpy\ndef test_a(): numpy.testing.assert_allclose([1, 2], [1, 3])"
    [attempt] = attempts_of(suite, source, isolated=True)
    assert attempt.message.startswith("AssertionError: Not equal to tolerance rtol=1e-07")
    assert "Mismatched elements: 1 / 2" in attempt.message


def test_the_reasons_of_failures_that_pytest_words_itself(suite):
    source = """
        '''
        >>> 1 + 1
        3
        '''
        def test_assert(): assert 1 == 2
        def test_fixture(absent): pass
    """
    messages = [each.message for each in attempts_of(suite, source, "--doctest-modules")]
    assert messages == ["Expected: 3; Got: 2", "assert 1 == 2", "fixture 'absent' not found"]


def test_a_failure_without_text_has_an_empty_reason():
    assert failure_message(failed_report("call", "", [])) == ""


def test_no_colour_code_is_stored(suite):
    source = """
        import logging, pytest
        def test_fails():
            print("\\x1b[32mcompiled\\x1b[0m")
            logging.warning("fell back")
            assert [1, 2] == [1, 3]
        def test_skips(): pytest.skip("\\x1b[33mno GPU\\x1b[0m")
    """
    failed, skipped = attempts_of(suite, source, "--color=yes", "-vv")
    assert "\x1b" not in failed.message + failed.details
    assert "At index 1 diff: 2 != 3" in failed.details
    assert "\ncompiled\n" in failed.details
    assert skipped.message == "no GPU"


def test_each_attempt_holds_only_its_own_output(suite):
    source = """
        import itertools, pytest
        calls = itertools.count(1)
        @pytest.fixture
        def device():
            yield
            print("RELEASED")
        def test_a(device):
            print("LAUNCH", next(calls))
            assert False
    """
    attempts = attempts_of(suite, source, "--reruns=2")
    outputs = [each.details.partition("\n--- ")[2] for each in attempts]
    assert outputs == [f"Captured stdout call ---\nLAUNCH {number}\n" for number in (1, 2, 3)]


def test_two_failures_of_one_attempt_show_its_output_once():
    output = [("Captured stdout call", "launched")]
    call, teardown = failed_report("call", "one", output), failed_report("teardown", "two", output)
    assert failure_text(call, teardown) == "one\n\ntwo\n--- Captured stdout call ---\nlaunched"


@pytest.mark.parametrize(("frames", "lines"), [(9_000, 9_000), (9_000, 1), (1, 9_000)])
def test_shortening_keeps_the_error_and_the_end_of_the_output(frames, lines):
    output = [("Captured stdout call", "noise\n" * lines + "last words")]
    text = failure_text(failed_report("call", "frame\n" * frames + "E   wrong sum", output))
    assert "E   wrong sum\n--- Captured stdout call" in text
    assert text.endswith("last words")
    assert len(text) <= MAX_DETAILS
