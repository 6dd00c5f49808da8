"""Activations, coordinate networks and their optimisers. Needs torch, not nerfstudio."""
