"""Work with Triton's kernels: ``ahead`` compiles them early, and ``diff`` compares them."""
