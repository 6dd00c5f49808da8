"""Place samples along rays, where a lattice of cached density says that they can be seen."""

from __future__ import annotations

import functools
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
    per_pixel: int = 1
    """So many consecutive rays belong to one pixel."""


@dataclass
class Samples:
    """The samples of many rays, end to end, each ray's from near to far."""

    positions: Tensor
    directions: Tensor
    distances: Tensor
    starts: Tensor
    """Ray r has samples `starts[r]` up to `starts[r + 1]`."""
    kept: Tensor | None = None
    """Under a fixed budget, the pixels that fit it. The others have no samples, and padding follows the last one."""

    @functools.cached_property
    def ray_indices(self) -> Tensor:
        """The ray of each sample. Padding counts as the last ray's."""
        places = torch.arange(len(self.distances), device=self.starts.device)
        return torch.searchsorted(self.starts[1:-1], places, right=True)

    @functools.cached_property
    def real(self) -> Tensor:
        """Which samples are not padding."""
        return torch.arange(len(self.distances), device=self.starts.device) < self.starts[-1]


@dataclass(frozen=True)
class Budget:
    """A limit on the samples of a batch. As many leading pixels as fit it are marched."""

    samples: int
    fixed: bool = False
    """Give exactly that many samples, and every ray, so that no shape depends on the data. See `Samples.kept`."""


@dataclass
class Lattice:
    """Log-density at the points of a regular lattice that is centred on the origin."""

    log_density: Tensor
    spacing: float
    settings: Tensor
    """The distance between samples; the interpolated log-density below which they are left out; and the cached optical
    depth at which a ray stops. A tensor, so that a CUDA graph sees them change."""

    @property
    def half_size(self) -> list[float]:
        return [(count - 1) * self.spacing / 2 for count in self.log_density.shape]

    @property
    def corner(self) -> Tensor:
        """`half_size`, on the lattice's device."""
        return _constant(tuple(self.half_size), self.log_density.device)

    @functools.cached_property
    def most_steps(self) -> int:
        """Enough steps for any ray, rounded up so that the number seldom changes."""
        return 32 * math.ceil(2 * math.hypot(*self.half_size) / float(self.settings[0]) / 32)


@functools.cache
def _constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Kept for good, since a CUDA graph may hold its address."""
    return torch.tensor(values, device=device)


def clip_to_box(rays: Rays, half_size: Tensor) -> tuple[Tensor, Tensor]:
    """Where each ray enters and leaves a box around the origin; the first is the larger if it misses."""
    directions = torch.where(rays.directions.abs() < 1e-12, 1e-12, rays.directions)
    middle, half = -rays.origins / directions, half_size / directions.abs()
    return torch.maximum((middle - half).amax(-1), rays.nears), torch.minimum((middle + half).amin(-1), rays.fars)


def allot(counts: Tensor, budget: Budget | None, per_pixel: int) -> tuple[Tensor, Tensor | None, int]:
    """`starts`, `kept` and the number of samples, for rays that want `counts` samples each."""
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    if budget and budget.fixed:
        fits = (ends := starts[::per_pixel]) <= budget.samples
        return torch.minimum(starts, (ends * fits).max()), fits[1:], budget.samples
    if budget:  # at least one pixel
        pixels = (int(torch.searchsorted(starts, budget.samples, right=True)) - 1) // per_pixel
        starts = starts[: max(1, pixels) * per_pixel + 1]
    return starts, None, int(starts[-1])


def march(lattice: Lattice, rays: Rays, offsets: Tensor, budget: Budget | None = None) -> Samples:
    """Sample k of a ray lies k + offset steps past its entry to the box. Rays past the budget are dropped."""
    (enter, leave), (step, threshold, opaque) = clip_to_box(rays, lattice.corner), lattice.settings
    distances = enter[:, None] + (torch.arange(lattice.most_steps, device=enter.device) + offsets[:, None]) * step
    positions = rays.origins[:, None] + distances[..., None] * rays.directions[:, None]
    places = (positions / lattice.corner).flip(-1)[None, None]
    cached = torch.nn.functional.grid_sample(
        lattice.log_density[None, None], places, padding_mode="border", align_corners=True
    )[0, 0, 0]
    keep = (distances < leave[:, None]) & (cached > threshold)
    depth = torch.where(keep, cached.exp() * step, 0).cumsum(1)
    keep[:, 1:] &= depth[:, :-1] < opaque
    starts, kept, total = allot(keep.sum(1), budget, rays.per_pixel)
    counted = keep.flatten().cumsum(0)
    chosen = torch.searchsorted(counted[:-1], torch.arange(total, device=counted.device), right=True)
    spread = positions.flatten(0, 1)[chosen], rays.directions[chosen // lattice.most_steps], distances.flatten()[chosen]
    samples = Samples(*spread, starts, kept)
    if kept is not None:  # padding lies at the origin, where any field is defined
        samples.positions *= samples.real[:, None]
    return samples
