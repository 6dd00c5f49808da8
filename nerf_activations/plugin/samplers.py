"""Three ways to place samples on rays, with one interface. All work in the field's coordinates."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from nerfstudio.cameras.rays import RayBundle, RaySamples
from nerfstudio.field_components.spatial_distortions import SceneContraction
from nerfstudio.fields.density_fields import HashMLPDensityField
from nerfstudio.model_components.losses import distortion_loss, interlevel_loss
from nerfstudio.model_components.ray_samplers import PDFSampler, ProposalNetworkSampler, UniformSampler
from torch import Tensor, nn

from nerf_activations.networks.backend import Kernels, choose_kernels
from nerf_activations.networks.optimiser import Group
from nerf_activations.plugin.hash_grid import Implementation
from nerf_activations.rendering import compositing
from nerf_activations.rendering.field import RadianceField
from nerf_activations.rendering.marching import Budget, Rays, Samples, clip_to_box
from nerf_activations.rendering.occupancy import OccupancyGrid
from nerf_activations.rendering.subpixels import merge


@dataclass
class Rendering:
    """The result for the leading pixels of a batch: all of them, unless a sample budget ran out."""

    sums: Tensor
    """As `compositing.composite`, with a row for each pixel."""
    weights: Tensor
    samples: Samples
    per_pixel: int
    """Rays in each pixel."""
    coarse_sums: Tensor | None = None
    losses: dict[str, Tensor] = field(default_factory=dict)

    @property
    def num_rays(self) -> Tensor | int:
        kept = self.samples.kept
        return self.per_pixel * (len(self.sums) if kept is None else kept.sum().clamp(min=1))

    def counted(self, valid: Tensor) -> Tensor:
        """From a weight for each pixel of the batch, one for each row of `sums`: 0 where it was not rendered."""
        return valid[: len(self.sums)] if self.samples.kept is None else valid * self.samples.kept


class Sampler(nn.Module):
    """Renders rays through a field."""

    samples_per_ray = 32
    """About how many samples a ray takes, for sizing batches."""

    def forward(self, radiance: RadianceField, rays: Rays, budget: Budget | None, share: float) -> Rendering:
        """`budget` limits the samples; the backward pass visits `share` of them."""
        raise NotImplementedError

    def advance(self, radiance: RadianceField, step: int, progress: float, budget: int) -> bool:
        """Get ready for a training step. Returns whether any buffer changed."""
        return False

    def groups(self) -> list[Group]:
        return []


class OccupancySampler(Sampler):
    """Even steps through the parts of an occupancy grid that a ray can see."""

    log_ceiling: Tensor

    def __init__(self, kernels: Kernels, softness: float) -> None:
        super().__init__()
        self.grid, self.kernels, self.softness = OccupancyGrid(kernels), kernels, softness
        self.register_buffer("log_ceiling", torch.tensor(math.inf), persistent=False)

    def advance(self, radiance: RadianceField, step: int, progress: float, budget: int) -> bool:
        # A surface that turns opaque in the wrong place hides what would correct it. So density is held under a
        # ceiling, which rises from an optical depth of 0.45 a cell to one of 9.
        self.log_ceiling.fill_(math.log(0.45 * 20**progress / self.grid.spacing))
        return self.grid.advance(radiance.log_density, step, progress, budget)

    def forward(self, radiance: RadianceField, rays: Rays, budget: Budget | None, share: float) -> Rendering:
        firsts = rays.nears[:: rays.per_pixel, None]
        shifts = torch.rand_like(firsts) if self.training else torch.full_like(firsts, 0.5)
        # A pixel's rays fill each other's gaps.
        offsets = (shifts + torch.arange(rays.per_pixel, device=shifts.device)) / rays.per_pixel
        samples = self.grid.march(rays, offsets.flatten(), budget)
        density, colour = radiance(samples.positions, samples.directions, share)
        composite = compositing.implementation(choose_kernels(self.kernels, density))
        sums, weights = composite(density * self.grid.marching[0], colour, samples)
        rendering = Rendering(merge(sums, rays.per_pixel), weights, samples, rays.per_pixel)
        if self.training and self.softness:
            excess = (density.log() - self.log_ceiling).relu()
            if samples.kept is not None:
                excess = excess * samples.real
            rendering.losses["softness_loss"] = excess @ excess * (self.softness / rendering.num_rays)
        return rendering


class HierarchicalSampler(Sampler):
    """NeRF's protocol: 64 stratified samples for a coarse field, then those and 128 more for the fine one."""

    samples_per_ray = 64 + 192
    half_size: Tensor

    def __init__(self, coarse: RadianceField) -> None:
        super().__init__()
        self.coarse, self.uniform, self.pdf = coarse, UniformSampler(64), PDFSampler(128)
        self.register_buffer("half_size", torch.ones(3))

    def forward(self, radiance: RadianceField, rays: Rays, budget: Budget | None, share: float) -> Rendering:
        enter, leave = clip_to_box(rays, self.half_size)
        hit = enter < leave
        bundle = _bundle(rays, torch.where(hit, enter, 0), torch.where(hit, leave, 0))
        first = self.uniform(bundle)
        coarse, weights = self._render(self.coarse, first, share)
        fine, _ = self._render(radiance, self.pdf(bundle, first, weights), share)
        fine.coarse_sums = coarse.sums
        return fine

    @staticmethod
    def _render(radiance: RadianceField, placed: RaySamples, share: float) -> tuple[Rendering, Tensor]:
        samples = _packed(placed)
        samples.positions.clamp_(-1, 1)  # rays that miss the box have their samples, of no length, at the camera
        return _composite(placed, samples, *radiance(samples.positions, samples.directions, share))

    def groups(self) -> list[Group]:
        return self.coarse.groups()


class ProposalSampler(Sampler):
    """nerfacto's protocol for unbounded scenes: contracted space, and a small hash field that proposes samples."""

    samples_per_ray = 20

    def __init__(self, implementation: Implementation) -> None:
        super().__init__()
        self.contract = SceneContraction(order=float("inf"))
        self.proposal = HashMLPDensityField(
            torch.zeros(2, 3), hidden_dim=16, spatial_distortion=self.contract, num_levels=4, max_res=128,
            log2_hashmap_size=16, implementation=implementation,
        )  # fmt: skip
        self.sampler = ProposalNetworkSampler(
            (40,), self.samples_per_ray, 1, single_jitter=True, update_sched=lambda step: min(step / 200, 3)
        )

    def advance(self, radiance: RadianceField, step: int, progress: float, budget: int) -> bool:
        # The sampler counts steps since its last update outside its state dict; this makes that a function of `step`.
        self.sampler._step, self.sampler._steps_since_update = step, 4 * (step % min(1 + step // 200, 4) == 0)
        self.sampler.set_anneal(min(1.0, 0.1 + 20 * progress))
        return False

    def forward(self, radiance: RadianceField, rays: Rays, budget: Budget | None, share: float) -> Rendering:
        if not self.training:
            self.sampler.set_anneal(1.0)
        nears = rays.nears.clamp(0.2, 1000)
        bundle = _bundle(rays, nears, torch.maximum(rays.fars.clamp(max=1000), nears))
        chosen, weights, levels = self.sampler(bundle, density_fns=[self.proposal.density_fn])
        samples = _packed(chosen)
        samples.positions = self.contract(samples.positions) / 2
        density, colour = radiance(samples.positions, samples.directions, share)
        # Space near a camera is crowded with its samples alone, and would fill with floaters: it learns more slowly
        # (Philip and Deschaintre), and the first fog is thinner, so that rays reach the scene.
        trust = samples.distances.square().clamp(max=1)
        density, colour = density.detach().lerp(density, trust), colour.detach().lerp(colour, trust[:, None])
        rendering, final = _composite(chosen, samples, 0.3 * density, colour)
        if self.training:
            weights, levels = [*weights, final], [*levels, chosen]
            rendering.losses["interlevel_loss"] = interlevel_loss(weights, levels)
            rendering.losses["distortion_loss"] = 0.002 * distortion_loss(weights, levels)
        return rendering

    def groups(self) -> list[Group]:
        return [Group([tensor for tensor in self.proposal.parameters() if tensor.numel()], 1.0)]


def _bundle(rays: Rays, nears: Tensor, fars: Tensor) -> RayBundle:
    nears, fars = nears[:, None], fars[:, None]
    return RayBundle(rays.origins, rays.directions, torch.ones_like(nears), nears=nears, fars=fars)


def _packed(placed: RaySamples) -> Samples:
    """nerfstudio's (ray, sample) grid, end to end."""
    frustums, (num_rays, count) = placed.frustums, placed.shape
    return Samples(
        frustums.get_positions().reshape(-1, 3),
        frustums.directions.reshape(-1, 3),
        ((frustums.starts + frustums.ends) / 2).flatten(),
        torch.arange(num_rays + 1, device=frustums.starts.device) * count,
    )


def _composite(placed: RaySamples, samples: Samples, density: Tensor, colour: Tensor) -> tuple[Rendering, Tensor]:
    """Also returns the weights in nerfstudio's shape, with their gradient."""
    weights = placed.get_weights(density.view(*placed.shape, 1))
    sums = (weights * compositing.sample_values(colour, samples).view(*placed.shape, -1)).sum(1)
    return Rendering(sums, weights.detach().flatten(), samples, 1), weights
