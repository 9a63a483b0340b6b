"""Dataset loading: file readers, type inference, splits and feature preprocessing."""
