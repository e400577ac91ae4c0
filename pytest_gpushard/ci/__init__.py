"""The CI around a run: job matrices, step outputs, summaries and comments."""
