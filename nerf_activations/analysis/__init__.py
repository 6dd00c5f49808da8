"""Metrics, signal fitting and the paper's analysis. Needs torch, not nerfstudio."""
