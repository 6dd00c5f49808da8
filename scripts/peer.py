"""Train one stock nerfstudio method against the clock, for `benchmark.py`.

It runs the stock trainer's own step and callbacks. The stock loop has no budget in seconds, so this one stands in,
and fits each method's schedules to the clock.
"""

from __future__ import annotations

import copy
import time
from pathlib import Path
from typing import Any

import torch
import tyro
from nerfstudio.configs.method_configs import method_configs
from nerfstudio.data.datamanagers.base_datamanager import VanillaDataManagerConfig
from nerfstudio.data.dataparsers.blender_dataparser import BlenderDataParserConfig
from nerfstudio.engine.callbacks import TrainingCallbackLocation

from nerf_activations.analysis.metrics import psnr
from nerf_activations.files import write_json
from nerf_activations.plugin.dataparser import SceneParserConfig


def configure(method: str, data: Path, downscale: int, rays: int, folder: Path) -> Any:
    config: Any = copy.deepcopy(method_configs[method])
    config.machine.device_type = "cuda" if torch.cuda.is_available() else "cpu"
    config.vis, config.output_dir, config.timestamp, config.logging.profiler = "tensorboard", folder, "peer", "none"
    blender, model = (data / "transforms_train.json").exists(), config.pipeline.model
    parser = BlenderDataParserConfig(data=data) if blender else SceneParserConfig(data=data)  # it skips absent frames
    config.pipeline.datamanager = VanillaDataManagerConfig(
        dataparser=parser, train_num_rays_per_batch=rays, camera_res_scale_factor=1 / downscale
    )
    model.eval_num_rays_per_chunk = 4096
    if method == "nerfacto":
        model.implementation, model.camera_optimizer.mode, model.use_appearance_embedding = "torch", "off", False
        model.proposal_weights_anneal_max_num_iters = 100
        if blender:  # as in nerfstudio's own Blender benchmark
            model.background_color, model.proposal_initial_sampler, model.disable_scene_contraction = (
                "white",
                "uniform",
                True,
            )
            model.near_plane, model.far_plane, model.distortion_loss_mult, model.average_init_density = (
                2.0,
                6.0,
                0.0,
                1.0,
            )
    return config


def offline_lpips(folder: Path) -> None:
    """Stock models download AlexNet as they are built. LPIPS is not used here, so random weights stand in."""
    from torchvision.models import AlexNet_Weights, alexnet

    torch.hub.set_dir(folder)
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    if not (path := folder / "checkpoints" / Path(AlexNet_Weights.DEFAULT.url).name).exists():
        torch.save(alexnet().state_dict(), path)


@torch.no_grad()
def score(pipeline: Any, dataset: Any, views: int, stride: int) -> tuple[float, float]:
    """Mean PSNR over evenly spaced views, at every `stride`-th pixel each way; and seconds for a whole frame."""
    scores, seconds = [], 0.0
    pipeline.eval()
    for index in range(0, len(dataset), -(-len(dataset) // views)):
        rays, truth = dataset.cameras.generate_rays(index).to(pipeline.device), dataset[index]["image"]
        start = time.perf_counter()
        outputs = pipeline.model.get_outputs_for_camera_ray_bundle(rays[::stride, ::stride])
        image = outputs["rgb" if "rgb" in outputs else "rgb_fine"].cpu()
        seconds += (time.perf_counter() - start) * truth.numel() / image.numel()
        scores.append(psnr(image, truth[::stride, ::stride]))
    pipeline.train()
    return sum(scores) / len(scores), seconds / len(scores)


def main(
    method: str, data: Path, seconds: float, output: Path, downscale: int = 1, rays: int = 1024, views: int = 8,
    stride: int = 1, points: int = 4,
) -> None:  # fmt: skip
    offline_lpips(output.parent / "hub")
    torch.manual_seed(42)
    trainer = configure(method, data, downscale, rays, output.parent).setup()
    trainer.setup("val")
    pipeline, manager = trainer.pipeline, trainer.pipeline.datamanager
    groups = [group for optimiser in trainer.optimizers.optimizers.values() for group in optimiser.param_groups]
    peaks = [group.get("initial_lr", group["lr"]) for group in groups]
    result: dict[str, Any] = {"curve": []}
    step, spent = 0, 0.0
    while spent < seconds:
        start = time.perf_counter()
        for group, peak in zip(groups, peaks, strict=True):
            group["lr"] = peak * min(1.0, 2.05 - 2 * spent / seconds)
        for callback in trainer.callbacks:
            callback.run_callback_at_location(step, TrainingCallbackLocation.BEFORE_TRAIN_ITERATION)
        trainer.train_iteration(step)[0].item()
        for callback in trainer.callbacks:
            callback.run_callback_at_location(step, TrainingCallbackLocation.AFTER_TRAIN_ITERATION)
        if step:
            spent += time.perf_counter() - start
        else:
            result |= {"first_step": time.perf_counter() - start, "first_step_ended": time.time()}
        step += 1
        if points and spent >= seconds * (len(result["curve"]) + 1) / points:
            result["curve"].append({"seconds": spent, "psnr": score(pipeline, manager.eval_dataset, 10, 4 * stride)[0]})
    test = type(manager.eval_dataset)(manager.dataparser.get_dataparser_outputs("test"), 1 / downscale)
    if views:
        result["psnr"], result["frame_seconds"] = score(pipeline, test, views, stride)
    write_json(output, {**result, "steps": step, "train_seconds": spent, "rays_per_second": (step - 1) * rays / spent})


if __name__ == "__main__":
    tyro.cli(main)
