"""Everything that a feature may add to a merge: lines in the reports, and data to keep.

A test's process attaches values to the attempt, and they reach the merge in the receipt.
``merge/features.py`` lists the features, and ``tests/plugin/example_feature.py`` is a whole one.
"""

import gzip
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from pytest_gpushard.decode import encode
from pytest_gpushard.model import Attempt, Group, Shard, TimingTable
from pytest_gpushard.settings import Settings
from pytest_gpushard.store.access import Store, open_store
from pytest_gpushard.store.index import Index
from pytest_gpushard.support.ci_env import ci_run, commit_time
from pytest_gpushard.support.files import decode, locked, read_stored, read_text, replacing
from pytest_gpushard.timings.update import target_path

T = TypeVar("T")

_MAX_BYTES = 256 << 20


class Results(Protocol):
    """What the merge has found of one group of shards."""

    @property
    def group(self) -> Group:
        """The config, mode and selection that the shards share."""

    @property
    def shards(self) -> Sequence[Shard]:
        """Their receipts."""

    @property
    def root(self) -> Path:
        """The rootdir in the merge's own checkout."""

    @property
    def unaffected(self) -> Sequence[str]:
        """The tests that ``select`` has left out."""

    @property
    def unaffected_since(self) -> str:
        """The commit at which those have passed."""

    @property
    def finals(self) -> Sequence[Attempt]:
        """The attempt that is the verdict on each test."""

    @property
    def attempts_by_shard(self) -> Mapping[int, Sequence[Attempt]]:
        """Each shard's attempts, with the retries that came before the verdicts."""

    @property
    def every_attempt(self) -> Iterable[Attempt]:
        """Those, and the attempts of the earlier runs that a resumed shard builds on."""

    @property
    def gives_timings(self) -> bool:
        """Whether every test of the suite ran, and as in a normal run."""

    @property
    def new_leaks(self) -> Collection[str]:
        """The tests that leaked for the first time. Only ``summary`` and ``data`` are told."""

    def lists_all_tests_of(self, file: str) -> bool:
        """Return whether a test of this file that has no verdict here no longer exists."""


class Kept(NamedTuple):
    """Holds the JSON that earlier merges have kept."""

    text: str
    source: object
    """Its file, for messages."""

    def read(self, kind: type[T], version: int, fix: str) -> T:
        """Return it as a ``kind``. Refuse it if it is damaged, or newer than ``version``."""
        return read_stored(kind, self.text, self.source, version, fix)

    def is_same_as(self, data: bytes) -> bool:
        """Return whether a refresh has changed nothing, so that nothing need be written."""
        return self.text.encode() == data


class Refreshed(NamedTuple):
    """Holds an artifact's next content."""

    data: bytes
    summary: str
    """A few words for the user, such as ``3 kernels of 2 tests``."""

    @classmethod
    def of(cls, document: object, version: int, summary: str) -> "Refreshed":
        """Take a document that ``Kept.read`` can read. The same content gives the same bytes."""
        data = encode(document) | {"version": version}
        return cls(json.dumps(data, separators=(",", ":"), sort_keys=True).encode(), summary)


class Artifact:
    """A JSON document that a feature keeps from run to run.

    ``merge --update-timings`` keeps it beside the timings, as ``gpushard-NAME.json.gz``.
    ``merge --push`` keeps it in the store, but only on the default branch. A store may be public.
    """

    name: str
    """Lower-case letters only."""
    title: str
    """What messages call it."""
    stored_versions = 1
    """With more, the shards of a CI run all load the same one, whatever is pushed meanwhile."""

    def __init_subclass__(cls) -> None:
        # The name becomes a key of the store's index, and a part of a file's name there.
        if not re.fullmatch("[a-z]+", cls.name) or cls.name in Index.__dataclass_fields__:
            raise ValueError(f"an artifact cannot have the name {cls.name!r}")

    def takes(self, results: Results) -> bool:
        """Return whether a complete group, of whatever mode, has anything to record.

        Complete means that its selected tests all ran. It may have selected only a few.
        """
        raise NotImplementedError

    def refresh(
        self, old: Kept | None, groups: Sequence[Results], tables: Mapping[str, TimingTable]
    ) -> Refreshed:
        """Return the document with the groups recorded that it takes.

        ``tables`` has each config's timings, which tell which tests still exist.
        """
        raise NotImplementedError

    def load(self, settings: Settings) -> Kept | None:
        """Return the newest document, or the one on which this run's shards agree."""
        if settings.store and not settings.timings:
            must_agree = (
                self.stored_versions > 1 and settings.needs_agreement and ci_run(os.environ)
            )
            made = commit_time(settings.root, os.environ) if must_agree else None
            with open_store(settings) as store:
                if stored := self.in_store(store, made):
                    return stored
        return self._in_file(settings)

    def in_store(self, store: Store, commit_time: float | None = None) -> Kept | None:
        """Return the newest document that a store holds, or that for a commit of this date."""
        if not (file := store.index.artifact_for(self.name, commit_time)):
            return None
        (data,) = store.read([file])
        source = f"{file} in the store {store.name}"
        return Kept(decode(data, source), source)

    def path(self, settings: Settings) -> Path:
        """Return the file beside the timings."""
        return target_path(settings).with_name(f"gpushard-{self.name}.json.gz")

    def update_file(
        self, settings: Settings, groups: Sequence[Results], tables: Mapping[str, TimingTable]
    ) -> str:
        """Record the groups in the file, under a lock, and return the summary."""
        with locked(settings.state_dir / "timings.lock"):
            old = self._in_file(settings)
            new = self.refresh(old, groups, tables)
            if not (old and old.is_same_as(new.data)):
                with replacing(self.path(settings)) as file:
                    file.write(gzip.compress(new.data, mtime=0))
        return new.summary

    def _in_file(self, settings: Settings) -> Kept | None:
        path = self.path(settings)
        return Kept(read_text(path, limit=_MAX_BYTES), path) if path.exists() else None


class MergeFeature:
    """A feature's part in a merge. Each method is called for every group, of whatever mode."""

    artifact: Artifact | None = None

    def lines(self, results: Results) -> Iterable[str]:
        """Return plain text for the terminal, the step summary and the HTML report."""
        return ()

    def summary(self, results: Results) -> Iterable[str]:
        """Return plain text that only the terminal shows, just above the verdict."""
        return ()

    def data(self, results: Results) -> Mapping[str, Any]:
        """Return the keys to add to the group in the output of ``--json``."""
        return {}
