"""Name the modules that ``preload = "auto"`` may import in a warm parent."""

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
"""In the order of their imports. ``tests/runner/test_vouched.py`` compares each with a fresh one.

A package does not vouch for its submodules: some of torch's read the command line, or start CUDA.
"""
