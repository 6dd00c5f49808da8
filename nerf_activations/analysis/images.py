"""Reading and writing images, in one place for training, scoring and fitting."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageColor
from torch import Tensor

from nerf_activations.errors import UserError

SUFFIXES = (".png", ".jpg", ".jpeg")
MAX_PIXELS = 80_000_000
WHITE = (1.0, 1.0, 1.0)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise UserError(f"{path} is over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"cannot read the image {path}: {error}") from error


def checked_size(path: Path) -> tuple[int, int]:
    """Height and width of an image whose file is whole. Much faster than reading it."""
    with _opened(path) as image:
        size = image.height, image.width
        if image.format == "PNG":
            image.verify()
        else:
            image.draft(None, (1, 1))
            image.load()
    return size


def read_rgba(path: Path, downscale: int = 1) -> Tensor:
    """Any image as (height, width, 4) bytes.

    Downscaling averages whole blocks, with colour weighted by alpha. Rows and columns left over are dropped.
    """
    with _opened(path) as image:
        if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip rather than scale
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        pixels = torch.from_numpy(np.array(image.convert("RGBA")))
    if downscale == 1:
        return pixels
    values = pixels.float()
    values[..., :3] *= values[..., 3:]
    values = torch.nn.functional.avg_pool2d(values[None].permute(0, 3, 1, 2), downscale)[0].permute(1, 2, 0)
    values[..., :3] /= values[..., 3:].clamp(min=1e-6)
    return values.round().byte()


def over(rgba: Tensor, background: tuple[float, ...] = WHITE) -> Tensor:
    """RGBA bytes over a background, as RGB in [0, 1]."""
    colour, alpha = (rgba / 255).split([3, 1], dim=-1)
    return torch.lerp(colour.new_tensor(background), colour, alpha)


def parse_colour(name: str) -> tuple[float, ...]:
    """A colour name or `#rrggbb`, as RGB in [0, 1]."""
    try:
        return tuple(value / 255 for value in ImageColor.getrgb(name)[:3])
    except ValueError:
        raise UserError(f"unknown colour {name!r}; give a name such as white or black, or #rrggbb") from None


def to_image(values: Tensor) -> Image.Image:
    """(height, width, 3 or 4) in [0, 1] as an 8-bit image."""
    return Image.fromarray((values.detach().cpu().clamp(0, 1) * 255).round().byte().numpy())
