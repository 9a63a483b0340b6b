"""Bit-packed codes, and the SIMD kernels that compute them and multiply by them."""
