"""Activations and B-KAN layers for coordinate networks and radiance fields."""

from nerf_activations.networks.activations import Tuning, register_activation
from nerf_activations.networks.bkan import BKANLayer
from nerf_activations.networks.mlp import CoordinateMLP

__all__ = ["BKANLayer", "CoordinateMLP", "Tuning", "register_activation"]
