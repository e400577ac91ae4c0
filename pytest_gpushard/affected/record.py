"""Join the traces of a full run into a record, and keep each config's newest one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pytest_gpushard.affected import (
    FILE,
    INSPECTED,
    MODULE,
    SURROUNDINGS,
    TRACES,
    VARIABLE,
    WHOLE_MODULE,
    Code,
    Trace,
)
from pytest_gpushard.affected.machine import Machine, agreed, machine_of
from pytest_gpushard.affected.names import Names
from pytest_gpushard.affected.outline import Spans, opaque, outline
from pytest_gpushard.affected.spread import Spread
from pytest_gpushard.affected.units import IMPORTS_BY_NAME, USES_BY_NAME, Module, Ran, Unit
from pytest_gpushard.decode import without_defaults
from pytest_gpushard.errors import GpushardError
from pytest_gpushard.keys import join_key, split_key
from pytest_gpushard.merge_api import Artifact, Kept, Refreshed, Results
from pytest_gpushard.model import Attempt, Selection, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.support.files import content_digest
from pytest_gpushard.support.gc_pause import collector_paused
from pytest_gpushard.support.text import plural

VERSION = 1
_FIX = "Delete it. The next run then records a new one."
_OCCASIONS = 127
_FLAKY_FOR = 50
"""A test that was flaky runs until this many records have been made without another flake."""
_RAN: Mapping[tuple[bool, bool], Ran] = {
    (False, False): "",
    (False, True): "in-tests",
    (True, True): "early",
    (True, False): "only-early",
}
"""By whether a unit has run early, and in tests."""


class _Part(NamedTuple):
    """Holds some inputs that many tests share: units of one file, or else reads."""

    file: str = ""
    units: tuple[int, ...] = ()
    reads: tuple[str, ...] = ()


class Record(NamedTuple):
    """Holds the inputs of every test that passed in one full run."""

    commit: str
    selection: Selection
    machine: Machine
    tree: Mapping[str, str]
    """A digest of each of the project's files, read or not."""
    files: Mapping[str, str]
    """A digest of each file that was read other than as one of ``modules``."""
    everywhere: tuple[str, ...]
    """The reads that count for every test."""
    modules: Mapping[str, Module]
    code: Mapping[str, Mapping[str, str]]
    """By file and number, some places in the module's list of units. -1 stands for its import."""
    reads: Mapping[str, tuple[str, ...]]
    """By number, some reads."""
    traces: tuple[str, ...]
    """Each is a list of those numbers. Lists of numbers are joined by spaces, to load quickly."""
    tests: Mapping[str, Mapping[str, int]]
    """By file and name, the place of each test in ``traces``."""
    others: Mapping[str, str] = {}
    """By key, what was wrong with each test that has no trace here."""
    flaky: Mapping[str, int] = {}
    """By key, for how many more records a test counts as flaky."""


class Records(NamedTuple):
    """Is the stored document."""

    configs: Mapping[str, Record] = {}


class RecordOfInputs(Artifact):
    """Keeps the record beside the timings, or in the store."""

    name, title = "inputs", "record of the tests' inputs"
    stored_versions = 10

    def takes(self, results: Results) -> bool:
        return results.gives_timings and any(TRACES.name in a.attachments for a in results.finals)

    def refresh(
        self, old: Kept | None, groups: Sequence[Results], tables: Mapping[str, TimingTable]
    ) -> Refreshed:
        with collector_paused():
            records = dict(_read(old).configs)
            for results in groups:
                earlier = records.get(config := results.group.config)
                new = _Joining(results).record(earlier)
                # A run of a few files must not take the place of one of them all.
                is_narrower = earlier and earlier.selection != new.selection
                if not (earlier and is_narrower and _count(new) < _count(earlier)):
                    records[config] = new
            records = {x: each for x, each in records.items() if x in tables or not tables}
            tests = plural(sum(map(_count, records.values())), "test")
            return Refreshed.of(
                without_defaults(Records(records)), VERSION, f"the inputs of {tests}"
            )


def load_record(settings: Settings) -> Record | None:
    """Return the record of the settings' config, if there is one."""
    with collector_paused():
        return _read(RecordOfInputs().load(settings)).configs.get(settings.config)


def _read(kept: Kept | None) -> Records:
    records = kept.read(Records, VERSION, _FIX) if kept else Records()
    if kept and not all(map(_is_whole, records.configs.values())):
        raise GpushardError(f"{kept.source} is damaged: it lacks entries that it refers to. {_FIX}")
    return records


def _is_whole(record: Record) -> bool:
    """Return whether each place in a record is that of an entry."""
    last_numbers = {trace.rpartition(" ")[2] for trace in record.traces}

    def has_units(path: str, lists: Iterable[str]) -> bool:
        places = {"-1", *map(str, range(len(record.modules[path].units)))}
        return places.issuperset(" ".join(lists).split())

    return (
        all(max(x.values(), default=-1) < len(record.traces) for x in record.tests.values())
        and not last_numbers.difference([""], record.reads, *record.code.values())
        and record.code.keys() <= record.modules.keys()
        and all(has_units(path, each.values()) for path, each in record.code.items())
        and all(
            {x.within for x in module.units} <= {"", *(x.digest for x in module.units)}
            for module in record.modules.values()
        )
    )


def _count(record: Record) -> int:
    return sum(map(len, record.tests.values()))


class _Joining:
    """Makes the record of one run. The source comes from the merge's own checkout."""

    def __init__(self, results: Results) -> None:
        self._results = results
        attempts = [each for each in results.every_attempt if each.attachments]
        self._news = [each for attempt in attempts for each in SURROUNDINGS.of(attempt)]
        self._traces: defaultdict[str, list[Trace]] = defaultdict(list)
        self._own: dict[int, str] = {}
        for attempt in attempts:
            for trace in TRACES.of(attempt):
                self._own[id(attempt)] = trace.name
                if any(trace[1:]):
                    self._traces[trace.name].append(trace)
        self._files = {p: d for shard in results.shards for p, d in shard.files_read.items()}
        digests = {path: digest for each in self._news for path, digest in each.digests.items()}
        self._modules: dict[str, Module] = {}
        self._spans: dict[str, Spans] = {}
        for path, digest in sorted(digests.items()):
            self._modules[path], self._spans[path] = _outline_of(results.root / path, path, digest)
        self._units_at: dict[tuple[str, int], list[int]] = {}
        self._parts: dict[_Part, int] = {}
        self._parts_of: dict[str, set[int]] = {}

    def record(self, earlier: Record | None) -> Record:
        flaky = {key: left - 1 for key, left in (earlier.flaky if earlier else {}).items() if left}
        failed = {each.key for each in self._results.every_attempt if each.failed}
        tests: defaultdict[str, dict[str, int]] = defaultdict(dict)
        traces: dict[str, int] = {}
        others: dict[str, str] = {}
        for attempt in self._results.finals:
            file, name = split_key(attempt.key)
            if attempt.passed and attempt.key in failed:
                flaky[attempt.key] = _FLAKY_FOR
            if doubt := self._doubt(attempt, is_twin=name in tests[file]):
                others[attempt.key] = doubt
                tests[file].pop(name, None)
            elif attempt.key not in others:
                parts = self._places_of(self._own[id(attempt)])
                tests[file][name] = traces.setdefault(_joined(parts), len(traces))
        keys = {join_key(file, name) for file in tests for name in tests[file]} | others.keys()
        reads = {read for each in self._traces.values() for trace in each for read in trace.reads}
        reads.update(read for each in self._news for read in each.readers)
        everywhere = {read for each in self._news for read in each.everywhere}
        everywhere.update(self._unattributed(reads))
        reads |= everywhere
        spread = Spread(modules := self._annotated_modules(), {}, {})  # That may add parts.
        code: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for part, number in self._parts.items():
            if part.units:
                code[part.file][str(number)] = _joined(part.units)
        receipts = [run for shard in self._results.shards for run in shard.runs]
        variables = {each.removeprefix(VARIABLE) for each in reads if each.startswith(VARIABLE)}
        return Record(
            receipts[-1].header.origin.commit,
            self._results.group.selection,
            machine_of(receipts, variables),
            agreed([each.inputs.tree if each.inputs else {} for each in receipts]),
            {path: digest for path, digest in self._files.items() if FILE + path in reads},
            tuple(sorted(everywhere)),
            {path: spread.with_uses(path) for path in modules},
            code,
            {str(number): part.reads for part, number in self._parts.items() if part.reads},
            tuple(traces),
            {file: names for file, names in tests.items() if names},
            others,
            {key: left for key, left in flaky.items() if key in keys},
        )

    def _doubt(self, attempt: Attempt, *, is_twin: bool) -> str:
        if attempt.outcome != "passed":
            return attempt.outcome
        is_traced = self._own.get(id(attempt)) in self._traces and self._news
        return "" if is_traced and not is_twin else "untraced"

    def _unattributed(self, reads: set[str]) -> Iterator[str]:
        """Yield the reads of the receipts that no trace has, such as those of native modules."""
        for path in self._files.keys() - self._modules.keys():
            is_config = path.endswith((".ini", ".toml", ".cfg"))  # It counts among the options.
            if FILE + path not in reads and not is_config:
                yield FILE + path

    def _places_of(self, name: str) -> set[int]:
        """Return the parts of a trace, with those of its fixtures."""
        if name not in self._parts_of:
            places = self._parts_of[name] = set()
            for trace in self._traces.get(name, ()):
                ran = (*self._units_in(trace.code), *self._units_in(trace.in_imports))
                parts = [_Part(path, units) for path, units in ran]
                parts += [_Part(reads=trace.reads)] if trace.reads else []
                places.update(self._parts.setdefault(each, len(self._parts)) for each in parts)
                places.update(*map(self._places_of, trace.fixtures))
        return self._parts_of[name]

    def _units_in(self, code: Code) -> Iterator[tuple[str, tuple[int, ...]]]:
        for path, lines in code.items():
            if path in self._modules:  # Otherwise the run has written it.
                yield path, tuple(sorted({at for line in lines for at in self._at(path, line)}))

    def _at(self, path: str, line: int) -> list[int]:
        """Return the function that has a line, or else the innermost statements that do."""
        if (path, line) not in self._units_at:
            units, spans = self._modules[path].units, self._spans[path]
            found = [at for at, (first, last) in enumerate(spans) if first <= abs(line) <= last]
            functions = [at for at in found if units[at].is_function]
            statements = [at for at in found if not units[at].is_function]
            statements = [at for at in statements if units[at].within] or statements
            found = functions if functions and line > 0 else statements
            self._units_at[path, line] = found if found and line != WHOLE_MODULE else [-1]
        return self._units_at[path, line]

    def _occasions(self) -> defaultdict[tuple[str, int], int]:
        """Return the bits of the test files in which each unit has run. Some files share a bit."""
        bits: dict[str, int] = {}
        of_parts: defaultdict[int, int] = defaultdict(int)
        for attempt in self._results.finals:
            bit = bits.setdefault(split_key(attempt.key)[0], 2 << len(bits) % _OCCASIONS)
            for place in self._places_of(self._own.get(id(attempt), "")):
                of_parts[place] |= bit
        occasions: defaultdict[tuple[str, int], int] = defaultdict(int)
        for part, place in self._parts.items():
            for at in part.units:
                occasions[part.file, at] |= of_parts[place]
        return occasions

    def _annotated_modules(self) -> dict[str, Module]:
        """Return the outlines with what each unit has done in this run."""
        traces = [each for some in self._traces.values() for each in some]
        in_imports = [each.in_imports for each in traces]
        lazy = {
            path
            for code in (*in_imports, *(each.code for each in traces))
            for path, lines in code.items()
            if WHOLE_MODULE in lines
        }
        early = set(self._places_in([*in_imports, *(each.early for each in self._news)]))
        in_tests = set(self._places_in(each.code for each in traces))
        occasions = self._occasions()
        reads: defaultdict[tuple[str, int], set[str]] = defaultdict(set)
        names = defaultdict(set)
        for news in self._news:
            for read, code in news.readers.items():
                for place in self._places_in([code]):
                    reads[place].add(read)
            for name, path in news.modules.items():
                names[path].add(name)
        unwatched = {path for each in self._news for path in each.unwatched}
        tops = {name.partition(".")[0] for each in names.values() for name in each}
        resolver = Names(self._modules)

        def annotated(path: str, at: int, unit: Unit) -> Unit:
            own = reads.get((path, at), set())
            # Otherwise the code may have done more than the tracer has seen.
            is_seen = path not in unwatched and INSPECTED not in own | reads.get((path, -1), set())
            unit = _with_imports(unit, own, are_all=is_seen and resolver.is_importlib(path, unit))
            is_early = path in unwatched or (path, at) in early
            return _without_foreign_text(unit, tops)._replace(
                hides="" if is_seen and unit.hides == "itself-if-idle" else unit.hides,
                ran=_RAN[is_early, (path, at) in in_tests],
                occasions=f"{occasions[path, at] | (is_early or not unit.is_function):x}",
                reads=tuple(sorted(x for x in own if not x.startswith((INSPECTED, MODULE)))),
            )

        return {
            path: module._replace(
                units=tuple(annotated(path, *each) for each in enumerate(module.units)),
                names=tuple(sorted(names[path])),
                is_lazy=path in lazy,
            )
            for path, module in self._modules.items()
        }

    def _places_in(self, codes: Iterable[Code]) -> Iterator[tuple[str, int]]:
        for code in codes:
            yield from ((path, at) for path, units in self._units_in(code) for at in units)


def _outline_of(file: Path, path: str, digest: str) -> tuple[Module, Spans]:
    """Return the outline of a file as it ran. The merge may lack one that the build has made."""
    if content_digest(file) == digest:
        with suppress(OSError, ValueError):
            return outline(file.read_bytes(), path, digest)
    return opaque(digest), [(1, 1 << 30)]


def _with_imports(unit: Unit, reads: set[str], *, are_all: bool) -> Unit:
    """Add the modules that a unit has imported by name. If that is all, it may mean no others."""
    loads, unknown = set(unit.loads.split()), {IMPORTS_BY_NAME, USES_BY_NAME}
    signs = "@" if loads & unknown == {IMPORTS_BY_NAME} else "@="
    modules = (each.removeprefix(MODULE) for each in reads if each.startswith(MODULE))
    loads.update(sign + name for name in modules for sign in signs)
    return unit._replace(loads=" ".join(sorted(loads - unknown if are_all else loads)))


def _without_foreign_text(unit: Unit, tops: set[str]) -> Unit:
    """Drop the strings that only look like names, since a store may be public."""
    if "=" not in unit.loads:
        return unit
    chains = unit.loads.split()
    kept = (x for x in chains if x[0] != "=" or x[1:].partition(".")[0] in {*tops, "<root>"})
    return unit._replace(loads=" ".join(kept))


def _joined(places: Iterable[int]) -> str:
    return " ".join(map(str, sorted(places)))
