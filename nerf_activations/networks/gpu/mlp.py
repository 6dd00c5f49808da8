"""A whole MLP as one Triton kernel each way: a block of rows crosses every layer on the chip.

Without gradients nothing but the output is written. With them the forward pass saves each layer's values and slopes,
the backward kernel turns the slopes into deltas, and batched products of values and deltas give the weights' gradients.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from nerf_activations.networks.gpu.activation import device_function, nonempty

ROWS, WARPS = 128, 8
_MAX_BLOCK = 256
_SPLITS = 8
"""A weight's gradient is summed in this many parts, since one product with so small a result leaves a GPU idle."""


@triton.jit
def _tile(start: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return start + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _activate(
    sums: tl.tensor, layer: int, values: tl.tensor, saved: tl.tensor, stride: int,
    formula: tl.constexpr, VALUES: tl.constexpr, SAVE: tl.constexpr, UNITS: tl.constexpr, kind: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    value, slope = formula(sums, values + layer * VALUES)
    if sums.shape[1] > UNITS:
        real = tl.arange(0, sums.shape[1])[None, :] < UNITS
        value, slope = tl.where(real, value, 0.0), tl.where(real, slope, 0.0)
    if SAVE:
        tl.store(_tile(saved[0] + layer * stride, sums.shape[0], sums.shape[1]), value.to(kind))
        tl.store(_tile(saved[1] + layer * stride, sums.shape[0], sums.shape[1]), slope.to(kind))
    return value.to(kind)


@triton.jit(do_not_specialize=["rows"])
def forward_kernel(
    x: tl.tensor, out: tl.tensor, entries: tl.tensor, hidden: tl.tensor, exits: tl.tensor, biases: tl.tensor,
    exact: tl.tensor, values: tl.tensor, states: tl.tensor, slopes: tl.tensor, rows: int,
    formula: tl.constexpr, VALUES: tl.constexpr, SAVE: tl.constexpr, COORDINATES: tl.constexpr,
    INPUTS: tl.constexpr, UNITS: tl.constexpr, OUTPUTS: tl.constexpr, LAYERS: tl.constexpr, SKIP: tl.constexpr,
    IN: tl.constexpr, WIDTH: tl.constexpr, OUT: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """See `_Plan` for the weights. The coordinates are multiplied in float32, by `exact`."""
    kind: tl.constexpr = hidden.dtype.element_ty
    first = tl.program_id(0).to(tl.int64) * ROWS
    row, unit = first + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    point = x + tl.minimum(row, rows - 1) * INPUTS
    state = tl.zeros((ROWS, WIDTH), kind)
    saved, stride = (states + first * WIDTH, slopes + first * WIDTH), tl.num_programs(0).to(tl.int64) * ROWS * WIDTH
    # Each part starts at a layer that sees the input. A branch in the loop would cost registers instead.
    for part in tl.static_range(1 + (SKIP > 0)):
        sums = tl.zeros((ROWS, WIDTH), tl.float32) + tl.load(biases + part * SKIP * WIDTH + unit)
        if part > 0:
            sums = tl.dot(state, tl.load(_tile(hidden + (SKIP - 1) * WIDTH * WIDTH, WIDTH, WIDTH)), sums)
        if INPUTS > COORDINATES:
            column = tl.arange(0, IN)[None, :]
            rest = tl.load(point + column, (column >= COORDINATES) & (column < INPUTS), 0.0)
            sums = tl.dot(rest.to(kind), tl.load(_tile(entries + part * IN * WIDTH, IN, WIDTH)), sums)
        for axis in tl.static_range(COORDINATES):
            sums += tl.load(point + axis) * tl.load(exact + (part * IN + axis) * WIDTH + unit)
        state = _activate(sums, part * SKIP, values, saved, stride, formula, VALUES, SAVE, UNITS, kind)
        for layer in range(part * SKIP + 1, SKIP if part == 0 and SKIP > 0 else LAYERS):
            sums = tl.dot(state, tl.load(_tile(hidden + (layer - 1) * WIDTH * WIDTH, WIDTH, WIDTH)))
            sums += tl.load(biases + layer * WIDTH + unit)
            state = _activate(sums, layer, values, saved, stride, formula, VALUES, SAVE, UNITS, kind)
    column = tl.arange(0, OUT)[None, :]
    result = tl.dot(state, tl.load(_tile(exits, WIDTH, OUT))) + tl.load(biases + LAYERS * WIDTH + column)
    tl.store(out + row * OUTPUTS + column, result, (row < rows) & (column < OUTPUTS))


@triton.jit
def backward_kernel(
    given: tl.tensor, hidden: tl.tensor, exits: tl.tensor, slopes: tl.tensor, deltas: tl.tensor,
    LAYERS: tl.constexpr, WIDTH: tl.constexpr, OUT: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A delta is the gradient at a layer's weighted sums. `given` is padded with zeros to whole blocks."""
    first = tl.program_id(0).to(tl.int64) * ROWS
    arriving = tl.dot(tl.load(_tile(given + first * OUT, ROWS, OUT)), tl.trans(tl.load(_tile(exits, WIDTH, OUT))))
    for done in range(LAYERS):
        layer = LAYERS - 1 - done
        place = (layer * tl.num_programs(0).to(tl.int64) * ROWS + first) * WIDTH
        delta = (arriving * tl.load(_tile(slopes + place, ROWS, WIDTH))).to(hidden.dtype.element_ty)
        tl.store(_tile(deltas + place, ROWS, WIDTH), delta)
        if layer > 0:
            arriving = tl.dot(delta, tl.trans(tl.load(_tile(hidden + (layer - 1) * WIDTH * WIDTH, WIDTH, WIDTH))))


@dataclass(frozen=True)
class Shape:
    """A network's sizes. `skip` is the later layer that sees the input, or 0."""

    inputs: int
    units: int
    outputs: int
    layers: int
    skip: int

    @property
    def blocks(self) -> tuple[int, ...]:
        """Inputs, units and outputs, grown to sizes that Triton multiplies."""
        return tuple(max(16, triton.next_power_of_2(size)) for size in (self.inputs, self.units, self.outputs))

    @property
    def shared_bytes(self) -> int:
        """A bound on the shared memory that the kernels need in bf16: a matrix of weights and a block of rows."""
        return max(2 * max(self.blocks) * (self.blocks[1] + ROWS), 4 * max(self.blocks) * ROWS) + 4096

    def suits(self, device: torch.device, dtype: torch.dtype) -> bool:
        if max(self.blocks) > _MAX_BLOCK:
            return False
        if device.type != "cuda":  # the interpreter
            return dtype != torch.bfloat16
        return dtype != torch.float32 and self.shared_bytes <= _shared_memory(device.index)


@functools.cache
def _shared_memory(index: int) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]


@functools.cache
class _Plan:
    """Parameters are packed into one vector with zeros for padding, and each matrix as (in, out).

    Its parts are the weights on the input (two matrices), between layers, and to the output; then the biases.
    """

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, (inputs, width, outputs) = shape, shape.blocks
        self.sizes = (2, inputs, width), (shape.layers - 1, width, width), (width, outputs)
        self.counts = [*map(math.prod, self.sizes), shape.layers * width + outputs]
        entries, hidden, exits, biases = self.parts(torch.arange(sum(self.counts), device=device))
        places = []
        for layer in range(shape.layers):
            weight = [entries[min(layer, 1), : shape.inputs]] if layer in (0, shape.skip) else []
            weight += [hidden[layer - 1, : shape.units]] if layer else []
            places += [torch.cat(weight)[:, : shape.units].T, biases[layer * width :][: shape.units]]
        places += [exits[: shape.units, : shape.outputs].T, biases[shape.layers * width :][: shape.outputs]]
        self.places = torch.cat([place.flatten() for place in places])

    def parts(self, packed: Tensor) -> list[Tensor]:
        *matrices, biases = packed.split(self.counts)
        return [*(matrix.view(size) for matrix, size in zip(matrices, self.sizes, strict=True)), biases]


def _summed_products(left: Tensor, right: Tensor) -> Tensor:
    """leftᵀ @ right over the rows of (..., rows, columns) tensors, in float32."""
    left, right = (x.unflatten(-2, (_SPLITS, -1)) for x in (left, right))
    return (left.mT @ right).sum(-3, dtype=torch.float32)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: Any, settings: tuple[str, int, torch.dtype, bool], values: Tensor, x: Tensor, packed: Tensor
    ) -> Tensor:
        (source, coordinates, dtype, save), shape = settings, plan.shape
        (exact, *_, biases), (entries, hidden, exits, _) = plan.parts(packed), plan.parts(packed.to(dtype))
        blocks, out = triton.cdiv(len(x), ROWS), x.new_empty(len(x), shape.outputs)
        states, slopes = exits.new_empty(2, shape.layers, blocks * ROWS if save else 1, shape.blocks[1])
        forward_kernel[(blocks,)](
            x, out, entries, hidden if len(hidden) else exits, exits, biases, exact, values, states, slopes, len(x),
            device_function(source), values.shape[1], save, coordinates, *vars(shape).values(), *shape.blocks, ROWS,
            num_warps=WARPS, num_stages=1,
        )  # fmt: skip
        ctx.shape = shape
        ctx.save_for_backward(x, entries, hidden, exits, states, slopes)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        shape, (x, entries, hidden, exits, states, slopes) = ctx.shape, ctx.saved_tensors
        (inputs, width, outputs), spare, deltas = shape.blocks, slopes.shape[1] - len(x), torch.empty_like(slopes)
        padded = torch.nn.functional.pad(given.to(exits.dtype), (0, outputs - shape.outputs, 0, spare)).contiguous()
        backward_kernel[(len(padded) // ROWS,)](
            padded, hidden if len(hidden) else exits, exits, slopes, deltas, shape.layers, width, outputs, ROWS,
            num_warps=WARPS, num_stages=1,
        )  # fmt: skip
        rows = torch.nn.functional.pad(x.to(exits.dtype), (0, inputs - shape.inputs, 0, spare))
        gradients = [
            *(_summed_products(rows, deltas[layer]) for layer in (0, shape.skip)),
            _summed_products(states[:-1], deltas[1:]),
            _summed_products(states[-1], padded),
            deltas.sum(1, dtype=torch.float32),
            padded.sum(0, dtype=torch.float32),
        ]
        to_x = None
        if ctx.needs_input_grad[3]:
            to_x = (deltas[0] @ entries[0].T).float()
            to_x = (to_x + deltas[shape.skip] @ entries[1].T if shape.skip else to_x)[: len(x), : shape.inputs]
        return None, None, None, to_x, torch.cat([gradient.flatten() for gradient in gradients])


def fused_mlp(
    source: str, shape: Shape, coordinates: int, dtype: torch.dtype, values: Tensor, parameters: list[Tensor], x: Tensor
) -> Tensor:
    """The MLP of `parameters` (weight, bias, weight, ...) on one or more float32 rows, with products in `dtype`.

    `values` holds each hidden layer's activation parameters, in a row. They get no gradient.
    """
    plan, settings = _Plan(shape, x.device), (source, coordinates, dtype, torch.is_grad_enabled())
    with torch.autocast(x.device.type, enabled=False):
        flat = torch.cat([parameter.flatten() for parameter in parameters])
        packed = flat.new_zeros(sum(plan.counts)).index_copy_(0, plan.places, flat)
        return _Fused.apply(plan, settings, nonempty(values), x.contiguous(), packed)
