"""Place samples along rays, where a lattice of cached density says that they can be seen."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Rays:
    """Rays with unit directions, and the stretch of each that may be sampled."""

    origins: Tensor
    directions: Tensor
    nears: Tensor
    fars: Tensor


@dataclass
class Samples:
    """The samples of many rays, end to end, each ray's from near to far."""

    positions: Tensor
    directions: Tensor
    distances: Tensor
    starts: Tensor
    """Ray r has samples `starts[r]` up to `starts[r + 1]`."""

    @property
    def ray_indices(self) -> Tensor:
        return torch.repeat_interleave(self.starts.diff(), output_size=len(self.distances))


@dataclass
class Lattice:
    """Log-density at the points of a regular lattice that is centred on the origin."""

    log_density: Tensor
    spacing: float
    step: float
    """Distance between samples."""
    threshold: float
    """Samples whose interpolated log-density is lower are left out."""
    opaque: float
    """A ray stops at this cached optical depth."""

    @property
    def half_size(self) -> list[float]:
        return [(count - 1) * self.spacing / 2 for count in self.log_density.shape]


def clip_to_box(rays: Rays, half_size: Tensor) -> tuple[Tensor, Tensor]:
    """Where each ray enters and leaves a box around the origin; the first is the larger if it misses."""
    directions = torch.where(rays.directions.abs() < 1e-12, 1e-12, rays.directions)
    middle, half = -rays.origins / directions, half_size / directions.abs()
    return torch.maximum((middle - half).amax(-1), rays.nears), torch.minimum((middle + half).amin(-1), rays.fars)


def whole_rays(counts: Tensor, budget: int | None) -> Tensor:
    """`starts` for as many leading rays as fit the budget, and at least one."""
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    return starts if budget is None else starts[: max(2, int(torch.searchsorted(starts, budget, right=True)))]


def march(lattice: Lattice, rays: Rays, offsets: Tensor, budget: int | None = None) -> Samples:
    """Sample k of a ray lies k + offset steps past its entry to the box. Rays past the budget are dropped."""
    half_size = rays.origins.new_tensor(lattice.half_size)
    enter, leave = clip_to_box(rays, half_size)
    steps = torch.arange(math.ceil(2 * math.hypot(*lattice.half_size) / lattice.step), device=enter.device)
    distances = enter[:, None] + (steps + offsets[:, None]) * lattice.step
    positions = rays.origins[:, None] + distances[..., None] * rays.directions[:, None]
    places = (positions / half_size).flip(-1)[None, None]
    cached = torch.nn.functional.grid_sample(
        lattice.log_density[None, None], places, padding_mode="border", align_corners=True
    )[0, 0, 0]
    keep = (distances < leave[:, None]) & (cached > lattice.threshold)
    depth = torch.where(keep, cached.exp() * lattice.step, 0).cumsum(1)
    keep[:, 1:] &= depth[:, :-1] < lattice.opaque
    starts = whole_rays(keep.sum(1), budget)
    ray, step = keep[: len(starts) - 1].nonzero(as_tuple=True)
    return Samples(positions[ray, step], rays.directions[ray], distances[ray, step], starts)
