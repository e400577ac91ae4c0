"""Time kernels, and compare them with their baselines."""
