"""What a run shows of itself: the progress line, the PSNR curve, and the paper's layer statistics."""

from __future__ import annotations

import sys
import time
from typing import Any

import torch
from nerfstudio.utils import writer
from PIL.Image import Image

from nerf_activations.analysis.images import to_image
from nerf_activations.analysis.smoothness import layer_statistics
from nerf_activations.plugin.pipeline import ActivationPipeline

_STATISTICS_SHARE = 0.01
"""Layer statistics are skipped while they have taken more than this share of the training time."""


class Monitor:
    """Changes nothing about training, and draws no random numbers."""

    def __init__(self, pipeline: ActivationPipeline, points: int) -> None:
        self.pipeline, self.points = pipeline, points
        self.curve: list[dict[str, Any]] = []
        self.statistics_seconds = 0.0
        self._printed = 0.0

    def measure(self, step: int, seconds: float, progress: float) -> None:
        """Add a point to the curve, if training has passed the next one."""
        reached = self.curve[-1]["progress"] if self.curve else 0
        if int(min(progress, 1) * self.points) <= int(reached * self.points):
            return
        psnr = self.pipeline.get_eval_loss_dict(step)[2]["psnr"]
        point = {"step": step, "seconds": seconds, "progress": min(progress, 1), "psnr": psnr}
        writer.put_scalar("Eval Metrics Dict/psnr", psnr, step)
        if progress >= 1 or self.statistics_seconds < _STATISTICS_SHARE * seconds:
            start = time.perf_counter()
            point["layers"] = self._layer_statistics()
            self.statistics_seconds += time.perf_counter() - start
            for name, values in point["layers"].items():
                writer.put_dict(name, {f"layer {index + 1}": value for index, value in enumerate(values)}, step)
        self.curve.append(point)

    @torch.no_grad()
    def _layer_statistics(self) -> dict[str, list[float]]:
        """At up to 1,024 points on the surfaces that the val views see."""
        model, (bundle, _) = self.pipeline.model, self.pipeline.datamanager.next_eval(0)
        model.eval()
        rendering = model.render(bundle[:: -(-len(bundle) * model.sampler.samples_per_ray // (1 << 17))])
        model.train()
        points = rendering.samples.positions[rendering.weights > 0.05]
        if len(points) < 2:
            return {}
        return layer_statistics(model.field.hidden_states, points[:: -(-len(points) // 1024)], radius=0.005)

    def preview(self) -> Image:
        """The first val view: the truth, and the render on its right."""
        camera, batch = self.pipeline.datamanager.eval_dataloader.get_camera(0)
        render = self.pipeline.model.eval().get_outputs_for_camera(camera)["rgb"]
        return to_image(torch.cat([batch["image"], render.cpu()], dim=1))

    def show(self, step: int, seconds: float, progress: float, train_psnr: float) -> None:
        """One line, rewritten in place on a terminal."""
        terminal = sys.stdout.isatty()
        if progress < 1 and time.monotonic() < self._printed + (0.5 if terminal else 10):
            return
        self._printed = time.monotonic()
        left = round(seconds * max(0, 1 - progress) / max(progress, 1e-9))
        line = f"{min(progress, 1):4.0%}  step {step}  train PSNR {train_psnr:.2f}"
        line += f"  val PSNR {self.curve[-1]['psnr']:.2f}" if self.curve else ""
        line += f"  {left // 60}:{left % 60:02} left" if seconds else ""
        print(f"\r{line}\033[K" if terminal else line, end="" if terminal and progress < 1 else "\n", flush=True)
