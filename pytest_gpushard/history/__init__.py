"""Keep the attempts of merged receipts in one SQLite file, the history."""

from pytest_gpushard.history.store import History, open_history, record_explanation

__all__ = ["History", "open_history", "record_explanation"]
