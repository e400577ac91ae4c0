"""List what we know of particular libraries, so that the runner need name none."""

VOUCHED = (
    "numpy",
    "torch",
    "triton",
    "torch._dynamo",
    "torch.distributed.tensor",
    "transformers",
    "transformers.configuration_utils",
    "transformers.tokenization_utils_base",
    "transformers.modeling_utils",
    "transformers.processing_utils",
    "transformers.generation.utils",
)
"""The modules that ``preload = "auto"`` may import in a warm parent, in the order of their imports.

``tests/runner/test_vouched.py`` compares each with a fresh one. A package does not vouch for its
submodules: some of torch's read the command line, or start CUDA.
"""

COMPILERS = frozenset({"torch", "triton", "jax", "numba", "cupy"})
"""The programs that these start read only the variables that always count."""

ONLY_RELEASE = (
    *("_pytest", "execnet", "multiprocessing", "socket", "subprocess"),
    *("joblib", "regex", "torch", "triton"),
)
"""The finalisers of their classes release what the end of the process releases too."""
