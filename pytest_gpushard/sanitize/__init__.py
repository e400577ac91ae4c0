"""Implement the mode ``sanitize``, which runs the tests under compute-sanitizer."""
