"""`optimiser.soap_direction` as one kernel. Under autocast its products run in bf16; its state stays in float32."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from nerf_activations.networks.cpu.functions import maximum, minimum, sqrt
from nerf_activations.networks.cpu.launch import Thread, launch, scratch
from nerf_activations.networks.cpu.matmul import Packing, Product, matmul, values_per_word
from nerf_activations.networks.cpu.simd import Index, Pointer, padded, span, vectors
from nerf_activations.networks.cpu.tiles import TILE, Operand, pitch, word_rows

_ROWS = 16
"""Rows that cross the kernel together."""


@functools.cache
class _Plan:
    def __init__(self, size: int, per_word: int, decays: tuple[float, float, float]) -> None:
        self.size, self.per_word, self.decays, self.packing = size, per_word, decays, Packing(per_word)
        basis = torch.arange(1, 1 + size * size).view(size, size)
        self.turn, self.turn_back = self.packing.add(basis), self.packing.add(basis.T)
        self._packed: Any = WeakIdKeyDictionary()

    def packed(self, basis: Tensor) -> Tensor:
        """The basis and its transpose, kept until it changes."""
        if self._packed.get(basis, (None,))[0] != basis._version:
            self._packed[basis] = basis._version, self.packing(pad(basis.flatten(), (1, 0)))
        return self._packed[basis][1]

    def scratch_words(self, rows: Any) -> Any:
        return (4 * _ROWS + rows + TILE) * pitch(self.size)


def _kernel(
    plan: Any, thread: Thread, rows: Index, memory: Pointer, bases: Pointer, gradient: Pointer, momentum: Pointer,
    square: Pointer, gram: Pointer, out: Pointer,
) -> None:  # fmt: skip
    size, per_word, (momentum_decay, square_decay, gram_decay) = plan.size, plan.per_word, plan.decays
    own = Operand(memory + thread.index * plan.scratch_words(rows), pitch(size))
    left, sums, whole = (own.offset(row, 0) for row in (0, 2 * _ROWS, 4 * _ROWS))

    def multiply(count: int, first: Operand, second: Operand, depth: Index | int) -> None:
        matmul(sums.store, count, padded(size), [Product(first, second, depth, per_word)])

    for first in span(0, rows, TILE):
        for row, column, loaded in word_rows(gradient, first, rows, size, per_word, repeat=False):
            whole.store_right(first + row, column, loaded)
    for first in thread.share(Index(size), _ROWS):
        multiply(_ROWS, whole.transposed.offset(first, 0), whole, rows)
        for row in span(0, (size - first).at_most(_ROWS)):
            for column, count in vectors(size):
                place = gram + (first + row) * size + column
                place.store(gram_decay * place.load(count) + sums.at(row, column).load(), count)

    for first in thread.share(rows, _ROWS):
        real = (rows - first).at_most(_ROWS)  # the other rows hold leftovers, and their products go unused
        for row in span(0, real):
            for column, count in vectors(size):
                index = (first + row) * size + column
                new, old = (gradient + index).load(count), (momentum + index).load(count)
                (momentum + index).store(mean := new + momentum_decay * (old - new), count)
                left.store_left(row, column, new, per_word)
                left.store_left(row + _ROWS, column, mean, per_word)
        multiply(2 * _ROWS, left, Operand.strips(bases, *plan.turn), size)
        for row in span(0, real):
            for column, count in vectors(size):
                place, new = square + (first + row) * size + column, sums.at(row, column).load()
                place.store(mean := new * new + square_decay * (place.load(count) - new * new), count)
                ratio = sums.at(row + _ROWS, column).load() / (sqrt(mean) + 1e-15)
                left.store_left(row, column, minimum(maximum(ratio, -1), 1), per_word)
        multiply(_ROWS, left, Operand.strips(bases, *plan.turn_back), size)
        sums.copy_out(out, first, first + real, size)


def fused_direction(
    gradient: Tensor, momentum: Tensor, square: Tensor, gram: Tensor, basis: Tensor, decays: tuple[float, float, float]
) -> Tensor:
    (rows, size), out = gradient.shape, torch.empty_like(gradient)
    plan = _Plan(size, values_per_word(), decays)
    launch(
        _kernel,
        plan,
        rows,
        scratch(plan.scratch_words(rows)),
        plan.packed(basis),
        gradient,
        momentum,
        square,
        gram,
        out,
    )
    return out
