"""The flags under --pipeline.model."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from nerfstudio.models.base_model import ModelConfig
from tyro.conf import Suppress

from nerf_activations.errors import UserError
from nerf_activations.networks.settings import BKAN, MAX_NODES
from nerf_activations.plugin.hash_grid import Implementation, best_implementation
from nerf_activations.plugin.model import ActivationModel
from nerf_activations.rendering.field import FieldSettings

LATER_SETTINGS = {"head_layers": 1, "direction_noise": 0.0, "pixel_rays": 1}
"""How a run was trained if its format lacks one of these. Format 2 brought the first two, and format 3 the last."""


@dataclass
class ActivationModelConfig(FieldSettings, ModelConfig):
    """The field and how it is sampled. A value of None follows the activation, the data or the device."""

    _target: type = field(default_factory=lambda: ActivationModel)
    sampler: Literal["auto", "occupancy", "hierarchical", "proposal"] = "auto"
    """auto: occupancy for an object with alpha or on a flat colour, proposal for a scene that fills the frame.
    hierarchical is the paper's 64 + 128 samples, with a second, coarse field."""
    grid_resolution: int | None = None
    """Cells along the longest side of the occupancy grid; by default about as fine as the images."""
    samples_per_step: int | None = None
    """Samples in a training step, at the middle of training. On a CPU the default grows with a budget in seconds."""
    batch_growth: float = 4.0
    """How many times larger the last step is than the first."""
    gradient_share: float = 0.25
    """The share of samples that the backward pass visits, drawn by the size of their gradient."""
    pixel_rays: Literal[1, 4] | None = None
    """Rays that are averaged in a pixel, in renders and in the last fifth of training. By default 4 with the occupancy
    sampler if the scene is at most 400 pixels across."""
    opacity_loss: float = 0.1
    """The weight of the squared error in opacity, for images with alpha."""
    softness_loss: float = 3e-4
    """The weight of a penalty that keeps surfaces soft early in training, with the occupancy sampler."""
    cuda_graphs: bool = False
    """Train with fixed shapes, and replay each step as a CUDA graph. Not measured on a GPU yet."""
    extend_to_nodes: int | None = None
    """Grow B-KAN's grids to this many nodes part-way through training."""
    extend_at: float = 0.3
    """When to do so, as a share of training."""
    hash_log2_size: int = 17
    """Entries in each level of the hash encoding, as a power of two."""
    hash_implementation: Implementation | None = None
    """By default tinycudann where it imports, else nerfstudio's torch code."""
    eval_num_rays_per_chunk: int = 1 << 20
    """Most rays that are rendered at a time."""
    enable_collider: Suppress[bool] = False
    collider_params: Suppress[dict[str, float] | None] = None
    loss_coefficients: Suppress[dict[str, float]] = field(default_factory=dict)
    prompt: Suppress[str | None] = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs as `config.yml` is read."""
        self.__dict__.update(LATER_SETTINGS | state)

    def resolve_model(self, device_type: str, seconds: float | None = None) -> None:
        """Check every value, and fill in all that do not follow the data. `seconds` is the budget, if it is in time."""
        self.resolve_field()
        self.hash_implementation = self.hash_implementation or best_implementation(device_type)
        samples = (1 << 14 if device_type == "cpu" else 1 << 16) * (4 if self.sampler == "hierarchical" else 1)
        if seconds and device_type == "cpu":  # a long run gains more from larger steps than from more of them
            cost = max(1, self.num_layers * self.width**2 / (4 * 128**2))
            samples = round(samples / 1024 * min(max(math.sqrt(seconds / 15 / cost), 1), 6)) * 1024
        self.fill("samples_per_step", samples, 64, 1 << 24)
        self.fill("batch_growth", None, 1, 64)
        self.fill("gradient_share", None, 0.01, 1)
        self.fill("opacity_loss", None, 0)
        self.fill("softness_loss", None, 0)
        self.fill("extend_at", None, 0, 1)
        self.fill("hash_log2_size", None, 8, 24)
        self.fill("eval_num_rays_per_chunk", None, 1)
        if self.grid_resolution is not None:
            self.fill("grid_resolution", None, 4, 512)
        if self.pixel_rays not in (None, 1, 4):
            raise UserError(f"pixel-rays must be 1 or 4, not {self.pixel_rays}")
        if self.extend_to_nodes is not None:
            self.fill("extend_to_nodes", None, self.num_nodes + 1, MAX_NODES)
            if BKAN not in (self.activation, self.head_activation):
                raise UserError("extend-to-nodes is for B-KAN; this field is an MLP")
