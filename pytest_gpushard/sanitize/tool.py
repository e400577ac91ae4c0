"""Start a process under compute-sanitizer, and prove that it finds an overrun on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.sanitize import overrun
from pytest_gpushard.sanitize.log import Excerpt
from pytest_gpushard.work import Launch

LOG_VARIABLE = "GPUSHARD_SANITIZER_LOG"
NO_CACHES = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
"""An allocator's cache hands out parts of large blocks, within which no access looks wrong."""
_OPTIONS = (
    "--tool=memcheck",
    "--padding=4096",  # Without it, an overrun may land in the next tensor.
    "--destroy-on-device-error=kernel",  # The worker can go on after a finding.
    "--print-limit=0",  # By default it falls silent after 100 errors.
    "--report-api-errors=explicit",  # See fence.py.
    "--show-backtrace=device",
    "--strip-paths=no",
    "--target-processes=all",
    "--require-cuda-init=no",  # A worker may get only tests that need no GPU,
    "--launch-timeout=0",  # or get the first that does after a long time.
    "--max-connections=256",  # The default serves only ten workers.
)
_PROOF_SECONDS = 120.0


def launch_with_log(log: Path) -> Launch:
    """Return how to start a process whose findings go to this file."""
    if not (tool := shutil.which("compute-sanitizer")):
        raise GpushardError(
            "the mode sanitize needs compute-sanitizer, which is not on PATH. "
            "Install NVIDIA's CUDA toolkit, and add its bin folder to PATH."
        )
    log.touch()
    wrapper = (os.path.abspath(tool), *_OPTIONS, f"--log-file={str(log).replace('%', '%%')}")
    return Launch(variables={**NO_CACHES, LOG_VARIABLE: str(log)}, wrapper=wrapper)


def prove_checker(log: Path) -> None:
    """Plant an overrun. Raise ``GpushardError`` unless it is found as a test's would be."""
    launch = launch_with_log(log)
    try:
        planted = subprocess.run(
            [*launch.wrapper, sys.executable, "-m", overrun.__name__, str(log)],
            env={**os.environ, **launch.variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROOF_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = getattr(error, "strerror", "It does not end")
    else:
        offset = planted.stdout.strip().rpartition("\n")[2]
        found = Excerpt.of(log, 0, int(offset) if offset.isdecimal() else 0)
        if any(finding.kernel == overrun.KERNEL for finding in found.counts):
            return
        last_error = planted.stderr.strip().rpartition("\n")[2]
        cause = Excerpt.of(log).doubt or last_error or "It reports no error"
    raise GpushardError(
        f"{launch.wrapper[0]} did not find an overrun that was planted to test it, so no test can "
        f"be checked. {cause.rstrip('.')}. Use a machine whose GPU and driver it supports."
    )
