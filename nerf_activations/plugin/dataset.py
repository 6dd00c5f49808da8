"""A split's images and cameras."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from nerfstudio.cameras.rays import RayBundle
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.data.datasets.base_dataset import InputDataset
from torch import Tensor

from nerf_activations.analysis.images import over, read_rgba
from nerf_activations.plugin.rays import is_pinhole, lenses, local_directions, pinhole_directions


class SceneDataset(InputDataset):
    """Items are RGB over the scene's background, as nerfstudio's tools expect."""

    def __init__(self, outputs: DataparserOutputs) -> None:
        super().__init__(outputs)
        assert outputs.alpha_color is not None
        self.background = tuple(outputs.alpha_color.tolist())
        self.loaded: list[Tensor] = []
        """The images as RGBA bytes, once a `PixelTable` holds them."""

    def rgba(self, index: int) -> Tensor:
        if self.loaded:
            return self.loaded[index].cpu()
        return read_rgba(self.image_filenames[index], self.metadata["downscale"])

    def valid(self, index: int) -> Tensor | None:
        """The pixels that a capture's `mask_path` keeps."""
        path = self.metadata["masks"][index]
        return None if path is None else read_rgba(path, self.metadata["downscale"])[..., 0] > 127

    def get_data(self, image_idx: int, image_type: str = "float32") -> dict[str, Any]:
        return {"image_idx": image_idx, "image": over(self.rgba(image_idx), self.background)}


class PixelTable:
    """Every pixel of a data set, end to end on one device, at four bytes each. Rays are computed on demand."""

    def __init__(self, dataset: SceneDataset, device: torch.device) -> None:
        cameras, self._lenses = dataset.cameras, lenses(dataset.cameras)
        sizes = (cameras.height * cameras.width).flatten().tolist()
        self.rgba = torch.empty(sum(sizes), 4, dtype=torch.uint8, device=device)
        has_masks = any(dataset.metadata["masks"])
        self.valid = torch.ones(sum(sizes), dtype=torch.bool, device=device) if has_masks else None
        self.starts = torch.tensor([0, *sizes], device=device).cumsum(0)
        starts = self.starts.tolist()

        def load(index: int) -> Tensor:
            image, rows = dataset.rgba(index), slice(starts[index], starts[index + 1])
            if self.valid is not None and (valid := dataset.valid(index)) is not None:
                self.valid[rows] = valid.flatten()
            return self.rgba[rows].view(image.shape).copy_(image)

        with ThreadPoolExecutor(min(4, torch.get_num_threads())) as pool:
            dataset.loaded = list(pool.map(load, range(len(dataset))))
        self._poses, self._widths = cameras.camera_to_worlds.to(device), cameras.width.flatten().to(device)
        self._intrinsics = torch.tensor([lens[3:7] for lens in self._lenses], device=device)
        self._directions: Tensor | None = None
        if len(set(self._lenses)) == 1 or not all(map(is_pinhole, self._lenses)):
            tables = {lens: local_directions(lens, device) for lens in dict.fromkeys(self._lenses)}
            offsets = dict(zip(tables, torch.tensor([0, *map(len, tables.values())]).cumsum(0).tolist(), strict=False))
            self._directions = torch.cat(list(tables.values()))
            self._offsets = torch.tensor([offsets[lens] for lens in self._lenses], device=device)

    def rays(self, pixels: Tensor) -> RayBundle:
        """The rays through the centres of these pixels."""
        images = torch.searchsorted(self.starts, pixels, right=True) - 1
        within = pixels - self.starts.index_select(0, images)
        if self._directions is None:
            widths = self._widths.index_select(0, images)
            local = pinhole_directions(self._intrinsics.index_select(0, images), within // widths, within % widths)
        else:
            local = self._directions.index_select(0, within + self._offsets.index_select(0, images))
        *axes, origins = self._poses.index_select(0, images).unbind(2)
        x, y, z, areas = local.split(1, dim=1)
        return RayBundle(origins, (axes[0] * x).addcmul_(axes[1], y).addcmul_(axes[2], z), pixel_area=areas)
