"""Read a list of benchmark problems in Wave's format."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pytest_gpushard.errors import GpushardError
from pytest_gpushard.support.files import parse_json

_MAX_PROBLEMS = 200_000
_MAX_ID = 150
_FIX = 'Write a JSON list of {"kernelType": "gemm", "problem": {"M": 256, ...}}.'


@dataclass(frozen=True)
class Problem(Mapping[str, Any]):
    """Describes the problem that ``gpu_problem`` gives. Index it for a parameter: ``["M"]``."""

    id: str
    kernel_type: str
    tag: str
    problem: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.problem[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.problem)

    def __len__(self) -> int:
        return len(self.problem)

    def labels(self) -> dict[str, str]:
        """Return the parameters, the kernel type and the tag as text, for a measurement."""
        values = {name: _text(value) for name, value in self.problem.items()}
        return values | {"kernelType": self.kernel_type, "tag": self.tag}


def parse_problems(text: str, source: str) -> list[Problem]:
    """Return the distinct problems in a JSON list.

    Ids come from content alone, so adding or moving a problem renames no other. A bad problem is an
    error, because skipping it would lose a test.
    """
    rows = parse_json(text, source, _FIX)
    if not isinstance(rows, list) or not rows:
        raise GpushardError(f"{source} lists no problems. {_FIX}")
    if len(rows) > _MAX_PROBLEMS:
        raise GpushardError(f"{source} has over {_MAX_PROBLEMS:,} problems. Split the list.")
    problems = (_problem(row, f"{source}, problem {number}") for number, row in enumerate(rows, 1))
    distinct = {_fingerprint(problem): problem for problem in problems}
    uses = Counter(problem.id for problem in distinct.values())
    return [
        problem
        if uses[problem.id] == 1 and len(problem.id) <= _MAX_ID
        else replace(problem, id=f"{problem.id[:_MAX_ID]}-{fingerprint}")
        for fingerprint, problem in distinct.items()
    ]


def _problem(row: Any, place: str) -> Problem:
    fields = row if isinstance(row, dict) else {}
    kernel_type, tag = fields.get("kernelType"), fields.get("tag") or "default"
    if not (kernel_type and isinstance(kernel_type, str) and isinstance(tag, str)):
        raise GpushardError(f'{place}: "kernelType" and "tag" must be text. {_FIX}')
    if not isinstance(parameters := fields.get("problem"), dict):
        raise GpushardError(f'{place}: "problem" must be an object. {_FIX}')
    # The id keeps only the characters that -k accepts in a word.
    words = (
        kernel_type,
        tag,
        *(f"{name}_{_text(parameters[name])}" for name in sorted(parameters)),
    )
    name = "-".join(re.sub(r"[^\w.+-]+", "_", word, flags=re.ASCII) for word in words)
    return Problem(name, kernel_type, tag, parameters)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def _fingerprint(problem: Problem) -> str:
    content = _text([problem.kernel_type, problem.tag, problem.problem])
    return hashlib.sha256(content.encode()).hexdigest()[:12]
