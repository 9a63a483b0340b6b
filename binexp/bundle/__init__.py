"""Exported runs, which encode new rows and predict their outcomes without the ledger or data."""
