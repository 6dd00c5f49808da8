"""Triton kernels, used with `kernels="triton"`. Each has a plain torch twin one folder up."""
