"""Numerical foundations: devices, memory, linear algebra, outcomes, outliers and serialization."""
