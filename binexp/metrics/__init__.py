"""Metrics of predictions, retrieval and codes, and the statistics of a dataset."""
