"""Fused CPU kernels, compiled by Numba. Each has a plain torch twin one folder up."""
