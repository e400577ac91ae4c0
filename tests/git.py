"""Run git in a test's own repository."""

import os
import subprocess


def git(*arguments, cwd=".", date=None):
    environ = os.environ | ({"GIT_COMMITTER_DATE": f"{date:.0f} +0000"} if date else {})
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    command = ["git", *identity, *map(str, arguments)]
    return subprocess.check_output(command, cwd=cwd, env=environ, text=True).strip()


def commit(cwd="."):
    git("add", "-A", cwd=cwd)
    git("commit", "-qm", "change", cwd=cwd)
    return git("rev-parse", "HEAD", cwd=cwd)
