"""Triton kernels, each with a plain torch twin one folder up; and CUDA graphs and streams."""
