"""Receipts: one append-only JSON Lines file for each pytest run."""

from pytest_gpushard.receipts.reading import find_receipts, read_receipt
from pytest_gpushard.receipts.writing import ReceiptWriter

__all__ = ["ReceiptWriter", "find_receipts", "read_receipt"]
