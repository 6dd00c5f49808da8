"""Volume rendering of a radiance field. Needs torch, not nerfstudio."""
