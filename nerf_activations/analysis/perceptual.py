"""LPIPS, where its weights are at hand. Nothing is downloaded."""

from __future__ import annotations

import functools
from pathlib import Path

import torch
from torch import Tensor, nn

_ALEXNET_FILE = "alexnet-owt-7be5be79.pth"


@functools.cache
def _network(device: torch.device) -> nn.Module | None:
    if not (Path(torch.hub.get_dir()) / "checkpoints" / _ALEXNET_FILE).is_file():
        return None
    from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

    with torch.random.fork_rng():  # building it draws random weights first, and training must not notice
        return LearnedPerceptualImagePatchSimilarity(normalize=True).to(device)


@torch.no_grad()
def lpips(image: Tensor, truth: Tensor) -> float | None:
    """AlexNet LPIPS of (height, width, 3) images; None without the weights in torch's cache, or under 32 pixels."""
    network = _network(image.device) if min(image.shape[:2]) >= 32 else None
    return None if network is None else float(network(image.permute(2, 0, 1)[None], truth.permute(2, 0, 1)[None]))
