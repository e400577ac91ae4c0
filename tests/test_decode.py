"""Tests of the decoder that the readers of our JSON formats share."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

import pytest

from pytest_gpushard.decode import DecodeError, Range, Rule, decode_as


class Job(NamedTuple):
    workers: Annotated[int, Range(1, 8)]
    labels: tuple[str, ...] = ()
    name: Annotated[str, Rule(str.islower, "in lower case")] = "a"


class Workflow(NamedTuple):
    jobs: Mapping[str, Job]


def test_defaults_are_filled_in_and_unknown_keys_ignored():
    assert decode_as(Job, {"workers": 8, "later": 1}) == Job(8)


@pytest.mark.parametrize(
    ("job", "place", "problem"),
    [
        ({}, '"workers"', "is missing"),
        ({"workers": 9}, '"workers"', "must be a whole number from 1 to 8, not 9"),
        ({"workers": True}, '"workers"', "must be a whole number from 1 to 8, not True"),
        ({"workers": 1, "labels": ["a", 7]}, 'item 2 of "labels"', "must be text, not 7"),
        ({"workers": 1, "name": "A"}, '"name"', "must be in lower case, not 'A'"),
    ],
)
def test_an_error_gives_the_path_and_what_is_expected(job, place, problem):
    with pytest.raises(DecodeError) as caught:
        decode_as(Workflow, {"jobs": {"unit": job}})
    assert str(caught.value) == f"{place} of 'unit' of \"jobs\" {problem}"
