"""Layers, calibration and the training loop that encoders, heads and binarizers share."""
