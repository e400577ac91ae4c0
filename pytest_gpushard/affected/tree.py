"""List the project's files, and say which may matter although no test was seen to read them."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_gpushard.support.git import git_output

_PROSE = re.compile(
    r"(^|/)(docs?|changelog\.d|newsfragments)/.*(?<!\.py)$|\.(md|rst|adoc)$"
    r"|(^|/)(README|LICEN[CS]E|NOTICE|AUTHORS|CHANGE|CONTRIBUT|CODEOWNERS|COPYING)[^/]*(?<!\.py)$"
    r"|(^|/)gpushard-\w+\.json(\.gz)?$"
)
_SETS_THE_JOB_UP = re.compile(
    r"(^|/)(\.(?!\./)[^/]+(/.*)?|pyproject\.toml|(tox|pytest)\.(ini|toml)|setup\.cfg|MANIFEST\.in"
    r"|[^/]*\.lock|[^/]*(requirements|constraints)[^/]*(/.*)?\.(txt|in)|mkdocs\.ya?ml|py\.typed"
    r"|[^/]*\.pyi)$"
)
_NATIVE = re.compile(r"\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|hip|inl|inc|pyx|pxd|rs|ptx|mlir|td|so)$")
_BUILDS = re.compile(
    r"(^|/)(setup\.py|(Make|Docker|[jJ]ust)file|CMakeLists\.txt|meson\.build|[^/]*\.(cmake|sh))$"
)
_CODE_OR_DATA = re.compile(r"\.(py|np[yz]|pth?|safetensors|h5|onnx|bin|parquet|png|jpe?g|wav)$")
_MAX_HASHED = 64 << 20
_MAX_FILES = 200_000


def is_prose(path: str) -> bool:
    """Return whether a file matters only to a test that opens it."""
    return bool(_PROSE.search(path))


def sets_the_job_up(path: str) -> bool:
    """Return whether a file acts only through the packages, options or variables of a run."""
    return bool(_SETS_THE_JOB_UP.search(path))


def is_native_source(path: str) -> bool:
    """Return whether a compiler that we cannot follow may read a file."""
    return bool(_NATIVE.search(path))


def is_build_script(path: str) -> bool:
    """Return whether a file may say how native sources are compiled."""
    return bool(_BUILDS.search(path))


def list_tree(root: Path) -> dict[str, str]:
    """Return a digest of each of the project's files, by its path from ``root``.

    Of the files that git does not track, only code and data count, since a job leaves logs behind.
    """

    def listed(*options: str) -> list[str]:
        return os.fsdecode(git_output(root, "ls-files", "-z", *options, "--", ":/")).split("\0")[
            :-1
        ]

    tree = {}
    for entry in listed("--stage"):
        facts, _, path = entry.partition("\t")
        tree[path] = facts.split()[1][:12]
    for path in listed("--modified", "--others", "--exclude-standard") if tree else _walk(root):
        if path in tree or is_native_source(path) or _CODE_OR_DATA.search(path):
            tree[path] = _digest(root / path)
    return {path: digest for path, digest in tree.items() if digest}


def _walk(root: Path) -> Iterator[str]:
    count = 0
    for folder, folders, files in os.walk(root):
        count += len(files)
        if "pyvenv.cfg" in files or "conda-meta" in folders or count > _MAX_FILES:
            folders.clear()
            continue
        folders[:] = [x for x in folders if not x.startswith((".", "__pycache__", "node_modules"))]
        yield from (Path(folder, name).relative_to(root).as_posix() for name in files)


def _digest(path: Path) -> str:
    """Return the digest that git would give, so that committing a file does not change it."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_HASHED:
            return f"{path.stat().st_mtime_ns:x}"
        data = path.read_bytes()
    except OSError:
        return ""
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()[:12]
