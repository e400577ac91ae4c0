"""Take digests of a run's inputs, and find those that have changed since an earlier run."""

import hashlib
import json
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pytest_gpushard.model import EVERY_VARIABLE, Inputs, Shard
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.ci_env import describes_the_job
from pytest_gpushard.support.files import content_digest, lookup
from pytest_gpushard.support.secrets import may_be_secret

_LARGEST_HASHED = 1 << 30
"""A larger file, such as a data set, is known by its size and time, so a copy of it differs."""
_LARGEST_READ_AT_ONCE = 16 << 20

_READ_BY_COMPILED_CODE = (
    *("CUDA", "CUBLAS", "CUDNN", "NCCL", "NVIDIA_TF32", "PYTORCH", "TORCH", "TRITON", "XLA", "TF_"),
    *("HIP", "HSA_", "ROCM", "ROCBLAS", "MIOPEN", "SYCL", "ZE_", "ONEAPI", "MLIR", "LLVM"),
    *("OMP_", "MKL_", "OPENBLAS", "ATEN_", "LD_", "DYLD_", "PYTHON", "LANG", "LC_", "TZ"),
)
"""We cannot see C's ``getenv``, so variables that start like these always count as read."""

_FREE_SETTINGS = frozenset(
    {"resume", "queue", "dir", "store", "timings", "expect-plan", "order", "heartbeat"}
    | {"preload", "compile-ahead", "keep-cache", "start-timeout", "lock-dir", "history-runs"}
    | {"cache-dir"}
    | {"fail-on-flaky"}  # The rule for reuse asks for this one test by test.
)
"""These may differ between two attempts. Any other setting counts, and so does a new one."""
_CHOOSE_TESTS = frozenset(
    {"select", "shard", "num-shards", "paths", "tag", "collect", "disabled", "repeat-new"}
    | {"time-budget", "runner", "schedule", "optional"}
)
"""These change which tests run, and where. A test that has passed would pass with other values."""


class Change(NamedTuple):
    """Names one input that differs between two runs."""

    kind: Literal["package", "variable", "file"]
    name: str

    def __str__(self) -> str:
        return self.name if self.kind == "file" else f"the {self.kind} {self.name}"


def changes(earlier: Shard, now: Inputs, *, follows_copies: bool = True) -> Iterator[Change]:
    """Yield each package, and each variable or file that the earlier runs read, that differs now.

    With ``follows_copies``, a suite that has copied the environment has read all of it.
    """
    if (then := earlier.receipt.inputs) is None:
        return
    read = {name for run in earlier.runs for name in run.variables}
    for name in differing(then.packages, now.packages):
        yield Change("package", name)
    has_read_all = follows_copies and EVERY_VARIABLE in read
    for name in differing(then.variables, now.variables):
        is_copied = has_read_all and not describes_the_job(name)
        if name in read or is_copied or always_read(name, then.packages):
            yield Change("variable", name)
    for path, digest in earlier.files_read.items():
        if now.files.get(path, digest) != digest:
            yield Change("file", path)


def always_read(variable: str, packages: Iterable[str]) -> bool:
    """Return whether a variable counts although nothing was seen to ask for it."""
    # A library often looks for its own variables, such as TQDM_DISABLE, in a copy of them all.
    families = (*_READ_BY_COMPILED_CODE, *(f"{name.upper()}_" for name in packages))
    return variable.startswith(families) and not describes_the_job(variable)


def digest_in(shard: Shard, change: Change) -> str | None:
    """Return the digest that a run had for an input, or None if its receipt does not tell."""
    if (inputs := shard.receipt.inputs) is None:
        return None
    if change.kind == "file":
        return shard.files_read.get(change.name, inputs.files.get(change.name))
    return (inputs.packages if change.kind == "package" else inputs.variables).get(change.name, "")


def command_digest(options: object, settings: Settings, *, between_runs: bool = False) -> str:
    """Return a digest of the options, and of every setting that may change a verdict."""
    free = _FREE_SETTINGS | _CHOOSE_TESTS if between_runs else _FREE_SETTINGS
    values = {name: each for name, each in settings.values.items() if name not in free}
    # We read these files ourselves, so they are not among those that the suite opens.
    files = [settings.baseline_path, settings.problems]
    contents = [content_digest(Path(each)) for each in files if each]
    return digest_of(portable(ascii([options, sorted(values.items()), contents]), settings.root))


def installed_packages() -> dict[str, str]:
    """Return a digest of each package's version."""
    packages: dict[str, str] = {}
    for folder, entry in _metadata_folders():
        name, _, version = entry[: entry.rindex(".")].partition("-")
        name = re.sub(r"[.-]", "_", name).lower()
        source = _direct_url(folder, entry)
        # An editable package's files count in its place. Its version may change with each commit.
        version = "" if lookup(source, "dir_info", "editable") else version
        # The version of a package from git may stay the same for months.
        commit = lookup(source, "vcs_info", "commit_id") or ""
        packages.setdefault(name, digest_of([version, str(commit)]))
    return packages


def module_files() -> Iterator[tuple[str, str]]:
    """Yield the name and the file of each imported module, other than our own."""
    for name, module in list(sys.modules.items()):
        try:
            # Any ordinary attribute access would load a lazy module.
            file = object.__getattribute__(module, "__dict__").get("__file__")
        except AttributeError:
            continue
        if isinstance(file, str) and not name.startswith("pytest_gpushard"):
            yield name, file


def package_folders() -> tuple[str, ...]:
    """Return the folders whose modules the versions of Python and of the packages stand for."""
    folders = {sys.prefix, sys.base_prefix, *(folder for folder, _ in _metadata_folders())}
    return tuple(os.path.join(os.path.abspath(folder), "") for folder in folders)


def _metadata_folders() -> Iterator[tuple[str, str]]:
    """Yield each package's place and ``NAME-VERSION.dist-info``, without reading any metadata."""
    for folder in sys.path:
        with suppress(OSError):
            for entry in sorted(os.listdir(folder or ".")):
                if entry.endswith((".dist-info", ".egg-info")) and "-" in entry[:-10]:
                    yield folder, entry


def _direct_url(folder: str, entry: str) -> object:
    """Return where a package has come from, unless that is an index."""
    try:
        with open(os.path.join(folder, entry, "direct_url.json"), "rb") as file:
            return json.load(file)
    except (OSError, ValueError):
        return None


def variable_digests(environ: Mapping[str, str], root: Path) -> dict[str, str]:
    """Return a digest of each variable. That of a secret is too short to confirm a guess."""
    digests = {}
    for name, value in environ.items():
        digest = digest_of([name, portable(value, root)])
        digests[name] = digest[:4] if may_be_secret(name, value) else digest
    return digests


def portable(text: str, root: Path) -> str:
    """Return text without the folders of the project and of Python, which differ by runner."""
    for folder in sorted((str(root), sys.prefix), key=len, reverse=True):
        if folder in text:
            text = re.sub(rf"{re.escape(folder)}(?![\w.-])", "<>", text)
    return text


def relative_path(path: str, root: Path) -> str:
    """Return the name under which a file is recorded. That of a folder keeps its last slash."""
    return Path(os.path.relpath(path, root)).as_posix() + "/" * path.endswith(os.sep)


def file_digests(root: Path, paths: Iterable[str]) -> dict[str, str]:
    """Return a digest of each file, or of a folder's names. It is empty if there is none."""
    return {path: _file_digest(os.path.join(root, path)) for path in paths}


def _file_digest(path: str) -> str:
    try:
        if path.endswith("/"):
            names = (name for name in os.listdir(path) if not name.startswith((".", "__pycache__")))
            return digest_of(sorted(names))
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    if not stat.S_ISREG(status.st_mode):  # Reading a pipe would take its data, or never end.
        return ""
    if status.st_size > _LARGEST_HASHED:
        return digest_of([status.st_size, status.st_mtime_ns])
    if status.st_size <= _LARGEST_READ_AT_ONCE:
        return content_digest(Path(path))
    digest = hashlib.sha256()
    with suppress(OSError), open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:12]


def digest_of(value: object) -> str:
    """Return a short digest of a value's ``repr``."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def differing(first: Mapping[str, str], second: Mapping[str, str]) -> list[str]:
    """Return the names that have another digest, or none, in one of two mappings."""
    return sorted({name for name, _ in first.items() ^ second.items()})
