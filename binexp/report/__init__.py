"""Tables, plots and the HTML report, built from a ledger without torch."""
