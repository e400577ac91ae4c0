"""Keep a store under a ref of the project's git remote.

All work happens in a temporary repository, so the checkout stays as it is. That repository gets the
checkout's credentials through environment variables, and fetches only the files that are read.
Each push replaces the ref with one new commit, so that old files do not pile up in its history.
"""

import os
import re
import time
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path

from pytest_gpushard.store.backends import INDEX_FILE, MAX_FILE_BYTES, OWN_FILE, Change
from pytest_gpushard.support.files import check_size
from pytest_gpushard.support.git import GitError, run_git

_USUAL_REFS = ("refs/gpushard/data", "refs/heads/gpushard-data")
"""Clones do not fetch the first. The second is where release 0.1.0 kept the store."""
_SECONDS = 300
_SILENT_SECONDS = 20
_PAUSES = (1.0, 3.0)
"""The seconds before each further try at the network."""
_REMOTE = "store"
_ONLY_TREES = ("--filter=blob:none", "--no-tags", "--no-write-fetch-head", "--quiet")
_LOST_RACE = r"stale info|cannot lock ref|failed to update ref|already exists|incorrect old value"
_NO_REF = "couldn't find remote ref"
_LASTING = (
    rf"(?i){_NO_REF}|{_LOST_RACE}|declined|denied|not allowed|authentication failed|not found"
    r"|could not read (username|password)|error: 40[134]|not appear to be a git|git took over"
)
"""Another try would end in the same way."""
_AUTHOR = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "gpushard"), ("EMAIL", "gpushard@invalid"))
}


class GitRef:
    """A ``Backend``. ``branch`` is empty for the usual place. ``scratch`` is an empty folder."""

    def __init__(self, checkout: Path, branch: str, scratch: Path) -> None:
        self._refs = (f"refs/heads/{branch}",) if branch else _USUAL_REFS
        """The store is read from the first of these that exists, and pushed to the first."""
        self._scratch = scratch
        self._head = ""
        self._blobs: dict[str, str] = {}
        self._environment = {**os.environ, **_AUTHOR, "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}
        settings = self._remote_settings(checkout)
        hash_name = self._ask(checkout, "rev-parse", "--show-object-format")
        for name in self._git("rev-parse", "--local-env-vars").decode().split():
            if not name.startswith("GIT_CONFIG_"):
                self._environment.pop(name, None)
        first = int(self._environment.get("GIT_CONFIG_COUNT") or 0)
        for number, (key, value) in enumerate(settings, first):
            self._environment[f"GIT_CONFIG_KEY_{number}"] = key
            self._environment[f"GIT_CONFIG_VALUE_{number}"] = value
        self._environment["GIT_CONFIG_COUNT"] = str(first + len(settings))
        self._environment["GIT_DIR"] = str(scratch)
        self._git("init", "--bare", "--template=", "--quiet", f"--object-format={hash_name}")

    def names(self) -> set[str]:
        """Return the names of the files."""
        self._head, self._blobs = "", {}
        if (ref := next(filter(self._fetch, self._refs), None)) is None:
            return set()
        if ref == self._refs[0]:
            self._head = self._git("rev-parse", ref).decode().strip()
        for line in self._git("ls-tree", "-z", ref).split(b"\0")[:-1]:
            details, _, name = os.fsdecode(line).partition("\t")
            self._blobs[name] = details.split()[2]
        if not any(map(INDEX_FILE.fullmatch, self._blobs)):
            raise OSError("the branch holds other files, which a push would destroy")
        return set(self._blobs)

    def read(self, names: Collection[str]) -> Iterator[bytes]:
        """Yield the contents of these files."""
        if missing := set(names) - self._blobs.keys():
            raise OSError(f"{min(missing)} is missing")
        if not names:
            return
        wanted = "".join(f"{self._blobs[name]}\n" for name in names).encode()
        no_history = ("-c", "fetch.negotiationAlgorithm=noop")
        self._remote_git(*no_history, "fetch", *_ONLY_TREES, "--stdin", _REMOTE, data=wanted)
        sizes = self._git("cat-file", "--batch-check=%(objectsize)", data=wanted).splitlines()
        for name, size in zip(names, sizes, strict=True):
            if not size.isdigit():
                raise OSError(f"{name} is missing")
            check_size(int(size), MAX_FILE_BYTES, f"{name} in the git store")
            yield self._git("cat-file", "blob", self._blobs[name])

    def apply(self, change: Change) -> bool:
        """Push the change, unless the ref has moved since ``names`` was called."""
        others = [name for name in self._blobs if not OWN_FILE.fullmatch(name)]
        if others and self._head:
            raise OSError(
                f"the branch holds other files, such as {others[0]}, whose history a push would "
                "destroy"
            )
        dropped = {*change.needless, *others}
        blobs = {name: blob for name, blob in self._blobs.items() if name not in dropped}
        blobs |= self._store(change.files)
        blobs |= self._store({change.index_name: change.make_index()})
        listing = "".join(f"100644 blob {blob}\t{name}\0" for name, blob in blobs.items())
        tree = self._git("mktree", "-z", "--missing", data=os.fsencode(listing)).decode().strip()
        message = "Add a run to gpushard's store [skip ci]"
        commit = self._git("commit-tree", "--no-gpg-sign", "-m", message, tree).decode().strip()
        ref = self._refs[0]
        lease = f"--force-with-lease={ref}:{self._head}"
        try:
            self._remote_git("push", "--no-verify", "--quiet", lease, _REMOTE, f"{commit}:{ref}")
        except OSError as error:
            if re.search(_LOST_RACE, str(error)):
                return False
            raise
        return True

    def _fetch(self, ref: str) -> bool:
        """Fetch the names of a ref's files. Return False if the remote has no such ref."""
        try:
            self._remote_git("fetch", *_ONLY_TREES, "--depth=1", _REMOTE, f"+{ref}:{ref}")
        except GitError as error:
            if _NO_REF in str(error):
                return False
            raise
        return True

    def _store(self, files: Mapping[str, bytes]) -> dict[str, str]:
        write = ("hash-object", "-w", "--stdin")
        return {name: self._git(*write, data=data).decode().strip() for name, data in files.items()}

    def _remote_settings(self, checkout: Path) -> list[tuple[str, str]]:
        """Return the git settings that reach the checkout's remote as the checkout itself does."""
        ask = partial(self._ask, checkout)
        if not (remotes := ask("remote").split()):
            raise OSError("the checkout has no remote")
        remote = "origin" if "origin" in remotes else remotes[0]
        top = Path(ask("rev-parse", "--show-toplevel"))
        settings = [("gc.auto", "0"), ("maintenance.auto", "false"), ("pack.window", "0")]
        settings += [("http.lowSpeedLimit", "1"), ("http.lowSpeedTime", str(_SILENT_SECONDS))]
        for key, options in (("pushurl", ["--push"]), ("url", [])):
            url = ask("remote", "get-url", *options, remote)
            if is_path := ":" not in url.partition("/")[0] or os.path.isabs(url):
                url = str(top / url)
            settings.append((f"remote.{_REMOTE}.{key}", url))
        if is_path or url.startswith("file://"):
            # Hosts allow this by themselves. Without it, a fetch would copy the whole store.
            allowing = "git -c uploadpack.allowFilter -c uploadpack.allowAnySHA1InWant upload-pack"
            settings.append((f"remote.{_REMOTE}.uploadpack", allowing))
        for entry in ask("config", "-z", "--local", "--includes", "--list").split("\0"):
            key, has_value, value = entry.partition("\n")
            if key.startswith(("http.", "credential.", "core.sshcommand", "core.askpass")):
                settings.append((key, value if has_value else "true"))
        return settings

    def _ask(self, checkout: Path, *arguments: str) -> str:
        return os.fsdecode(run_git(checkout, arguments, environ=self._environment)).rstrip("\n")

    def _remote_git(self, *arguments: str, data: bytes = b"") -> bytes:
        """Run a command that uses the network, and try again after a fault that may pass."""
        for pause in _PAUSES:
            try:
                return self._git(*arguments, data=data)
            except GitError as error:
                if re.search(_LASTING, str(error)):
                    raise
            time.sleep(pause)
        return self._git(*arguments, data=data)

    def _git(self, *arguments: str, data: bytes = b"") -> bytes:
        return run_git(
            self._scratch, arguments, environ=self._environment, data=data, seconds=_SECONDS
        )
