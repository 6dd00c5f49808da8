"""`compositing.composite` in Numba, forward and backward."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nerf_activations.networks.cpu.launch import use_torch_threads
from nerf_activations.rendering.marching import Samples


@numba.njit(parallel=True, nogil=True, cache=True)
def _forward(alphas: Any, colours: Any, distances: Any, starts: Any, sums: Any, weights: Any, behind: Any) -> None:
    for ray in numba.prange(len(sums)):
        light, red, green, blue, distance = 1.0, 0.0, 0.0, 0.0, 0.0
        for i in range(starts[ray], starts[ray + 1]):
            weight = light * alphas[i]
            light = 0.0 if light - weight < 1e-12 else light - weight
            weights[i], behind[i] = weight, light
            red += weight * colours[i, 0]
            green += weight * colours[i, 1]
            blue += weight * colours[i, 2]
            distance += weight * distances[i]
        sums[ray, 0], sums[ray, 1], sums[ray, 2], sums[ray, 3], sums[ray, 4] = red, green, blue, 1 - light, distance


@numba.njit(parallel=True, nogil=True, cache=True)
def _backward(
    colours: Any, distances: Any, starts: Any, weights: Any, behind: Any, given: Any, to_depths: Any, to_colours: Any
) -> None:
    """A deeper sample adds its own value in proportion to the light behind it, and dims all that follows."""
    for ray in numba.prange(len(given)):
        later = 0.0
        for i in range(starts[ray + 1] - 1, starts[ray] - 1, -1):
            value = given[ray, 3] + given[ray, 4] * distances[i]
            for channel in range(3):
                value += given[ray, channel] * colours[i, channel]
                to_colours[i, channel] = given[ray, channel] * weights[i]
            to_depths[i] = behind[i] * value - later
            later += weights[i] * value


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, depths: Tensor, colours: Tensor, distances: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        use_torch_threads()
        sums, weights, behind = torch.empty(len(starts) - 1, 5), torch.zeros(len(depths)), torch.empty(len(depths))
        _forward(*_arrays(-torch.expm1(-depths), colours, distances, starts, sums, weights, behind))
        ctx.save_for_backward(colours, distances, starts, weights, behind)
        ctx.mark_non_differentiable(weights)
        return sums, weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        to_depths, to_colours = torch.zeros(len(saved[0])), torch.zeros(len(saved[0]), 3)
        _backward(*_arrays(*saved, given, to_depths, to_colours))
        return to_depths, to_colours, None, None


def composite(depths: Tensor, colours: Tensor, samples: Samples) -> tuple[Tensor, Tensor]:
    return _Composite.apply(depths, colours, samples.distances, samples.starts)
