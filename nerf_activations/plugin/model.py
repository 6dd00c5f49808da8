"""The one nerfstudio model behind every method."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from nerfstudio.cameras.cameras import Cameras
from nerfstudio.cameras.rays import RayBundle
from nerfstudio.data.scene_box import OrientedBox
from nerfstudio.model_components import renderers
from nerfstudio.models.base_model import Model
from nerfstudio.utils import colormaps
from torch import Tensor, nn

from nerf_activations.analysis.metrics import score_images
from nerf_activations.analysis.perceptual import lpips
from nerf_activations.analysis.smoothness import lipschitz_bound
from nerf_activations.networks.backend import choose_kernels
from nerf_activations.networks.bkan import BKANLayer
from nerf_activations.networks.optimiser import Group
from nerf_activations.plugin.callers import requested_outputs
from nerf_activations.plugin.hash_grid import HashGrid, check_available
from nerf_activations.plugin.rays import is_central, lenses, local_directions
from nerf_activations.plugin.samplers import HierarchicalSampler, OccupancySampler, ProposalSampler, Rendering, Sampler
from nerf_activations.plugin.viewer import SceneView
from nerf_activations.rendering import subpixels
from nerf_activations.rendering.compositing import accumulate
from nerf_activations.rendering.field import RadianceField
from nerf_activations.rendering.marching import Budget, Rays

if TYPE_CHECKING:
    from nerf_activations.plugin.model_config import ActivationModelConfig
    from nerf_activations.plugin.scene import Scene

ON_REQUEST = {"normals": 3, "lipschitz": 1}
"""Outputs that cost more than the picture does, and their channels."""
_SAMPLES_PER_CHUNK = 1 << 19
_MARCHED_AT_ONCE = Budget(1 << 23)
"""The most samples that are marched at a time outside training."""
_SPLIT_FROM = 0.8
"""The share of training that reads pixels at their centres alone, which covers four times as many."""


class ActivationModel(Model):
    """Takes rays in the user's coordinates. Inside, the scene's box is centred and its longest side is 2."""

    config: ActivationModelConfig
    box: Tensor
    background: Tensor
    home: Tensor
    """The position of a training camera, the direction that is up, and a point that the camera looks at."""

    def populate_modules(self) -> None:
        config = self.config
        assert config.hash_implementation is not None
        if config.encoding == "hash" or config.sampler == "proposal":
            check_available(config.hash_implementation)
        self.field = self._new_field()
        self.sampler: Sampler
        if config.sampler == "hierarchical":
            self.sampler = HierarchicalSampler(self._new_field())
        elif config.sampler == "proposal":
            self.sampler = ProposalSampler(config.hash_implementation)
        else:
            self.sampler = OccupancySampler(config.kernels, config.softness_loss)
        self.register_buffer("box", torch.tensor([[-1.0] * 3, [1.0] * 3]))
        self.register_buffer("home", torch.eye(3))
        self.register_buffer("background", torch.ones(3), persistent=False)
        self.has_alpha = False
        """Whether the images say how opaque each ray is."""
        self.budget: Budget | None = None
        self.rays_in_training = 1
        """Rays in each pixel of the present training step."""
        self.footprint = 0.0
        """The typical width of a training pixel at the middle of the box."""
        self.view = SceneView(self._home_view)

    def _new_field(self) -> RadianceField:
        config, hash_grid = self.config, None
        if config.encoding == "hash":
            assert config.num_frequencies is not None and config.hash_implementation is not None
            hash_grid = HashGrid(4 << config.num_frequencies, config.hash_log2_size, config.hash_implementation)
        return RadianceField(config, hash_grid, self.kwargs.get("extent", (1, 1, 1)))

    def place(self, scene: Scene, poses: Tensor) -> None:
        """Fit a new model to the training data."""
        self.box.copy_(scene.box)
        up = nn.functional.normalize(poses[:, :, 1].mean(0), dim=0)
        # Of the cameras, start from one that looks down at about 25°.
        pose = poses[(poses[:, :, 2] @ up - 0.42).abs().argmin()]
        self.home.copy_(torch.stack([pose[:, 3], up, pose[:, 3] - pose[:, 2] / float(self.scale)]))
        if isinstance(self.sampler, OccupancySampler):
            assert self.config.grid_resolution is not None
            self.sampler.grid.fit(scene.box, self.config.grid_resolution, scene.silhouettes)
        elif isinstance(self.sampler, HierarchicalSampler):
            self.sampler.half_size.copy_((self.box[1] - self.box[0]) / 2 * self.scale)

    @property
    def scale(self) -> Tensor:
        """The field's lengths over the user's."""
        return 2 / (self.box[1] - self.box[0]).max()

    @property
    def pixel_rays(self) -> int:
        return self.config.pixel_rays or 1

    def _home_view(self) -> tuple[Tensor, Tensor, Tensor, float | None]:
        if isinstance(self.sampler, ProposalSampler):
            return self.home[2], self.home[0], self.home[1], None
        return self.box.mean(0), self.home[0], self.home[1], float((self.box[1] - self.box[0]).norm() / 2)

    def groups(self) -> list[Group]:
        return self.field.groups() + self.sampler.groups()

    def get_param_groups(self) -> dict[str, list[nn.Parameter]]:
        return {"fields": list(self.parameters())}

    def advance(self, step: int, progress: float, samples: int) -> bool:
        """Get ready for a training step of so many samples. Returns whether any buffer changed."""
        self.field.advance(progress)
        self.rays_in_training = self.pixel_rays if progress >= _SPLIT_FROM else 1
        return self.sampler.advance(self.field, step, progress, samples)

    def extend_grids(self, progress: float) -> bool:
        """Grow the B-KAN layers, if the time has come. Returns whether parameters were replaced."""
        nodes = self.config.extend_to_nodes
        if nodes is None or progress < self.config.extend_at:
            return False
        small = [layer for layer in self.modules() if isinstance(layer, BKANLayer) and layer.num_nodes < nodes]
        for layer in small:
            layer.extend_grid(nodes)
        return bool(small)

    def render(self, bundle: RayBundle) -> Rendering:
        """Pixels of the data."""
        if self.training:
            return self._render(bundle, self.rays_in_training, self.budget)
        return self._render(bundle, self.pixel_rays)

    def _render(self, bundle: RayBundle, per_pixel: int, budget: Budget | None = None) -> Rendering:
        scale, count = self.scale, len(bundle)
        rays = Rays(
            (bundle.origins.float() - self.box.mean(0)) * scale,
            bundle.directions.float(),
            scale.new_zeros(count) if bundle.nears is None else bundle.nears[:, 0].float() * scale,
            scale.new_full((count,), 1e10) if bundle.fars is None else bundle.fars[:, 0].float() * scale,
        )
        if per_pixel > 1:
            rays = subpixels.split(rays, subpixels.pixel_widths(bundle.pixel_area), self.home[1])
        return self.sampler(self.field, rays, budget, self.config.gradient_share)

    def errors(self, sums: Tensor, rgba: Tensor) -> tuple[Tensor, Tensor]:
        """Each pixel's squared error as it is scored, and its loss, which also counts any known opacity."""
        truth = rgba[: len(sums)] / 255
        colour, opacity = sums[:, :3] - truth[:, :3] * truth[:, 3:], sums[:, 3:4] - truth[:, 3:]
        scored = (colour - opacity * self.background).square().mean(1)
        return scored, scored + self.config.opacity_loss * opacity[:, 0].square() if self.has_alpha else scored

    def get_loss_dict(self, outputs: Any, batch: Any, metrics_dict: Any = None) -> dict[str, Tensor]:
        """`outputs` is a `Rendering`. Each pixel's errors go into `metrics_dict`."""
        valid = outputs.counted(batch["valid"])
        # The draw favours large errors. Weighting undoes a part of that, and leaves the rest as emphasis.
        weights = valid * batch["chances"][: len(valid)] ** -0.25
        weights = weights / weights.sum().clamp(min=1e-12)
        scored, loss = self.errors(outputs.sums, batch["rgba"])
        if metrics_dict is not None:
            metrics_dict.update(scored=scored.detach(), loss=loss.detach() * valid)
        losses = {"rgb_loss": loss @ weights, **outputs.losses}
        if outputs.coarse_sums is not None:
            losses["rgb_loss_coarse"] = self.errors(outputs.coarse_sums, batch["rgba"])[1] @ weights
        return losses

    def get_outputs(self, ray_bundle: RayBundle) -> dict[str, Any]:  # type: ignore[override]
        """Exporters call the model directly, and want normals, and the depth of one ray."""
        return self._outputs(self._render(ray_bundle, 1), ray_bundle.origins, () if self.training else ["normals"])

    def _outputs(self, rendering: Rendering, origins: Tensor, extras: Iterable[str]) -> dict[str, Tensor]:
        colour, opacity, distance = rendering.sums.split([3, 1, 1], dim=1)
        override = renderers.BACKGROUND_COLOR_OVERRIDE
        # A ray that meets nothing ends behind the box, where the viewer and TSDF fusion expect it.
        far = (origins[: len(colour)] - self.box.mean(0)).norm(dim=1, keepdim=True) + (self.box[1] - self.box[0]).norm()
        outputs = {
            "rgb": (colour + (1 - opacity) * (self.background if override is None else override)).clamp(0, 1),
            "accumulation": opacity,
            "depth": torch.where(opacity > 0.5, distance / opacity.clamp(min=0.5) / self.scale, far),
        }
        if "normals" in extras:
            outputs["normals"] = nn.functional.normalize(_blend(rendering, self.field.normals), dim=1) / 2 + 0.5
        if "lipschitz" in extras:
            bound = _blend(rendering, lambda points: lipschitz_bound(self.field.hidden_states, points)[:, None])
            outputs["lipschitz"] = bound * self.scale
        return outputs

    @torch.no_grad()
    def get_outputs_for_camera(self, camera: Cameras, obb_box: OrientedBox | None = None) -> dict[str, Tensor]:
        lens = lenses(camera)[0]
        if obb_box is not None or not is_central(lens):
            return super().get_outputs_for_camera(camera, obb_box)
        pose = camera.camera_to_worlds.reshape(-1, 3, 4)[0].float().to(self.device)
        local, areas = local_directions(lens, self.device).split(3, dim=1)
        directions = nn.functional.normalize(local @ pose[:, :3].T, dim=1)
        bundle = RayBundle(pose[:, 3].expand_as(directions), directions, areas)
        return self._image((int(lens[1]), int(lens[0])), camera.device, bundle)

    @torch.no_grad()
    def get_outputs_for_camera_ray_bundle(self, camera_ray_bundle: RayBundle) -> dict[str, Tensor]:
        return self._image(camera_ray_bundle.shape, camera_ray_bundle.origins.device, camera_ray_bundle.flatten())

    def _rays_needed(self, bundle: RayBundle) -> int:
        """One ray will do for a pixel that is no more than a quarter of a training pixel, or nearly."""
        distance = (bundle.origins[0].to(self.device) - self.box.mean(0)).norm()
        footprint = float(subpixels.pixel_widths(bundle.pixel_area.max())) * float(distance)
        return self.pixel_rays if footprint > 0.55 * self.footprint else 1

    def _image(self, shape: Iterable[int], device: torch.device | str, bundle: RayBundle) -> dict[str, Tensor]:
        requested = [*requested_outputs(), *self.view.shown_outputs()]
        extras = {name.removeprefix("raw-") for name in requested}
        per_pixel = self._rays_needed(bundle)
        parts = [self._outputs(part, origins, extras) for part, origins in self.in_chunks(bundle, per_pixel)]
        outputs = {key: torch.cat([part[key] for part in parts]).view(*shape, -1).to(device) for key in parts[0]}
        if "lipschitz" in outputs and "raw-lipschitz" not in requested:  # colour maps take [0, 1]
            outputs["lipschitz"] /= outputs["lipschitz"].max().clamp(min=1e-12)
        if self.view.is_open:  # the viewer lists the outputs that it is given
            for name, channels in ON_REQUEST.items():
                outputs.setdefault(name, outputs["rgb"].new_zeros(1).expand(*shape, channels))
        return outputs

    def in_chunks(self, bundle: RayBundle, per_pixel: int) -> Iterator[tuple[Rendering, Tensor]]:
        """Render as many pixels at a time as memory allows. Each chunk comes with the origins from its first on."""
        rays, done = self.config.eval_num_rays_per_chunk, 0
        lean = isinstance(self.sampler, OccupancySampler) and choose_kernels(self.config.kernels, self.box) == "triton"
        if not lean:  # the others hold every step of every ray, or run best within the cache
            rays = min(rays, _SAMPLES_PER_CHUNK // self.sampler.samples_per_ray)
        while done < len(bundle):
            chunk = bundle[done : done + max(1, rays // per_pixel)].to(self.device)
            rendering = self._render(chunk, per_pixel, _MARCHED_AT_ONCE)
            done += len(rendering.sums)
            yield rendering, chunk.origins

    def get_rgba_image(self, outputs: dict[str, Tensor], output_name: str = "rgb") -> Tensor:
        """The colour without the background, and the opacity."""
        colour, opacity = outputs[output_name], outputs["accumulation"]
        own = (colour - (1 - opacity) * self.background.to(colour)) / opacity.clamp(min=1e-3)
        return torch.cat([own.clamp(0, 1), opacity], dim=-1)

    def get_image_metrics_and_images(
        self, outputs: dict[str, Tensor], batch: dict[str, Tensor]
    ) -> tuple[dict[str, float], dict[str, Tensor]]:
        image, truth = outputs["rgb"], batch["image"].to(outputs["rgb"])
        metrics = score_images(image, truth)
        if (distance := lpips(image, truth)) is not None:
            metrics["lpips"] = distance
        opacity = outputs["accumulation"]
        depth = colormaps.apply_depth_colormap(outputs["depth"], accumulation=opacity)
        return metrics, {
            "img": torch.cat([truth, image], dim=1),
            "accumulation": opacity.expand_as(image),
            "depth": depth,
        }


def _blend(rendering: Rendering, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Σ w f(position) over each pixel, evaluating `function` only at the samples that count."""
    (visible,) = (rendering.weights > 0.01).nonzero(as_tuple=True)
    values = torch.cat([function(chunk) for chunk in rendering.samples.positions[visible].split(1 << 14)])
    spread = values.new_zeros(len(rendering.weights), values.shape[1]).index_copy(0, visible, values)
    return subpixels.merge(accumulate(rendering.weights, spread, rendering.samples), rendering.per_pixel)
