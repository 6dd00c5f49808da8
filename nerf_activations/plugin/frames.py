"""Read a transforms file as people export it, into frames that are known to be usable."""

from __future__ import annotations

import functools
import math
import os
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nerf_activations.analysis.images import SUFFIXES, checked_size
from nerf_activations.errors import UserError
from nerf_activations.files import read_json

MAX_FRAMES = 20_000
DISTORTION_KEYS = ("k1", "k2", "k3", "k4", "p1", "p2")


@dataclass(eq=False)
class Frame:
    """One image and its camera, at the image's own size."""

    number: int
    """Its place in the file's list, which stays the same when other images are deleted."""
    image: Path
    mask: Path | None
    pose: np.ndarray
    height: int
    width: int
    intrinsics: tuple[float, float, float, float]
    """fx, fy, cx, cy."""
    distortion: tuple[float, ...]


@dataclass
class Transforms:
    """A transforms file."""

    path: Path
    settings: dict[str, Any]
    """Its keys other than `frames`."""
    frames: list[Frame]
    missing: list[str]
    """The `file_path` of each frame whose image is absent."""


class Finder:
    """Finds files by paths that were written on another system, or without their extension."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._listing = functools.cache(lambda at: {_folded(name): name for name in sorted(os.listdir(at))})

    def __call__(self, written: str) -> Path | None:
        *folders, name = Path(written.replace("\\", "/")).parts or ("",)
        place = self.folder
        for folder in folders:
            place = self._entry(place, folder)
        for suffix in ("", *SUFFIXES):
            if os.path.isfile(found := self._entry(place, name + suffix)):
                return found.parent.resolve() / found.name
        return None

    def _entry(self, folder: Path, name: str) -> Path:
        if os.path.exists(folder / name) or not os.path.isdir(folder):
            return folder / name
        return folder / self._listing(folder).get(_folded(name), name)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def read_transforms(path: Path) -> Transforms:
    """Frames whose image is absent are left out and listed. Any other fault is an error."""
    settings = read_json(path)
    if not isinstance(settings, dict) or not isinstance(entries := settings.pop("frames", None), list):
        raise UserError(f'{path} has no list of "frames"')
    if len(entries) > MAX_FRAMES:
        raise UserError(f"{path} lists {len(entries)} frames; the limit is {MAX_FRAMES}")
    find = Finder(path.parent)

    def read(number: int) -> Frame | str:
        entry = entries[number]
        if not isinstance(entry, dict) or not isinstance(written := entry.get("file_path"), str):
            raise UserError(f'{path}, frame {number}: no "file_path"')
        if (image := find(written)) is None:
            return written
        height, width = checked_size(image)
        try:
            keys = {key: value for key, value in [*settings.items(), *entry.items()] if value is not None}
            if any(key in entry for key in _FOCAL_KEYS):  # a frame's own lens wins, however it is written
                keys = {key: value for key, value in keys.items() if key in entry or key not in _FOCAL_KEYS}
            if (mask := find(str(keys["mask_path"])) if "mask_path" in keys else None) is None and "mask_path" in keys:
                raise ValueError(f"its mask {keys['mask_path']} is absent")
            if mask and checked_size(mask) != (height, width):
                raise ValueError(f"its mask {mask} is not of the image's size")
            pose, intrinsics = _pose(keys.get("transform_matrix")), _intrinsics(keys, height, width)
            distortion = keys.get("distortion_params") or [_number(keys, key, 0.0) for key in DISTORTION_KEYS]
            return Frame(number, image, mask, pose, height, width, intrinsics, tuple(map(float, distortion)))
        except (TypeError, ValueError) as error:
            raise UserError(f"{path}, frame {number} ({written}): {error}") from None

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(read, range(len(entries))))
    frames = [result for result in results if isinstance(result, Frame)]
    return Transforms(path, settings, frames, [result for result in results if isinstance(result, str)])


_FOCAL_KEYS = ("fl_x", "fl_y", "camera_angle_x", "camera_angle_y")


def _number(keys: dict[str, Any], key: str, default: float) -> float:
    try:
        value = float(keys.get(key, default))
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{key} is {keys[key]!r}, not a finite number")
    return value


def _pose(matrix: Any) -> np.ndarray:
    try:
        pose = np.array(matrix, dtype=np.float64)
    except (TypeError, ValueError):
        pose = np.empty(0)
    if pose.shape not in ((3, 4), (4, 4)):
        raise ValueError("transform_matrix is not a 4×4 or 3×4 matrix of numbers")
    if not np.abs(pose).max() < 1e30:
        raise ValueError("transform_matrix is not finite")
    if np.abs(pose[3:, :3]).max(initial=0) > 1e-3:
        raise ValueError("transform_matrix looks transposed: its last row is not 0, 0, 0, 1")
    rotation = pose[:3, :3] / np.linalg.norm(pose[:3, :3], axis=0).clip(1e-30)  # a scaled camera object
    if abs(np.linalg.det(rotation)) < 0.9:
        raise ValueError("transform_matrix is singular: its first three columns are not a rotation")
    return np.concatenate([rotation, pose[:3, 3:]], axis=1)


def _intrinsics(keys: dict[str, Any], height: int, width: int) -> tuple[float, float, float, float]:
    """`w` and `h` say at what size the values hold; the image may have been resized since."""
    stated_width, stated_height = _number(keys, "w", width), _number(keys, "h", height)
    if min(stated_width, stated_height) <= 0 or abs(width * stated_height / stated_width - height) > 1 + height / width:
        raise ValueError(f"the image is {width}×{height}, but w and h say {stated_width:g}×{stated_height:g}")
    given = next((key for key in _FOCAL_KEYS if key in keys), None)
    if given is None:
        raise ValueError("no focal length: give camera_angle_x or fl_x")
    focal = _number(keys, given, 0)
    if given.startswith("camera_angle"):
        if not 0 < focal < math.pi:
            raise ValueError(f"{given} is {focal:g}, not an angle in radians between 0 and π")
        focal = (stated_width if given.endswith("x") else stated_height) / 2 / math.tan(focal / 2)
    fx, fy = focal, _number(keys, "fl_y", focal)
    if min(fx, fy) <= 0:
        raise ValueError(f"the focal length is {min(fx, fy):g}, not positive")
    cx, cy = _number(keys, "cx", stated_width / 2), _number(keys, "cy", stated_height / 2)
    across, down = width / stated_width, height / stated_height
    return fx * across, fy * down, cx * across, cy * down
