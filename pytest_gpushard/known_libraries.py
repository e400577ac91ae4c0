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
    "transformers.models.auto.auto_factory",
)
"""The modules that ``preload = "auto"`` may import in a warm parent, in the order of their imports.

``tests/runner/test_vouched.py`` compares each with a fresh one. A package does not vouch for its
submodules: some of torch's read the command line, or start CUDA.
"""

_OF_A_DRIVER = ("PyKernelArg", "ARG_CONSTEXPR", "ARG_KERNEL", "ARG_TUPLE")
SET_ON_FIRST_USE = {
    "torch.cuda": ("default_generators",),
    "torch.jit": ("trace", "trace_module"),
    "torch.jit._trace": ("trace", "trace_module"),
    "triton.backends.nvidia.driver": ("PyCUtensorMap", *_OF_A_DRIVER),
    "triton.backends.amd.driver": ("PyTDMDescriptor", *_OF_A_DRIVER),
}
"""By module, the names that a library rebinds when it first uses a GPU, or in ``torch.compile``.

No vouched import uses, keeps or rebinds any of them, which ``test_vouched.py`` checks. So it makes
no difference whether such an import comes before that first use or after it.
"""

SET_AS_CUDA_STARTS = {"CUDA_MODULE_LOADING": "LAZY"}
"""The variables that older releases of torch set for the driver, just before they start it."""

COMPILERS = frozenset({"torch", "triton", "jax", "numba", "cupy"})
"""The programs that these start read only the variables that always count."""

ONLY_RELEASE = (
    *("_pytest", "execnet", "multiprocessing", "socket", "subprocess"),
    *("joblib", "regex", "torch", "triton"),
)
"""The finalisers of their classes release what the end of the process releases too."""
