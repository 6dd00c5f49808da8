"""Front-to-back compositing of packed samples."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from nerf_activations.rendering.marching import Samples


def sample_weights(depths: Tensor, samples: Samples) -> Tensor:
    """w_i = (1 - exp(-d_i)) exp(-Σ_{j<i} d_j) along each ray, for optical depths d = density × step."""
    if samples.kept is not None:
        depths = torch.where(samples.real, depths, 0)
    depths = depths.clamp(max=80)  # opaque either way, and the running sum stays small
    # One running sum serves all rays. In float32 the early rays would drown the late ones.
    before = torch.nn.functional.pad(depths.double().cumsum(0), (1, 0))
    in_front = (before[:-1] - before[samples.starts[samples.ray_indices]]).to(depths.dtype)
    return -torch.expm1(-depths) * torch.exp(-in_front)


def accumulate(weights: Tensor, values: Tensor, samples: Samples) -> Tensor:
    """Σ w_i v_i along each ray: (samples, channels) to (rays, channels)."""
    sums = values.new_zeros(len(samples.starts) - 1, values.shape[1])
    return sums.index_add(0, samples.ray_indices, weights[:, None] * values)


def sample_values(colours: Tensor, samples: Samples) -> Tensor:
    """What is summed along a ray: colour, 1 and distance."""
    return torch.cat([colours, torch.ones_like(colours[:, :1]), samples.distances[:, None]], dim=1)


def composite(depths: Tensor, colours: Tensor, samples: Samples) -> tuple[Tensor, Tensor]:
    """Each ray's red, green, blue, opacity and distance, all as Σ w_i v_i; and the weights, without gradient."""
    weights = sample_weights(depths, samples)
    return accumulate(weights, sample_values(colours, samples), samples), weights.detach()


def implementation(kernels: str) -> Callable[[Tensor, Tensor, Samples], tuple[Tensor, Tensor]]:
    """`composite`, or its twin for the kernels that `choose_kernels` named."""
    if kernels == "numba":
        from nerf_activations.rendering import compositing_cpu

        return compositing_cpu.composite
    if kernels == "triton":
        from nerf_activations.rendering import compositing_triton

        return compositing_triton.composite
    return composite
