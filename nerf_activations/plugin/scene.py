"""Measure the training data: where the scene lies, and how much detail it holds."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nerf_activations.errors import UserError
from nerf_activations.networks.activations import get_activation
from nerf_activations.networks.settings import BKAN
from nerf_activations.plugin.datamanager import SceneDataManager
from nerf_activations.plugin.rays import is_pinhole, lenses
from nerf_activations.rendering import subpixels
from nerf_activations.rendering.hull import View, find_box, focus_box, pixel_footprint

if TYPE_CHECKING:
    from nerf_activations.plugin.model_config import ActivationModelConfig


@dataclass
class Scene:
    box: Tensor
    """The lowest and highest corner, in the user's coordinates."""
    silhouettes: list[View] | None
    """Views from which the hull can be carved."""

    @property
    def extent(self) -> list[float]:
        """Each side of the box, over the longest."""
        sides = self.box[1] - self.box[0]
        return (sides / sides.max()).tolist()


def choose_sampler(config: ActivationModelConfig, data: SceneDataManager) -> None:
    if config.sampler == "auto":
        config.sampler = "proposal" if data.dataparser.kind == "capture" else "occupancy"
    if config.pixel_rays == subpixels.RAYS and config.sampler != "occupancy":
        raise UserError(f"pixel-rays {config.pixel_rays} needs the occupancy sampler, and this is {config.sampler}")


def measure(config: ActivationModelConfig, data: SceneDataManager) -> Scene:
    """Find the scene, and fill in the settings that a new run takes from it."""
    cameras, kind = data.train_dataset.cameras, data.dataparser.kind
    poses, all_lenses = cameras.camera_to_worlds, lenses(cameras)
    _ = data.pixels  # reads every image once, and finds an unreadable one before training starts
    silhouettes = None
    if config.sampler == "proposal":
        box = focus_box(poses)
        box = box.mean(0) + (box - box.mean(0)) * 0.7
    elif kind == "capture" or not all(map(is_pinhole, all_lenses)):
        views = zip(poses, all_lenses, strict=True)
        box = find_box([View(pose, lens[3:7], (int(lens[1]), int(lens[0]))) for pose, lens in views])
    else:

        def silhouette(index: int) -> View | None:
            mask, valid = data.foreground(data.train_dataset.rgba(index)), data.train_dataset.valid(index)
            if not mask.any():  # a failed render would carve everything away
                print(f"{data.train_dataset.image_filenames[index]} shows nothing, and is not used to find the object.")
                return None
            return View.masked(poses[index], all_lenses[index][3:7], mask if valid is None else mask | ~valid)

        with ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
            silhouettes = list(filter(None, pool.map(silhouette, range(len(poses)))))
        if not silhouettes:
            raise UserError(f"every training image of {data.config.data} is blank")
        box = find_box(silhouettes)
        if kind == "plain":  # parts of the object may have the background's colour, so nothing is carved
            box, silhouettes = box.mean(0) + (box - box.mean(0)) * 1.15, None
    pixels = float((box[1] - box[0]).max()) / pixel_footprint(poses, cameras.fx.flatten(), box)
    if config.sampler == "proposal":  # contraction halves the box, and what the cameras see is about its size away
        pixels = 2 * float(cameras.fx.median())
    # A finer grid takes more samples a ray, which only a GPU with a hull to start from can afford.
    finest = 256 if silhouettes and torch.device(data.device).type == "cuda" else 128
    config.fill("grid_resolution", min(max(round(0.55 * pixels), 32), finest), 4)
    config.fill("num_frequencies", min(max(round(math.log2(pixels) - 1.25), 3), 10), 0)
    # A steeper start gains nothing in contracted space, and waves that are too fast lose much.
    power = 0 if config.sampler == "proposal" else 0.5 if get_activation(config.formula_source).is_wave else 1
    config.fill_first_scale(config.encoded, min(pixels / 200, 4) ** power)
    config.fill("direction_noise", 2 / math.sqrt(len(poses)), 0)
    # In larger images the field is blurrier than a pixel anyway.
    config.fill("pixel_rays", subpixels.RAYS if config.sampler == "occupancy" and pixels <= 400 else 1, 1)
    config.fill("head_layers", 1 if config.head_activation == BKAN else 2, 1)
    return Scene(box, silhouettes)
