"""The ledger: the SQLite database of run results. This package contains all of binexp's SQL."""
