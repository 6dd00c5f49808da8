"""`marching.march` in Triton: one pass counts each ray's samples, and a second writes them."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from nerf_activations.rendering.marching import Budget, Lattice, Rays, Samples, allot, along, clip_to_box

_RAYS = 128


@triton.jit
def _cell(origin: tl.tensor, direction: tl.tensor, distance: tl.tensor, spacing: float, size: int) -> tl.tensor:
    place = tl.minimum(tl.maximum((origin + distance * direction) / spacing + (size - 1) * 0.5, 0.0), size - 1.0)
    index = tl.minimum(place.to(tl.int32), size - 2)
    return index, place - index


@triton.jit
def _between(low: tl.tensor, high: tl.tensor, share: tl.tensor) -> tl.tensor:
    return low + share * (high - low)


@triton.jit
def _face(corner: tl.tensor, stride: int, v: tl.tensor, w: tl.tensor, live: tl.tensor) -> tl.tensor:
    near = _between(tl.load(corner, live, 0.0), tl.load(corner + 1, live, 0.0), w)
    return _between(near, _between(tl.load(corner + stride, live, 0.0), tl.load(corner + stride + 1, live, 0.0), w), v)


@triton.jit(do_not_specialize=["rays"])
def march_kernel(
    lattice: tl.tensor, origins: tl.tensor, directions: tl.tensor, firsts: tl.tensor, lasts: tl.tensor,
    counts: tl.tensor, distances: tl.tensor, rays: int, size_x: int, size_y: int, size_z: int,
    spacing: float, step: float, threshold: float, opaque: float, WRITE: tl.constexpr, RAYS: tl.constexpr,
) -> None:  # fmt: skip
    """Without WRITE, fills `counts`. With it, reads each ray's start from there and fills `distances`."""
    ray = tl.program_id(0) * RAYS + tl.arange(0, RAYS)
    real = ray < rays
    ray = tl.minimum(ray, rays - 1)
    x, y, z = tl.load(origins + 3 * ray), tl.load(origins + 3 * ray + 1), tl.load(origins + 3 * ray + 2)
    dx, dy, dz = tl.load(directions + 3 * ray), tl.load(directions + 3 * ray + 1), tl.load(directions + 3 * ray + 2)
    first, last = tl.load(firsts + ray), tl.load(lasts + ray)
    count = tl.load(counts + ray) if WRITE else tl.zeros((RAYS,), tl.int64)
    depth, taken = tl.zeros((RAYS,), tl.float32), tl.zeros((RAYS,), tl.float32)
    live = real & (first < last)
    while tl.max(live.to(tl.int32), 0) > 0:
        distance = first + taken * step
        i, u = _cell(x, dx, distance, spacing, size_x)
        j, v = _cell(y, dy, distance, spacing, size_y)
        k, w = _cell(z, dz, distance, spacing, size_z)
        corner = lattice + (i * size_y + j) * size_z + k
        cached = _between(_face(corner, size_z, v, w, live), _face(corner + size_y * size_z, size_z, v, w, live), u)
        keep = live & (cached > threshold)
        if WRITE:
            # The two passes may round differently at the threshold, so a ray never writes past its own share.
            tl.store(distances + count, distance, keep & (count < tl.load(counts + ray + 1)))
        count += keep.to(tl.int64)
        depth += tl.where(keep, tl.exp(cached) * step, 0.0)
        taken += 1.0
        live = live & (first + taken * step < last) & (depth < opaque)
    if not WRITE:
        tl.store(counts + ray, count, real)


def march(lattice: Lattice, rays: Rays, offsets: Tensor, budget: Budget | None = None) -> Samples:
    enter, leave = clip_to_box(rays, lattice.corner)
    inputs = (
        lattice.log_density,
        rays.origins.contiguous(),
        rays.directions.contiguous(),
        enter + offsets * lattice.step,
        leave,
    )
    settings = *lattice.log_density.shape, lattice.spacing, lattice.step, lattice.threshold, lattice.opaque
    counts = torch.empty(len(enter), dtype=torch.int64, device=enter.device)
    march_kernel[(triton.cdiv(len(counts), _RAYS),)](*inputs, counts, enter, len(counts), *settings, False, _RAYS)
    starts, kept, total = allot(counts, budget, rays.per_pixel)
    count, distances = len(starts) - 1, enter.new_zeros(total + 1)  # an empty tensor has no address to pass
    march_kernel[(triton.cdiv(count, _RAYS),)](*inputs, starts, distances, count, *settings, True, _RAYS)
    return along(rays, distances[:total], starts, kept)
