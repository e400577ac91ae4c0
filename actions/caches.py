"""Choose the keys of a job's kept kernels, and whether it may save them: ``caches.py``.

GitHub never changes a saved entry, so each job saves under a new key, and restores the newest entry
whose key starts alike. Any entry is safe to restore: the plugin decides which kernels are stale.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess

from launch import trust_workspace

FOLDER = os.path.join(".gpushard", "kernels-kept")

_RUN_THE_BRANCH = ("push", "schedule", "workflow_dispatch")


def digest(*variables: str) -> str:
    values = [os.environ.get(name, "") for name in variables]
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:12]


def may_save() -> bool:
    """Return whether an entry would reach only the branch or pull request whose code this is.

    ``pull_request_target``, comments, ``workflow_run`` and a merged pull request's last event write
    where the default branch reads, though they often test a pull request's code.
    """
    event = os.environ.get("GITHUB_EVENT_NAME")
    if event == "pull_request":
        return os.environ.get("GITHUB_REF", "").startswith("refs/pull/")
    if event not in _RUN_THE_BRANCH:
        return False
    trust_workspace()
    try:
        head = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout
    except OSError:
        return False
    return head.strip() == os.environ.get("GITHUB_SHA")


def main() -> None:
    # A runner may keep its workspace, and a pull request may have had it last.
    if os.path.islink(FOLDER):
        os.remove(FOLDER)
    elif os.path.exists(FOLDER):
        shutil.rmtree(FOLDER)
    machine = ("RUNNER_OS", "RUNNER_ARCH")
    config = digest(*machine, "NAME", "GITHUB_JOB", "PROJECT", "GPUSHARD_CONFIG", "TEST_CONFIG")
    shard = re.sub(r"\W", "-", os.environ["SHARD"] + os.environ.get("SHARD_NUMBER", ""))
    outputs = {"config": f"gpushard-kernels.{config}."}
    outputs["shard"] = f"{outputs['config']}{shard}."
    outputs["job"] = f"{outputs['shard']}{digest('JOB_INDEX', 'EXTRA_ARGUMENTS')}."
    if may_save():
        outputs["save"] = "true"
    else:
        print("gpushard: this job saves no kernels: it may not be testing its own branch's code.")
    with open(os.environ["GITHUB_OUTPUT"], "a", encoding="utf-8") as file:
        file.writelines(f"{name}={value}\n" for name, value in outputs.items())


if __name__ == "__main__":
    main()
