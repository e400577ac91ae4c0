"""Spell the commands that reports suggest for a test that has failed."""

import os
import shlex
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from pytest_gpushard.keys import join_key, split_key
from pytest_gpushard.model import DEFAULT_CONFIG, EXPLANATIONS, Attempt, Group, Receipt
from pytest_gpushard.support.secrets import MASK

_CONDITIONS = "conditions"
"""The name of the attachment that holds what a replay restores, such as generators' states."""


class Reproduction(NamedTuple):
    """Holds the shell commands that run a failed test again."""

    alone: str
    in_order: str = ""
    """Replays what came before the test. It is empty if the order cannot be the cause."""
    receipt: str = ""
    """The path of the receipt, if one of the commands reads it."""

    @property
    def command(self) -> str:
        """Return the command that reproduces the failure, for a report with room for only one."""
        return self.in_order or self.alone


def reproduction(receipt: Receipt, attempt: Attempt) -> Reproduction:
    """Return the commands that reproduce a failed attempt. Every report takes them from here."""
    path = receipt.source and os.path.relpath(receipt.source)
    restores = path if _CONDITIONS in attempt.attachments else ""
    alone = _alone_command(receipt, attempt.key, restores)
    if path and _may_depend_on_order(receipt, attempt):
        return Reproduction(alone, replay_command(path, attempt.key, receipt.header.options), path)
    return Reproduction(alone, receipt=restores)


def _may_depend_on_order(receipt: Receipt, attempt: Attempt) -> bool:
    is_file = not split_key(attempt.key)[1]
    if is_file or any(
        each.cause not in ("polluted", "unknown") for each in EXPLANATIONS.of(attempt)
    ):
        return False
    if len(receipt.files) > 1:  # The import of another file may be to blame.
        return True
    first = next((each for each in receipt.attempts if each.worker == attempt.worker), attempt)
    return first.key != attempt.key


def _alone_command(receipt: Receipt, key: str, replayed: str) -> str:
    """Return the command that runs one test as its job did, from that job's folder."""
    header, group = receipt.header, receipt.header.group
    if MASK in key.partition("[")[2]:  # pytest does not know the masked id.
        key = key.partition("[")[0]
    if header.root != header.cwd:
        file, name = split_key(key)
        key = join_key(os.path.relpath(os.path.join(header.root, file), header.cwd), name)
    # pytest would read a leading "-" as an option, and "@" as a file of arguments.
    words = ["pytest", f"./{key}" if key.startswith(("-", "@")) else key]
    if replayed:  # A replay takes the config and the mode from its receipt, and writes none.
        return shlex.join(chain(words, [f"--gpushard-replay={replayed}"], *header.options))
    if group.config != DEFAULT_CONFIG:
        words.append(f"--gpushard-config={group.config}")
    if group.mode != Group().mode:
        words.append(f"--gpushard-mode={group.mode}")
    # This turns the plugin on, and keeps the receipt out of the next merge and the history.
    words.append("--gpushard-dir=.gpushard/alone")
    return shlex.join(chain(words, *header.options))


def replay_command(path: str, key: str, options: Iterable[Iterable[str]] = ()) -> str:
    """Return the shell command that runs a test after those that its worker had run."""
    words = ["pytest", f"--gpushard-replay={path}", f"--gpushard-replay-until={key}"]
    return shlex.join(chain(words, *options))


def bisect_command(key: str, receipt: str = "") -> str:
    """Return the shell command that finds why a test failed. ``receipt`` is a path."""
    arguments = [key, receipt] if receipt else [key]
    if any(each.startswith("-") for each in arguments):
        arguments.insert(0, "--")
    return shlex.join(["gpushard", "bisect", *arguments])
