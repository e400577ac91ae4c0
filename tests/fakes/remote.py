"""What the look-alikes of GitHub Actions and GitLab share: a git remote, and a runner's shell."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.fakes.guard import write_program

_PLAIN_GIT = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def _git(folder, *arguments, **variables):
    identity = ("-c", "user.name=A developer", "-c", "user.email=developer@example.invalid")
    return subprocess.run(
        ["git", *identity, *arguments],
        cwd=folder,
        env=os.environ | _PLAIN_GIT | variables,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout.strip()


class Remote:
    """A real bare repository for ``project``. It refuses a push from a job that may only read."""

    def __init__(self, project, folder):
        self.project, self._folder = project, folder
        _git(project, "init", "--quiet", "--initial-branch=main")
        _git(project, "init", "--quiet", "--initial-branch=main", "--bare", folder)
        _git(folder, "config", "receive.advertisePushOptions", "true")
        (folder / "hooks").mkdir(exist_ok=True)
        refusal = "echo 'Write access to repository not granted.' >&2; exit 1"
        write_program(folder / "hooks" / "pre-receive", f'test "$MAY_PUSH" || {{ {refusal}; }}')

    def commit(self):
        """Push the project as it is now, and return the commit."""
        _git(self.project, "add", "--all")
        # Git counts whole seconds, and this commit must be newer than an earlier run's push.
        date = f"{int(time.time()) + 1} +0000"
        _git(self.project, "commit", "-qm", "Change", "--allow-empty", GIT_COMMITTER_DATE=date)
        _git(self.project, "push", "--quiet", self._folder, "main", MAY_PUSH="1")
        return self.tip("main")

    def check_out(self, commit, workspace):
        """Make a shallow clone with a detached head, as CI systems do."""
        workspace.mkdir()
        _git(workspace, "init", "--quiet", "--initial-branch=main", "--template=")
        _git(workspace, "remote", "add", "origin", self._folder.as_uri())
        _git(workspace, "fetch", "--quiet", "--depth=1", "origin", commit)
        _git(workspace, "checkout", "--quiet", "--detach", commit)

    def branches(self):
        return _git(self._folder, "branch", "--format=%(refname:short)").split()

    def tip(self, branch):
        return _git(self._folder, "rev-parse", "--verify", branch)

    def read(self, branch, path):
        return _git(self._folder, "show", f"{branch}:{path}")


def write_pip(tools):
    """The plugin is installed already, and no registry may be reached."""
    write_program(
        tools / "pip",
        'test "$*" = "install -r requirements-ci.txt" || test -d "$2/pytest_gpushard"',
    )


def run_script(script, workspace, tools, variables, *, may_push):
    """Run a job's script. ``RUNNER_STEP_PID`` is the process that a cancellation would signal."""
    # With "bash -c", the last command would replace the shell even without exec.
    file = workspace.with_name("script.sh")
    file.write_text(f"export RUNNER_STEP_PID=$$\n{script}\n", encoding="utf-8")
    environ = {
        **{name: value for name, value in os.environ.items() if name != "GITHUB_TOKEN"},
        **_PLAIN_GIT,
        "MAY_PUSH": "1" if may_push else "",
        "PATH": f"{tools}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        **variables,
    }
    return subprocess.run(
        ["bash", "-e", file],
        cwd=workspace,
        env={name: str(value) for name, value in environ.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
    )
