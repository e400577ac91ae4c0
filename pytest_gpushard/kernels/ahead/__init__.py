"""Record which kernels the tests compile, and compile them again before the tests need them.

A ``Recipe`` travels from a test to its receipt, into the ``kernel_list``, and on to the ``pool``,
which compiles it in other processes. Only the ``triton_*`` modules know what is in a recipe.
The field names here are keys of the stored receipt.
"""

from dataclasses import dataclass

from pytest_gpushard.model import Attachment


@dataclass(frozen=True, order=True)
class Recipe:
    """Says how to compile one kernel again. It names the source, and holds none of it."""

    module: str
    name: str
    """The function's qualified name."""
    target: str
    """The GPU's architecture, such as ``sm90`` or ``gfx942``."""
    details: str
    """The specialization, as JSON that only the compiler's own code reads."""


@dataclass(frozen=True)
class Compilation:
    """Records that a test needed a kernel, or waited for a launcher to be built."""

    kernel: str = ""
    """A digest that tells kernels apart. It is empty for a launcher."""
    seconds: float = 0.0
    cached: bool = False
    recipe: Recipe | None = None
    """It is given only the first time that a process needs the kernel."""
    obstacle: str = ""
    """Why the kernel can have no recipe."""


COMPILATIONS = Attachment("compilations", Compilation)
"""The kernels that a test needed, if ``compile-ahead`` was on."""
