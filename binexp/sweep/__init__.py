"""Planning and execution of sweeps: from a grid of options to runs recorded in the ledger."""
