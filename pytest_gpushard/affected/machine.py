"""Describe what a run finds around its checkout: Python, packages, GPUs, options and variables."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_gpushard.model import EVERY_VARIABLE, Inputs, Receipt
from pytest_gpushard.receipts.inputs import always_read, differing, digest_of
from pytest_gpushard.support.ci_env import describes_the_job

_DISAGREED = "?"
"""The digest of what differed between the shards. Nothing equals it."""
_NAMES_GPUS = ("_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
"""Such variables differ between runners. The number and model of the GPUs count in their place."""
_FACTS = {
    "options": "pytest's options or gpushard's settings have changed",
    "python": "Python has changed",
    "platform": "the platform has changed",
    "gpus": "the model or the number of the GPUs has changed",
}


class Machine(NamedTuple):
    """Holds digests of a run's surroundings."""

    facts: Mapping[str, str]
    packages: Mapping[str, str]
    variables: Mapping[str, str]
    """Those that count, and under ``EVERY_VARIABLE`` a digest of all."""

    @classmethod
    def of(cls, inputs: Inputs, device: str, platform: str) -> "Machine":
        """Return the machine of one run, with all its variables."""
        facts = inputs.options, inputs.python, platform, f"{inputs.gpus} {device}"
        variables = {
            name: digest
            for name, digest in inputs.variables.items()
            if not name.endswith(_NAMES_GPUS)
        }
        lasting = sorted(each for each in variables.items() if not describes_the_job(each[0]))
        variables[EVERY_VARIABLE] = digest_of(lasting)
        return cls(dict(zip(_FACTS, facts, strict=True)), inputs.packages, variables)

    def differences(self, now: "Machine") -> Iterator[str]:
        """Yield each difference that bears on every test."""
        yield from (_FACTS[name] for name in differing(self.facts, now.facts) if name in _FACTS)
        for name in differing(self.packages, now.packages):
            yield f"the package {name} has changed"
        for name in differing(self.variables, now.variables):
            if always_read(name, self.packages):
                yield f"the variable {name} has changed"


def machine_of(receipts: Sequence[Receipt], read: Collection[str]) -> Machine:
    """Return what the shards of a run had in common, with only the variables that count."""
    machines = [
        Machine.of(each.inputs or Inputs(), each.header.device, each.header.platform)
        for each in receipts
    ]
    facts, packages, variables = map(agreed, zip(*machines, strict=True))
    counted = {x: each for x, each in variables.items() if x in read or always_read(x, packages)}
    return Machine(facts, packages, counted)


def agreed(digests: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Return the shards' digests by name. Where they differ, give one that nothing can have."""
    first, *others = digests
    odd = {name for each in others for name in differing(first, each)}
    return {**first, **dict.fromkeys(odd, _DISAGREED)}
