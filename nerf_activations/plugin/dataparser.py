"""One parser for Blender-format scenes and real captures."""

from __future__ import annotations

import functools
import json
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from nerfstudio.cameras.cameras import CAMERA_MODEL_TO_TYPE, Cameras
from nerfstudio.data.dataparsers.base_dataparser import DataParser, DataparserOutputs
from nerfstudio.data.dataparsers.nerfstudio_dataparser import Nerfstudio, NerfstudioDataParserConfig
from nerfstudio.data.scene_box import SceneBox
from tyro.conf import Suppress

from nerf_activations.analysis.images import parse_colour, read_rgba
from nerf_activations.analysis.metrics import SSIM_WINDOW
from nerf_activations.errors import UserError, check_choice, check_range
from nerf_activations.plugin.frames import Frame
from nerf_activations.plugin.splits import Splits, complete, read_splits

MAX_TRAINING_PIXELS = 4_000_000_000

Kind = Literal["masked", "plain", "capture"]
"""An object with alpha, an object on one flat colour, or a scene that fills the frame."""


@dataclass
class SceneParserConfig(NerfstudioDataParserConfig):
    """Blender-format scenes and real captures. Options on orientation and on eval modes apply to captures."""

    _target: type = field(default_factory=lambda: SceneParser)
    downscale_factor: int = 1
    """Average blocks of this many pixels a side, as the images are read."""
    train_every: int = 1
    """Train on every n-th training view: 4 gives 25 of 100."""
    alpha_color: str = "white"
    """The background on which images with alpha are shown and scored."""
    scene_scale: Suppress[float] = 1.0
    depth_unit_scale_factor: Suppress[float] = 1e-3
    mask_color: Suppress[tuple[float, float, float] | None] = None
    load_3D_points: Suppress[bool] = False

    def check(self) -> None:
        check_range("downscale-factor", self.downscale_factor, 1)
        if self.downscale_factor != int(self.downscale_factor):
            raise UserError(f"downscale-factor must be a whole number, not {self.downscale_factor}")
        check_range("train-every", self.train_every, 1)
        check_range("scale-factor", self.scale_factor, 1e-9)
        check_range("eval-interval", self.eval_interval, 2)
        check_range("train-split-fraction", self.train_split_fraction, 0.01, 1)
        parse_colour(self.alpha_color)


class SceneParser(DataParser):
    """Objects keep the user's coordinates. A capture's `transforms.json` is oriented and split by nerfstudio."""

    config: SceneParserConfig

    def __init__(self, config: SceneParserConfig) -> None:
        super().__init__(config)
        config.check()
        self.splits: Splits = read_splits(config.data)
        self.kind, colour = _survey(self.splits.frames["train"])
        self.background = colour if self.kind == "plain" else parse_colour(config.alpha_color)
        self._world = torch.eye(4)[:3], config.scale_factor
        self._export_world = self._world
        if self.splits.single_file and self.kind == "capture":
            self._ask_nerfstudio()
        complete(self.splits)
        self.splits.frames["train"] = train = self.splits.frames["train"][:: config.train_every]
        pixels = sum(frame.height * frame.width for frame in train) // config.downscale_factor**2
        if pixels > MAX_TRAINING_PIXELS:
            raise UserError(
                f"{pixels:,.0f} training pixels; the limit is {MAX_TRAINING_PIXELS:,}. Use downscale-factor"
            )
        for frame in {frame for frames in self.splits.frames.values() for frame in frames}:
            if min(frame.height, frame.width) // config.downscale_factor < SSIM_WINDOW:
                size = f"{frame.width}×{frame.height} over downscale-factor {config.downscale_factor}"
                raise UserError(f"{frame.image}: {size} leaves fewer than {SSIM_WINDOW} pixels a side")

    def _ask_nerfstudio(self) -> None:
        """Take the world frame and the split from nerfstudio's parser, run on a clean copy of the file."""
        source, frames = self.splits.source, self.splits.frames
        kept = ("applied_transform", "applied_scale", "orientation_override")
        clean = {key: source.settings[key] for key in kept if key in source.settings}
        clean |= dict.fromkeys(("fl_x", "fl_y", "cx", "cy", "w", "h"), 1)
        clean["frames"] = [
            {"file_path": str(frame.image), "transform_matrix": [*frame.pose.tolist(), [0, 0, 0, 1]]}
            for frame in source.frames
        ]

        def parse(settings: dict[str, Any], split: str) -> DataparserOutputs:
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder) / "transforms.json").write_text(json.dumps(settings))
                try:
                    return Nerfstudio(replace(self.config, data=path, downscale_factor=1)).get_dataparser_outputs(split)
                except (ValueError, ZeroDivisionError) as error:
                    raise UserError(f"nerfstudio cannot parse {source.path}: {error}") from error

        exported = parse(clean, "train")
        own = parse({key: value for key, value in clean.items() if not key.startswith("applied")}, "train")
        self._world = own.dataparser_transform, own.dataparser_scale
        self._export_world = exported.dataparser_transform, exported.dataparser_scale
        if len(frames) == 1:
            training = set(own.image_filenames)
            frames["train"] = [frame for frame in source.frames if frame.image in training]
            frames["val"] = frames["test"] = held = [frame for frame in source.frames if frame.image not in training]
            if held:
                self.splits.notes.append(f"{len(held)} of {len(source.frames)} views are held out, as val and test.")

    def _generate_dataparser_outputs(self, split: str = "train", **kwargs: Any) -> DataparserOutputs:
        return self.outputs_for(self.splits.frames[split])

    def outputs_for(self, frames: list[Frame]) -> DataparserOutputs:
        downscale = int(self.config.downscale_factor)
        stack = functools.partial(torch.tensor, dtype=torch.float32)
        (transform, scale), poses = self._world, stack([frame.pose.tolist() for frame in frames])
        poses = transform[:, :3] @ poses
        poses[:, :, 3] = (poses[:, :, 3] + transform[:, 3]) * scale
        model = self.splits.source.settings.get("camera_model", "OPENCV")
        check_choice(f"camera_model in {self.splits.source.path}:", model, CAMERA_MODEL_TO_TYPE)
        distortion = stack([frame.distortion for frame in frames])
        fx, fy, cx, cy = (stack([frame.intrinsics for frame in frames]) / downscale).split(1, dim=1)
        cameras = Cameras(
            poses,
            fx,
            fy,
            cx,
            cy,
            width=torch.tensor([[frame.width // downscale] for frame in frames]),
            height=torch.tensor([[frame.height // downscale] for frame in frames]),
            distortion_params=distortion if distortion.any() else None,
            camera_type=CAMERA_MODEL_TO_TYPE[model],
        )
        return DataparserOutputs(
            image_filenames=[frame.image for frame in frames],
            cameras=cameras,
            alpha_color=stack(self.background),
            scene_box=SceneBox(stack([[-1] * 3, [1] * 3])),  # the model finds the real one
            dataparser_transform=self._export_world[0],
            dataparser_scale=self._export_world[1],
            metadata={"downscale": downscale, "masks": [frame.mask for frame in frames]},
        )


def _survey(frames: list[Frame]) -> tuple[Kind, tuple[float, ...]]:
    """What kind of images these are, and the usual colour of their borders, from a handful of them."""
    images = [read_rgba(frame.image) for frame in frames[:: -(-len(frames) // 6)]]
    borders = torch.cat([edge for image in images for edge in (image[0], image[-1], image[:, 0], image[:, -1])]).int()
    colour = borders[:, :3].median(0).values
    kind: Kind = "capture"
    if max(float((image[..., 3] < 128).float().mean()) for image in images) > 0.01:
        kind = "masked"
    elif ((borders[:, :3] - colour).abs().amax(1) <= 2).float().mean() > 0.7:
        kind = "plain"
    return kind, tuple((colour / 255).tolist())
