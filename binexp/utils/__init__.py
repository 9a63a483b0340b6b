"""General-purpose functions that do not import torch."""
