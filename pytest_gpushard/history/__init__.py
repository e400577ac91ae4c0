"""The history: every attempt of the receipts merged so far, in one SQLite file."""

from pytest_gpushard.history.store import History, open_history

__all__ = ["History", "open_history"]
