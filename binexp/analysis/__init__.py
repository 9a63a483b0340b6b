"""Statistics and code selection, computed from a ledger without torch."""
