"""Heads: the linear models and MLPs that predict outcomes from codes or from float vectors."""
