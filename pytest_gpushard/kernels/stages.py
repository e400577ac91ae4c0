"""Strip what only says where the source lay from the text that Triton's stages write."""

import re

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
_LOCATION = re.compile(r'\n#loc.*| loc\((?:"[^"\n]*")?[^()\n]*(?:\([^()\n]*\))?\)')
_SIGNATURE = re.compile(r"tt\.func public .*")
_TENSOR = re.compile(r"tensor<[\dx]+")


def assembly(text: str, suffix: str) -> str:
    """PTX or AMDGCN without its debug sections, line table and blank lines."""
    section = _PTX_DEBUG_SECTION if suffix == "ptx" else _AMDGCN_DEBUG_SECTION
    return _DEBUG_LINE.sub("", section.sub("", f"\n{text}\n") + "\n").strip("\n")


def program(ttir: str) -> str:
    """Triton IR without its locations."""
    return _LOCATION.sub("", "\n" + ttir)


def outline(program: str) -> str:
    """The argument types and block shapes, which outlast most edits of a kernel's body."""
    return " ".join([*_SIGNATURE.findall(program), *sorted(set(_TENSOR.findall(program)))])
