"""One training step, in two parts: what the host decides, and the work on the device."""

from __future__ import annotations

import torch

from nerf_activations.networks.gpu.replay import Replay, Results
from nerf_activations.networks.optimiser import Optimiser
from nerf_activations.plugin import ranks
from nerf_activations.plugin.pipeline import ActivationPipeline
from nerf_activations.plugin.samplers import OccupancySampler

_LOSS_SCALE = 1024
"""Keeps gradients within tinycudann's float16. The optimisers' steps do not depend on it."""


class Stepper:
    """With fixed shapes, the device's part is a CUDA graph that includes the optimiser."""

    def __init__(self, pipeline: ActivationPipeline) -> None:
        self.pipeline = pipeline
        self.optimiser = self._new_optimiser()
        self._replay = Replay(self._work, pipeline.device) if pipeline.fixed_shapes else None
        self._changes = 0

    def _new_optimiser(self) -> Optimiser:
        config, groups, graphs = self.pipeline.config.model, self.pipeline.model.groups(), self.pipeline.fixed_shapes
        return Optimiser(groups, config.optimizer, config.rate, config.kernels, config.precision, streams=graphs)

    def take(self, step: int, progress: float) -> Results:
        """Returns the losses and metrics, which a GPU may still be computing."""
        model = self.pipeline.model
        if model.extend_grids(progress):
            self.optimiser, old = self._new_optimiser(), self.optimiser
            self.optimiser.take_state(old)
            self._changes += 1
        if self.pipeline.prepare_step(step, progress):
            ranks.copy_from_first(model)
        self.optimiser.prepare(step, progress)
        if self._replay is None:
            return self._work()
        pixels = self.pipeline.datamanager.get_train_rays_per_batch()
        assert isinstance(model.sampler, OccupancySampler)
        steps = model.sampler.grid.lattice.most_steps
        return self._replay((self._changes, model.budget, pixels, model.rays_in_training, steps))

    def _work(self) -> Results:
        _, losses, metrics = self.pipeline.get_train_loss_dict(0)
        loss = torch.stack(list(losses.values())).sum()
        (loss * _LOSS_SCALE).backward()
        ranks.average_gradients(self.pipeline.model)
        self.optimiser.apply()
        return {name: value.detach() for name, value in {"loss": loss, **losses, **metrics}.items()}
