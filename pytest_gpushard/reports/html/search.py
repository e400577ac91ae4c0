"""Every test's verdict, as compact data for the page's script."""

from typing import TypedDict

from pytest_gpushard.reports.html.findings import NamedGroups


class SearchIndex(TypedDict):
    jobs: list[str]
    tests: list[tuple[str, str, float, int, str]]
    """Key, outcome, seconds, place in ``jobs`` and message. The slowest comes first."""


def search_index(groups: NamedGroups) -> SearchIndex:
    index = SearchIndex(jobs=[], tests=[])
    for name, group in groups:
        flaky = {flake.key for flake in group.flakes}
        for receipt in group.receipts:
            job = len(index["jobs"])
            index["jobs"].append(f"{name} shard {receipt.header.shard}".strip())
            for each in receipt.attempts:
                if each.final:
                    is_flaky = each.outcome == "passed" and each.key in flaky
                    outcome = "flaky" if is_flaky else each.outcome
                    row = (each.key, outcome, round(each.elapsed, 3), job, each.message)
                    index["tests"].append(row)
    index["tests"].sort(key=lambda row: -row[2])
    return index
