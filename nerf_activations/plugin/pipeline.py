"""Joins the data and the model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from nerfstudio.cameras.rays import RayBundle
from nerfstudio.pipelines.base_pipeline import Pipeline, VanillaPipeline, VanillaPipelineConfig
from torch import Tensor
from tyro.conf import Suppress

from nerf_activations.analysis.metrics import decibels
from nerf_activations.errors import UserError, one_line_errors
from nerf_activations.networks.activations import get_activation
from nerf_activations.networks.gpu.replay import waits_for_host
from nerf_activations.plugin import checkpoints, scene
from nerf_activations.plugin.datamanager import SceneDataManager, SceneDataManagerConfig
from nerf_activations.plugin.model import ActivationModel
from nerf_activations.plugin.model_config import ActivationModelConfig
from nerf_activations.rendering.hull import pixel_footprint
from nerf_activations.rendering.marching import Budget

_MAX_RAYS = 1 << 16
_STAGES = 8
"""With fixed shapes, the batch grows in this many leaps."""


@dataclass
class ActivationPipelineConfig(VanillaPipelineConfig):
    """The data and the model."""

    _target: type = field(default_factory=lambda: ActivationPipeline)
    datamanager: SceneDataManagerConfig = field(default_factory=SceneDataManagerConfig)
    model: ActivationModelConfig = field(default_factory=ActivationModelConfig)
    fresh: Suppress[bool] = False
    """Fit the model to the data, for a new run. Otherwise a checkpoint must follow."""


class ActivationPipeline(VanillaPipeline):
    """Loads a checkpoint whole or not at all.

    The model is not wrapped for DDP, which wants parameters that never change size: the trainer averages gradients.
    """

    config: ActivationPipelineConfig
    datamanager: SceneDataManager
    _model: ActivationModel

    def __init__(
        self,
        config: ActivationPipelineConfig,
        device: str,
        test_mode: Literal["test", "val", "inference"] = "val",
        world_size: int = 1,
        local_rank: int = 0,
        grad_scaler: object = None,
    ) -> None:
        Pipeline.__init__(self)
        self.config, self.test_mode, self.world_size = config, test_mode, world_size
        with one_line_errors():
            self.datamanager = data = config.datamanager.setup(
                device=device, test_mode=test_mode, world_size=world_size, local_rank=local_rank
            )
            if local_rank == 0:
                print(*data.dataparser.splits.notes, sep="\n", end="\n" * bool(data.dataparser.splits.notes))
            scene.choose_sampler(config.model, data)
            if self.fixed_shapes:
                self._check_fixed_shapes(torch.device(device))
            found = scene.measure(config.model, data) if config.fresh else None
            self._model = config.model.setup(
                scene_box=data.train_dataset.scene_box,
                num_train_data=len(data.train_dataset),
                **({"extent": found.extent} if found else {}),
            )
        self.model.background.copy_(torch.tensor(data.dataparser.background))
        self.model.has_alpha = data.dataparser.kind == "masked"
        if found:
            self.model.place(found, data.train_dataset.cameras.camera_to_worlds)
        self.model.to(device)
        self._follow_box()

    @property
    def model(self) -> ActivationModel:
        return self._model

    def _follow_box(self) -> None:
        """Set what depends on the model's box. `ns-export tsdf` takes its volume from the parser's."""
        box, cameras = self.model.box.cpu(), self.datamanager.train_dataset.cameras
        self.model.footprint = pixel_footprint(cameras.camera_to_worlds, cameras.fx.flatten(), box)
        self.model.scene_box.aabb = self.datamanager.train_dataparser_outputs.scene_box.aabb = box + 0.03 * (
            box - box.flip(0)
        )

    def checkpoint_state(self) -> dict[str, Any]:
        return {**self.state_dict(), checkpoints.HEADER: checkpoints.header(self.config.model)}

    def load_pipeline(self, loaded_state: dict[str, Any], step: int) -> None:
        weights = {key.removeprefix("_model."): value for key, value in loaded_state.items()}
        with one_line_errors():
            checkpoints.check_fits(weights.pop(checkpoints.HEADER, None), self.config.model)
            try:
                self.model.load_state_dict(weights, strict=True)
            except RuntimeError as error:
                raise UserError(f"the checkpoint does not fit the model: {' '.join(str(error).split())}") from error
        self._follow_box()
        self.warm_up()

    @torch.no_grad()
    def warm_up(self) -> None:
        """Compile the kernels that draw a frame, before a viewer thread, which can be interrupted anywhere, does."""
        training = self.training
        up = self.model.home[1:2]
        self.eval()
        self.model.render(RayBundle(self.model.home[:1], up, pixel_area=torch.zeros_like(up[:, :1])))
        self.train(training)

    @property
    def fixed_shapes(self) -> bool:
        return self.config.model.cuda_graphs

    def _check_fixed_shapes(self, device: torch.device) -> None:
        config = self.config.model
        formulas = [get_activation(each.formula_source) for each in (config, config.head)]
        obstacles = {
            f"the {config.sampler} sampler": config.sampler != "occupancy",
            "the hash encoding": config.encoding == "hash",
            "train-num-rays-per-batch": self.config.datamanager.train_num_rays_per_batch,
            "several devices": self.world_size > 1,
            "an activation that waits for the host": any(waits_for_host(each, device) for each in formulas),
        }
        if found := [name for name, present in obstacles.items() if present]:
            raise UserError(f"cuda-graphs does not work with {' or '.join(found)}")

    def prepare_step(self, step: int, progress: float) -> bool:
        """Set the step's size, and update the draw and the sampler. Returns whether any buffer changed."""
        config, model = self.config.model, self.model
        assert config.samples_per_step is not None
        stage = round(progress * _STAGES) / _STAGES if self.fixed_shapes else progress
        samples = round(config.samples_per_step * config.batch_growth ** (stage - 0.5))
        model.budget = None if self.config.datamanager.train_num_rays_per_batch else Budget(samples, self.fixed_shapes)
        self.datamanager.error_map.advance()
        return model.advance(step, progress, samples)

    def size_batch(self, samples_per_ray: float) -> None:
        """From now on draw a few more pixels than fit the budget, since the marcher stops there."""
        if budget := self.model.budget:
            rays = self.datamanager.get_train_rays_per_batch()
            most = max(_MAX_RAYS, budget.samples // 4)
            samples_per_pixel = samples_per_ray * self.model.rays_in_training
            fitting = min(budget.samples / max(samples_per_pixel, 1e-3), 4 * rays + 16, most)
            if not budget.fixed:
                self.datamanager.set_train_rays_per_batch(int(1.03 * fitting) + 1)
            elif not fitting <= rays <= 1.25 * fitting + 1:  # each new shape costs a capture
                self.datamanager.set_train_rays_per_batch(int(1.12 * fitting) + 1)

    def get_train_loss_dict(self, step: int) -> tuple[Any, dict[str, Tensor], dict[str, Tensor]]:
        bundle, batch = self.datamanager.next_train(step)
        rendering, errors = self.model.render(bundle), dict[str, Tensor]()
        losses = self.model.get_loss_dict(rendering, batch, errors)
        rays, samples = len(rendering.sums), rendering.samples
        self.datamanager.error_map.report(batch["pixels"][:rays], errors["loss"], samples.kept)
        uniform = rendering.counted(batch["valid"]) / batch["chances"][:rays]
        rendered = samples.starts.new_zeros(()) + rendering.num_rays
        metrics = {
            "squared_error": errors["scored"] @ uniform / uniform.sum().clamp(min=1e-12),
            "opacity": rendering.sums[:, 3].detach().max(),
            "rays": rendered,
            "samples": samples.starts[-1] + 64 * rays * (rendering.coarse_sums is not None),
        }
        return rendering, losses, metrics

    @torch.no_grad()
    def get_eval_loss_dict(self, step: int) -> tuple[None, dict[str, Any], dict[str, Any]]:
        """The error over the fixed rays of the val views."""
        self.eval()
        bundle, batch = self.datamanager.next_eval(step)
        sums = torch.cat([part.sums for part, _ in self.model.in_chunks(bundle, self.model.pixel_rays)])
        self.train()
        error = self.model.errors(sums, batch["rgba"])[0] @ batch["valid"] / batch["valid"].sum()
        return None, {"rgb_loss": error}, {"psnr": decibels(float(error))}
