"""Find the compiled variants in a Triton cache, and keep a fingerprint of each."""

import hashlib
import json
import re
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pytest_gpushard.errors import GpushardError, Warn
from pytest_gpushard.kernels.diff.archives import MAX_FILE_BYTES, UnreadableFileError, entries
from pytest_gpushard.support.files import decode

# Each pattern starts at a newline, which the regex engine finds much faster than ``^``.
_PTX_DEBUG_SECTION = re.compile(r"\n[ \t]*\.section[ \t]+\.debug_[^}]*\}?")
_AMDGCN_DEBUG_SECTION = re.compile(
    r'\n[ \t]*\.section[ \t]+"?\.debug_.*'
    r"(?:\n(?![ \t]*\.(?:section|text|data|bss|rodata|amdgpu_metadata|ident)\b).*)*"
)
_DEBUG_LINE = re.compile(
    r"\n(?:[ \t]*\.(?:loc|file|cfi_\w+)\b.*"
    r"|(?:\$L__|\.L)(?:tmp|func_begin|func_end)\d+:"
    r"|[ \t]*)(?=\n)"
)
_ASSERT_FILE = re.compile(r"( assertFile_\d+)\[.*")
_ASSERT_LINE = re.compile(r"(\[param2(?:\+0)?\], )\d+;")
_CALL_BORDER = "// callseq"
_LOCATION = re.compile(r'\n#loc.*| loc\((?:"[^"\n]*")?[^()\n]*(?:\([^()\n]*\))?\)')
_SIGNATURE = re.compile(r"tt\.func public .*")
_TENSOR = re.compile(r"tensor<[\dx]+")


_MAX_VARIANTS = 200_000
_MAX_METADATA_BYTES = 64 << 10
_MAX_KEPT_CHARACTERS = 32 << 20
"""How much of one cache's assembly is held in memory to make diffs."""

_ASSEMBLIES = ("ptx", "amdgcn")
_OF_THE_INSTALLATION = ("hash", "triton_version", "extern_libs", "cache_dir")
_LAUNCH = ("num_warps", "num_stages", "num_ctas")
_RESULTS = ("shared", "tmem_size", "global_scratch_", "profile_scratch_")


@dataclass(frozen=True, slots=True)
class Variant:
    """A variant is one kernel, compiled for one set of options, argument types and constants."""

    name: str
    launch: str
    """The target and the main options, as people read them."""
    options: bytes
    """A digest of the compiler's options."""
    metadata: str
    """The options and what the compiler worked out, one to a line."""
    code: bytes
    """A digest of the PTX or AMDGCN."""
    program: bytes
    """A digest of the Triton IR, or empty if the cache has none."""
    outline: bytes
    """A digest of the argument types and block shapes in the Triton IR."""
    stem: str
    """The path of its files in the cache, up to the suffix."""
    suffix: str

    @property
    def assembly_path(self) -> str:
        """Return the path of the variant's PTX or AMDGCN file in the cache."""
        return f"{self.stem}.{self.suffix}"


@dataclass(slots=True)
class _Parts:
    """This object collects one variant's files, which an archive may hold in any order."""

    described: tuple[str, str, bytes, str] | None = None
    suffix: str = ""
    code: bytes = b""
    program: bytes = b""
    outline: bytes = b""
    problem: str = ""


def read_variants(cache: Path, globs: Sequence[str], warn: Warn) -> list[Variant]:
    """Return a cache's variants whose names match a glob, or all if there are no globs."""
    variants, unfinished = [], 0
    for stem, parts in sorted(_read_parts(cache).items()):
        if parts.described and not matches(parts.described[0], globs):
            continue
        if parts.problem and (parts.described or parts.suffix or parts.program):
            raise GpushardError(f"{cache}: {parts.problem}")
        if parts.described is None:
            if parts.program:
                unfinished += 1
        elif not parts.suffix:
            raise GpushardError(
                f"{cache}: {stem!r} has no PTX or AMDGCN to compare. "
                "Compile for CUDA or ROCm, without TRITON_STORE_BINARY_ONLY."
            )
        else:
            digests = (parts.code, parts.program, parts.outline)
            variants.append(Variant(*parts.described, *digests, stem, parts.suffix))
    if unfinished:
        warn(
            f"{cache}: variants with no NAME.json are left out ({unfinished:,}). "
            "Their compilation failed or was stopped."
        )
    if not variants and not globs:
        raise GpushardError(
            f"{cache} holds no Triton kernels. Name the folder that TRITON_CACHE_DIR or "
            "--gpushard-keep-cache named, or an archive of it."
        )
    return variants


def matches(name: str, globs: Sequence[str]) -> bool:
    """Return whether the name matches any glob, or there are no globs."""
    return not globs or any(fnmatchcase(name, glob) for glob in globs)


def read_assemblies(cache: Path, paths: Collection[str]) -> dict[str, str]:
    """Return the stripped text of these files, up to ``_MAX_KEPT_CHARACTERS`` in total."""
    texts: dict[str, str] = {}
    room = _MAX_KEPT_CHARACTERS
    for path, read in entries(cache):
        if path in paths:
            text = bare_assembly(_text(read, path), path.rpartition(".")[2])
            if (room := room - len(text)) < 0:
                break
            texts[path] = text
            if len(texts) == len(paths):
                break
    return texts


def bare_assembly(text: str, suffix: str) -> str:
    """Return PTX or AMDGCN without its debug sections, line table and blank lines."""
    if "__assertfail" in text:
        text = _without_assert_places(text)
    section = _PTX_DEBUG_SECTION if suffix == "ptx" else _AMDGCN_DEBUG_SECTION
    return _DEBUG_LINE.sub("", section.sub("", f"\n{text}\n") + "\n").strip("\n")


def _bare_program(ttir: str) -> str:
    """Return Triton IR without its source locations."""
    return _LOCATION.sub("", "\n" + ttir)


def outline(program: str) -> str:
    """Return a kernel's argument types and block shapes, which most edits leave unchanged."""
    return " ".join([*_SIGNATURE.findall(program), *sorted(set(_TENSOR.findall(program)))])


def _without_assert_places(ptx: str) -> str:
    """Remove the file path and line number that each device assert embeds.

    The path is stored as data, and the line is the third argument of the call.
    """
    return _CALL_BORDER.join(
        _ASSERT_LINE.sub(r"\1LINE;", part) if "__assertfail," in part else part
        for part in _ASSERT_FILE.sub(r"\1;", ptx).split(_CALL_BORDER)
    )


def _read_parts(cache: Path) -> dict[str, _Parts]:
    found: dict[str, _Parts] = {}
    seen: set[int] = set()
    for path, read in entries(cache):
        stem, _, suffix = path.rpartition(".")
        if suffix not in ("json", "ttir", *_ASSEMBLIES) or _is_litter(path):
            continue
        if hash(path) in seen:
            raise GpushardError(f"{cache} holds {path!r} twice. Pack it again.")
        seen.add(hash(path))
        parts = found.setdefault(stem, _Parts())
        if len(found) > _MAX_VARIANTS:
            raise GpushardError(
                f"{cache} holds over {_MAX_VARIANTS:,} variants. Compare a subfolder."
            )
        if suffix in _ASSEMBLIES:
            parts.suffix = suffix
        try:
            _take(parts, suffix, _text(read, path))
        except UnreadableFileError as error:
            # This may be another compiler's file. It is an error only if the files with the same
            # stem show that it is Triton's.
            parts.problem = f"{path!r} {error}. Compile into an empty cache again."
    return found


def _is_litter(path: str) -> bool:
    """Return whether a file is Triton's group index or temporary file, or macOS metadata."""
    folder, _, name = path.rpartition("/")
    return name.startswith(("__grp__", "._")) or folder.rpartition("/")[2].startswith("tmp.pid_")


def _text(read: Callable[[], bytes], path: str) -> str:
    data = read()
    try:
        return decode(data, path, limit=MAX_FILE_BYTES)
    except GpushardError:
        raise UnreadableFileError("is not text") from None


def _take(parts: _Parts, suffix: str, text: str) -> None:
    if suffix == "json":
        parts.described = _describe(_metadata(text))
    elif suffix == "ttir":
        program = _bare_program(text)
        parts.program, parts.outline = _digest(program), _digest(outline(program))
    elif code := bare_assembly(text, suffix):
        parts.code = _digest(code)
    else:
        raise UnreadableFileError("is empty")


def _metadata(text: str) -> dict[str, Any]:
    try:
        data = json.loads(text, object_hook=_sorted) if len(text) <= _MAX_METADATA_BYTES else None
    except (ValueError, RecursionError):
        data = None
    if not (isinstance(data, dict) and isinstance(data.get("name"), str) and "num_warps" in data):
        raise UnreadableFileError("is not a Triton kernel's metadata")
    return data


def _sorted(fields: dict[str, Any]) -> dict[str, Any]:
    return dict(sorted(fields.items()))


def _describe(data: dict[str, Any]) -> tuple[str, str, bytes, str]:
    """Return a variant's ``name``, ``launch``, ``options`` and ``metadata``."""
    lines = [
        f"{key}: {value!r}"
        for key, value in data.items()
        if key not in _OF_THE_INSTALLATION and key != "name"
    ]
    options = _digest("\n".join(line for line in lines if not line.startswith(_RESULTS)))
    target = data.get("target")
    words = [f"{target.get('backend')}:{target.get('arch')}"] if isinstance(target, dict) else []
    launch = " ".join(words + [f"{key}={data[key]}" for key in _LAUNCH if key in data])
    # Thousands of variants share a few sets of options.
    return data["name"], sys.intern(launch), options, sys.intern("\n".join(lines))


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).digest()
