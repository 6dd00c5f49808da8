"""`compositing.composite` in Triton, forward and backward. A program walks a block of rays in step."""

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from nerf_activations.rendering.compositing import sample_values
from nerf_activations.rendering.marching import Samples

_RAYS = 64


@triton.jit
def _rays(starts: tl.tensor, rays: int, RAYS: tl.constexpr) -> tl.tensor:
    """This program's rays with their first and end samples, and the five channels in a block of eight."""
    ray, channel = tl.program_id(0) * RAYS + tl.arange(0, RAYS), tl.arange(0, 8)[None, :]
    first, end = tl.load(starts + ray, ray < rays, 0), tl.load(starts + ray + 1, ray < rays, 0)
    return first, end, channel, ray[:, None] * 5 + channel, (ray[:, None] < rays) & (channel < 5)


@triton.jit(do_not_specialize=["rays"])
def forward_kernel(
    depths: tl.tensor, values: tl.tensor, starts: tl.tensor, sums: tl.tensor, weights: tl.tensor, behind: tl.tensor,
    rays: int, RAYS: tl.constexpr,
) -> None:  # fmt: skip
    sample, end, channel, place, real = _rays(starts, rays, RAYS)
    light, total = tl.full((RAYS,), 1.0, tl.float32), tl.zeros((RAYS, 8), tl.float32)
    while tl.max(end - sample, 0) > 0:
        live = sample < end
        after = light * tl.exp(-tl.load(depths + sample, live, 0.0))
        tl.store(weights + sample, light - after, live)
        tl.store(behind + sample, after, live)
        value = tl.load(values + sample[:, None] * 5 + channel, live[:, None] & (channel < 5), 0.0)
        total += (light - after)[:, None] * value
        light = after
        sample += 1
    tl.store(sums + place, total, real)


@triton.jit(do_not_specialize=["rays"])
def backward_kernel(
    values: tl.tensor, starts: tl.tensor, weights: tl.tensor, behind: tl.tensor, given: tl.tensor,
    to_depths: tl.tensor, to_values: tl.tensor, rays: int, RAYS: tl.constexpr,
) -> None:  # fmt: skip
    first, sample, channel, place, real = _rays(starts, rays, RAYS)
    gradient, later = tl.load(given + place, real, 0.0), tl.zeros((RAYS,), tl.float32)
    while tl.max(sample - first, 0) > 0:
        sample -= 1
        live = sample >= first
        own, wanted = sample[:, None] * 5 + channel, live[:, None] & (channel < 5)
        weight, value = tl.load(weights + sample, live, 0.0), tl.sum(gradient * tl.load(values + own, wanted, 0.0), 1)
        tl.store(to_values + own, gradient * weight[:, None], wanted)
        tl.store(to_depths + sample, tl.load(behind + sample, live, 0.0) * value - later, live)
        later += weight * value


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, depths: Tensor, values: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        rays = len(starts) - 1
        sums, weights, behind = depths.new_zeros(rays, 5), torch.zeros_like(depths), torch.empty_like(depths)
        if len(depths):
            forward_kernel[(triton.cdiv(rays, _RAYS),)](depths, values, starts, sums, weights, behind, rays, _RAYS)
        ctx.save_for_backward(values, starts, weights, behind)
        ctx.mark_non_differentiable(weights)
        return sums, weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        values, _, weights, _ = saved = ctx.saved_tensors
        results = torch.zeros_like(weights), torch.zeros_like(values)
        if len(weights):
            backward_kernel[(triton.cdiv(len(given), _RAYS),)](*saved, given.contiguous(), *results, len(given), _RAYS)
        return *results, None


def composite(depths: Tensor, colours: Tensor, samples: Samples) -> tuple[Tensor, Tensor]:
    return _Composite.apply(depths.contiguous(), sample_values(colours, samples), samples.starts)
