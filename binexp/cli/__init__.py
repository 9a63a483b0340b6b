"""The command line: each command parses its flags, calls the library and prints the result.

Commands import torch, numpy and the ledger inside their functions, so that `--help` starts fast.
"""
