"""Spell the commands that reports suggest for a test that has failed."""

import os
import shlex
from itertools import chain

from pytest_gpushard.keys import join_key, split_key
from pytest_gpushard.model import DEFAULT_CONFIG, Group, Receipt
from pytest_gpushard.support.secrets import MASK


def rerun_command(receipt: Receipt, key: str) -> str:
    """Return the shell command that runs one test as its job did, from that job's folder."""
    header, group = receipt.header, receipt.header.group
    if MASK in key.partition("[")[2]:  # pytest does not know the masked id.
        key = key.partition("[")[0]
    if header.root != header.cwd:
        file, name = split_key(key)
        key = join_key(os.path.relpath(os.path.join(header.root, file), header.cwd), name)
    # pytest would read a leading "-" as an option, and "@" as a file of arguments.
    words = ["pytest", f"./{key}" if key.startswith(("-", "@")) else key]
    if group.config != DEFAULT_CONFIG:
        words.append(f"--gpushard-config={group.config}")
    if group.mode != Group().mode:
        words.append(f"--gpushard-mode={group.mode}")
    # This turns the plugin on, and keeps the receipt out of the next merge and the history.
    words.append("--gpushard-dir=.gpushard/alone")
    return shlex.join(chain(words, *header.options))


def replay_command(receipt: Receipt, key: str) -> str:
    """Return the shell command that runs a test after those that its worker had run."""
    name = os.path.relpath(receipt.source)
    words = ["pytest", f"--gpushard-replay={name}", f"--gpushard-replay-until={key}"]
    return shlex.join(chain(words, *receipt.header.options))


def bisect_command(key: str, receipt: str = "") -> str:
    """Return the shell command that finds why a test failed. ``receipt`` is a path."""
    arguments = [key, receipt] if receipt else [key]
    if any(each.startswith("-") for each in arguments):
        arguments.insert(0, "--")
    return shlex.join(["gpushard", "bisect", *arguments])
