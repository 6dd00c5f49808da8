"""The built-in studies; this folder is installed as `nerf_activations.configs`."""
