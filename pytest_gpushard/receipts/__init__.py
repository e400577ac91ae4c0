"""Read and write receipts. A receipt is the append-only JSON Lines record of one pytest run."""

from pytest_gpushard.receipts.format import (
    ReceiptWriter,
    find_receipts,
    read_receipt,
    receipts_at_hand,
)

__all__ = ["ReceiptWriter", "find_receipts", "read_receipt", "receipts_at_hand"]
