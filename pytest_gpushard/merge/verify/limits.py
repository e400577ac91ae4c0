"""Say what a group's receipts do not prove. These notes never fail a merge."""

from collections.abc import Iterator, Sequence

from pytest_gpushard.keys import join_key
from pytest_gpushard.merge.verify.groups import differing_flags
from pytest_gpushard.merge.verify.problems import name_shards
from pytest_gpushard.model import Group, Receipt
from pytest_gpushard.support.text import plural


def unproved(group: Group, receipts: Sequence[Receipt], unmatched: Sequence[str]) -> Iterator[str]:
    """Yield the notes that reports print after "Not proved:".

    ``unmatched`` are the functions whose parameter values the shards could not compare.
    """
    files = [file for receipt in receipts for file in receipt.files]
    left_out = {join_key(file.path, name) for file in files for name in file.left_out}
    if left_out:
        left_out -= {join_key(file.path, name) for file in files for name in file.owned}
    if group.partial:
        # With one shard, --lf does not even collect the files that had no failure.
        count = f" (at least {plural(len(left_out), 'test')})" if left_out else ""
        yield (
            f"the tests that --lf or --sw left out{count}. "
            "A partial run never replaces a full one of its shard."
        )
    elif left_out:
        yield f"{plural(len(left_out), 'test')} that a plugin removed after sharding."
    headers = [receipt.header for receipt in receipts]
    absent = set(range(1, group.num_shards + 1)) - {header.shard for header in headers}
    if absent and any(header.queued for header in headers):
        yield f"that nothing failed on {name_shards(absent)}, which left no receipt."
    if unmatched:
        yield (
            f"that each parameter value of {unmatched[0]} ran, since its values are random or "
            "look alike. Each id ran once."
        )
    differences = sorted(differing_flags(headers))
    for name in ("device", "platform"):
        if len({getattr(header, name) for header in headers}) > 1:
            differences.append(f"the {name}")
    packages = [set(each.inputs.packages.items()) for each in receipts if each.inputs]
    if packages and (odd := set.union(*packages) - set.intersection(*packages)):
        differences.append(f"the package {min(odd)[0]}")
    if differences:
        names = ", ".join(differences)
        yield f"that each test passes on each set-up, since the shards differ in {names}."
