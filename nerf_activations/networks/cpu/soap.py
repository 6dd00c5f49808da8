"""`optimiser.soap_direction` as one kernel. It is four small products, at which torch's BLAS can be 3× slower."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from nerf_activations.networks.cpu.functions import maximum, minimum, sqrt
from nerf_activations.networks.cpu.launch import Thread, launch, scratch
from nerf_activations.networks.cpu.matmul import Product, matmul
from nerf_activations.networks.cpu.simd import LANES, Index, Pointer, padded, span, vectors
from nerf_activations.networks.cpu.tiles import Operand, in_strips, pitch

_ROWS = 16
"""Rows that cross the kernel together."""


def _kernel(
    settings: tuple[int, tuple[float, float, float]], thread: Thread, rows: Index, memory: Pointer, bases: Pointer,
    gradient: Pointer, momentum: Pointer, square: Pointer, gram: Pointer, out: Pointer,
) -> None:  # fmt: skip
    size, (momentum_decay, square_decay, gram_decay) = settings
    step, columns = pitch(size), padded(size)
    own = Operand(memory + thread.index * (rows + 4 * _ROWS) * step, step)
    pairs, turned, whole = (own.offset(row, 0) for row in (0, 2 * _ROWS, 4 * _ROWS))
    for row in span(0, rows):
        for column, count in vectors(size):
            whole.at(row, column).store((gradient + row * size + column).load(count))

    for first in thread.share(Index(size), _ROWS):
        matmul(turned.store, _ROWS, columns, [Product(whole.transposed.offset(first, 0), whole, rows, 1)])
        for row in span(0, (size - first).at_most(_ROWS)):
            for column, count in vectors(size):
                place = gram + (first + row) * size + column
                place.store(gram_decay * place.load(count) + turned.at(row, column).load(), count)

    for first in thread.share(rows, _ROWS):
        real = (rows - first).at_most(_ROWS)
        for row in span(0, _ROWS):  # past the end, the last row again
            real_row = first + row.at_most(real - 1)
            for column, count in vectors(size):
                new, old = whole.at(real_row, column).load(), (momentum + real_row * size + column).load(count)
                pairs.at(row, column).store(new)
                pairs.at(row + _ROWS, column).store(new + momentum_decay * (old - new))
        pairs.offset(_ROWS, 0).copy_out(momentum, first, first + real, size)
        matmul(turned.store, 2 * _ROWS, columns, [Product(pairs, Operand.strips(bases, 0, size), size, 1)])
        for row in span(0, real):
            for column, count in vectors(size):
                place, new = square + (first + row) * size + column, turned.at(row, column).load()
                place.store(mean := new * new + square_decay * (place.load(count) - new * new), count)
                ratio = turned.at(row + _ROWS, column).load() / (sqrt(mean) + 1e-15)
                pairs.at(row, column).store(minimum(maximum(ratio, -1), 1))
        matmul(turned.store, _ROWS, columns, [Product(pairs, Operand.strips(bases, size * columns, size), size, 1)])
        turned.copy_out(out, first, first + real, size)


_packed: Any = WeakIdKeyDictionary()


def _bases(basis: Tensor) -> Tensor:
    """The basis and its transpose in strips, kept until it changes."""
    if _packed.get(basis, (None,))[0] != basis._version:
        both = [in_strips(pad(matrix, (0, -len(basis) % LANES))) for matrix in (basis, basis.T)]
        _packed[basis] = basis._version, torch.cat(both)
    return _packed[basis][1]


def fused_direction(
    gradient: Tensor, momentum: Tensor, square: Tensor, gram: Tensor, basis: Tensor, decays: tuple[float, float, float]
) -> Tensor:
    (rows, size), out = gradient.shape, torch.empty_like(gradient)
    memory = scratch((rows + 4 * _ROWS) * pitch(size))
    launch(_kernel, (size, decays), rows, memory, _bases(basis), gradient, momentum, square, gram, out)
    return out
