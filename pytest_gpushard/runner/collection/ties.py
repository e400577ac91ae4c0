"""Find the tests that must run together, and keep them together when files are reordered.

They are bound by ``--dist loadfile`` or ``loadscope``, by ``xdist_group`` marks, by
pytest-dependency, or by being the cells of one notebook.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter

import pytest

from pytest_gpushard.keys import Globs, class_of, function_of, join_key, scopes_around
from pytest_gpushard.runner.api import Run
from pytest_gpushard.support.ties import DEPENDS_ON, connected
from pytest_gpushard.work import CollectedTest, priority_of, ties_of

BINDING_MARKS = ("xdist_group", "dependency")
"""The marks that can bind a test to tests of other files, so that every shard must see it."""


class BoundTests:
    """The groups, files and classes of one collection that must not be cut."""

    def __init__(self, run: Run, items: Sequence[pytest.Item]) -> None:
        self._run = run
        self._together = Globs(run.settings.together)
        self.groups: dict[pytest.Item, list[str]] = defaultdict(list)
        """The names of each test's groups. A group may span files."""
        self.whole_files = {
            run.locate(item)[0] for item in _firsts(items) if item.path.suffix == ".ipynb"
        }
        for item in _marked(items, "xdist_group"):
            for mark in item.iter_markers("xdist_group"):
                name = mark.args[0] if mark.args else mark.kwargs.get("name", "default")
                self.groups[item].append(f"xdist_group {name}")
        # A test may also name its dependencies as it runs, so the file is never cut.
        self.whole_files |= {run.locate(item)[0] for item in _marked(items, "dependency")}
        if self.whole_files:
            self._add_dependencies(items)

        self.scopes = {(file, "") for file in self.whole_files}
        """Files, as ``(file, "")``, and classes that stay on one shard."""
        # A worker's own option has been reset to "no".
        dist = self._dist = getattr(run.config.known_args_namespace, "dist", "no")
        if dist in ("loadfile", "loadscope"):
            for file, name in map(run.locate, _firsts(items)):
                self.scopes.add((file, class_of(name) if dist == "loadscope" else ""))

    def leaders(
        self, items: Sequence[pytest.Item], uncut: Mapping[str, set[str]]
    ) -> dict[int, CollectedTest]:
        """Return, by place in ``items``, the scope whose shard each bound test follows.

        All shards find the same leaders, since each has the items of every file with a group.
        """
        if not uncut and not self.groups:
            return {}
        together = self._together
        ties: dict[int, list[Hashable]] = {}
        homes = {}
        for place, item in enumerate(items):
            file, name = self._run.locate(item)
            around = scopes_around(function_of(name)) if file in uncut else ()
            scopes = [scope for scope in around if scope in uncut[file]]
            own: list[Hashable] = [("scope", file, scope) for scope in scopes]
            own += (("group", group) for group in self.groups.get(item, ()))
            if unit := together.unit_of(join_key(file, name)):
                own.append(("together", unit))
            if own:
                ties[place] = own
                homes[place] = CollectedTest(file, scopes[-1] if scopes else function_of(name))
        leaders: dict[int, CollectedTest] = {}
        for members in connected(ties):
            # The plan itself keeps what `together` names on one shard.
            if any(items[p] in self.groups or homes[p].file in uncut for p in members):
                leaders |= dict.fromkeys(members, min(homes[place] for place in members))
        return leaders

    def units(
        self, items: Sequence[pytest.Item], has_hidden_values: Callable[[pytest.Item], object]
    ) -> list[list[pytest.Item]]:
        """Return the tests in units, none of which may be divided between two runs.

        A function whose ids do not show its values is one unit: in the next process, ``case0`` may
        stand for another value.
        """
        run, together = self._run, self._together
        hidden = {function_of(run.key(item)) for item in items if has_hidden_values(item)}
        ties = {}
        for place, item in enumerate(items):
            file = run.locate(item)[0]
            groups = [*self.groups.get(item, ()), *self.whole_files & {file}]
            ties[place] = ties_of(run.key(item), groups, self._dist, together, hidden)
        return [[items[place] for place in members] for members in connected(ties)]

    def is_tied(self, item: pytest.Item) -> bool:
        """Return whether the suite itself says that a test needs others."""
        file, together = self._run.locate(item)[0], self._together
        is_named = bool(together and together.unit_of(self._run.key(item)))
        return item in self.groups or file in self.whole_files or is_named

    def _add_dependencies(self, items: Sequence[pytest.Item]) -> None:
        """Put each test that others depend on in one group with them."""
        offered: dict[pytest.Item, set[str]] = {}
        needed: set[str] = set()
        for item in items:
            file, name = self._run.locate(item)
            if file not in self.whole_files or not (mark := item.get_closest_marker("dependency")):
                continue
            where = "" if _spans_files(mark) else file
            needs = [f"{where}{DEPENDS_ON}{each}" for each in mark.kwargs.get("depends") or ()]
            needed.update(needs)
            alias = mark.kwargs.get("name")
            self.groups[item] += [*needs, f"{DEPENDS_ON}{alias or join_key(file, name)}"]
            labels = (alias or name, alias or name.partition("::")[2])
            offered[item] = {f"{file}{DEPENDS_ON}{label}" for label in labels}
        for item, names in offered.items():
            self.groups[item] += sorted(names & needed)
        # With `automark_dependency`, a test that others need has no mark of its own.
        for item in items:
            if item not in offered and (group := DEPENDS_ON + self._run.key(item)) in needed:
                self.groups[item].append(group)


def refers_to_other_files(items: Sequence[pytest.Item]) -> bool:
    """Return whether a mark of pytest-dependency or pytest-order may name a test in any file."""

    def marks(name: str) -> Iterator[pytest.Mark]:
        return (mark for item in _marked(items, name) for mark in item.iter_markers(name))

    return any(map(_spans_files, marks("dependency"))) or any(
        "before" in mark.kwargs or "after" in mark.kwargs for mark in marks("order")
    )


def _spans_files(dependency: pytest.Mark) -> bool:
    return dependency.kwargs.get("scope") in ("session", "package")


def _firsts(items: Sequence[pytest.Item]) -> Iterator[pytest.Item]:
    """Yield a test of each file and class: the first of each stretch."""
    return (next(stretch) for _, stretch in groupby(items, attrgetter("parent")))


def _marked(items: Sequence[pytest.Item], name: str) -> list[pytest.Item]:
    """Return the tests with a mark. It is much quicker than asking each test."""
    parents = {
        id(item.parent)
        for item in _firsts(items)
        if item.parent and item.parent.get_closest_marker(name)
    }
    return [
        item
        for item in items
        if (parents and id(item.parent) in parents)
        or (item.own_markers and any(mark.name == name for mark in item.own_markers))
    ]


def sort_by_priority(run: Run, items: list[pytest.Item], bound: BoundTests) -> dict[str, int]:
    """Sort the items within each phase, and return the priorities that are not 0.

    The sort is stable, so tests of equal priority keep the order that pytest and other plugins
    gave them. No test passes one with pytest-order's mark, which may refer to any other test.
    """
    if not (priorities := _priorities(run, items, bound)):
        return {}
    ranks = {}
    stretch = 0
    for item in items:
        is_fixed = item.get_closest_marker("order") is not None
        stretch += is_fixed  # A marked test is a stretch of its own.
        ranks[item] = (run.phase_of(item), stretch, -priority_of(run.key(item), priorities))
        stretch += is_fixed
    items.sort(key=ranks.__getitem__)
    return priorities


def _priorities(run: Run, items: Sequence[pytest.Item], bound: BoundTests) -> dict[str, int]:
    """Score each test or file. Those that are bound share their highest score, and keep order."""
    if score_of := run.seams.test_priorities:
        units = ((unit, max(map(score_of, unit))) for unit in bound.units(items, lambda _: False))
        return {run.key(item): highest for unit, highest in units if highest for item in unit}
    if not run.seams.priorities:
        return {}
    groups: dict[str, set[Hashable]] = {}
    for item in items:
        groups.setdefault(run.locate(item)[0], set()).update(bound.groups.get(item, ()))
    files = list(groups)
    priorities: dict[str, int] = {}
    for places in connected(dict(enumerate(groups.values()))):
        joined = [files[place] for place in places]
        if highest := max(sum(score(file) for score in run.seams.priorities) for file in joined):
            priorities |= dict.fromkeys(joined, highest)
    return priorities
