"""Name the queue, so that the shards which must divide one suite share it, and no others do."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict

from pytest_gpushard.live_queue.server import Server
from pytest_gpushard.model import Header, TimingTable


def queue_name(
    server: Server, header: Header, timings: TimingTable, sources: Mapping[str, str]
) -> str:
    """Return the name for this run. ``sources`` are the digests of the project's files.

    The timings stand for the plan, whose own digest may depend on the collected tests. Those stay
    out of the name, so that a shard with other tests is noticed and refused.
    """
    origin = header.origin
    # Outside CI only the code tells one run from the next. In CI each job may generate files.
    code = [] if origin.run else sorted(sources.items())
    # A runner that has lost its GPU would drain the others' queue by skipping every test.
    machine = header.platform, bool(header.device)
    plan = {path: file.tests or file.totals for path, file in timings.files.items()}
    run = _digest([origin.run, origin.commit, code, asdict(header.group), machine, plan])
    # The second command of each job divides the suite anew, even if it is the same command.
    command = header.id if header.execution else _digest(header.options_without_seed)
    commands = server.enlist(f"{run}:commands:{header.shard}:{header.execution}", command)
    return f"{run}:{commands.index(command)}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
