"""Compiled kernels and their caches."""
