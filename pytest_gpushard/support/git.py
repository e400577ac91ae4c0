"""Run git, even in a checkout that another user owns."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path


class GitError(OSError):
    """git gave no answer. The message says why."""


def run_git(
    folder: Path,
    arguments: Sequence[str],
    *,
    environ: Mapping[str, str] | None = None,
    data: bytes = b"",
    seconds: int = 20,
) -> bytes:
    """Return git's output, or raise ``GitError``. ``data`` is its input."""
    command = ["git", "--no-optional-locks", *arguments]
    try:
        with _trusting(folder, os.environ if environ is None else environ) as variables:
            done = subprocess.run(
                command, cwd=folder, env=variables, input=data, capture_output=True, timeout=seconds
            )
    except subprocess.TimeoutExpired:
        raise GitError(f"git took over {seconds}s") from None
    except (OSError, ValueError) as error:
        raise GitError(f"git cannot be run ({error})") from None
    if done.returncode:
        reason = " ".join(done.stderr.decode(errors="replace").split())
        raise GitError(f'git says "{reason.removeprefix("fatal: ")}"')
    return done.stdout


def git_output(folder: Path, *arguments: str) -> bytes:
    """Return git's output, or nothing if there is no git or no repository."""
    try:
        return run_git(folder, arguments)
    except GitError:
        return b""


def offline_git(
    folder: Path, *arguments: str, environ: Mapping[str, str] = os.environ, data: str = ""
) -> str:
    """Return git's output as text, or raise ``GitError``. git cannot use the network."""
    # With no protocol allowed, a partial clone cannot fetch the objects that it lacks.
    environ = {**environ, "GIT_ALLOW_PROTOCOL": "none"}
    return os.fsdecode(run_git(folder, arguments, environ=environ, data=data.encode()))


@contextmanager
def _trusting(folder: Path, environ: Mapping[str, str]) -> Iterator[Mapping[str, str]]:
    """Yield variables with which git accepts the project's checkout, though another user owns it.

    That is usual in a container. The setting goes in a file, since git before 2.38 ignores
    ``safe.directory`` on its command line.
    """
    if (checkout := _checkout_of_another_user(folder)) is None:
        yield environ
        return
    import tempfile

    home = Path(environ.get("HOME", os.devnull))
    xdg = Path(environ.get("XDG_CONFIG_HOME") or home / ".config")
    usual = [xdg / "git" / "config", home / ".gitconfig"]
    if "GIT_CONFIG_GLOBAL" in environ:
        usual = [folder / environ["GIT_CONFIG_GLOBAL"]]
    entries = [("[include]\npath", each) for each in usual if os.path.isfile(each)]
    entries.append(("[safe]\ndirectory", checkout))
    with tempfile.NamedTemporaryFile(prefix="gpushard-git-", buffering=0) as file:
        for key, path in entries:
            file.write(os.fsencode(f"{key} = {json.dumps(str(path), ensure_ascii=False)}\n"))
        yield {**environ, "GIT_CONFIG_GLOBAL": file.name}


def _checkout_of_another_user(folder: Path) -> Path | None:
    """Return the checkout that holds a project, if it belongs to the project's owner and not to us.

    We run that user's tests anyway. A repository that a third user has made above the project,
    as in /tmp, stays untrusted.
    """
    if not hasattr(os, "geteuid") or (owner := folder.stat().st_uid) == os.geteuid():
        return None
    folder = folder.resolve()
    for each in (folder, *folder.parents):
        if os.path.exists(each / ".git"):
            return each if (each / ".git").stat().st_uid == owner else None
    return None
