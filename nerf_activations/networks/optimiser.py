"""The optimiser and the schedule that every network gets."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Method = Literal["soap", "muon", "adam"]

_MOMENTUM, _SQUARE_DECAY, _GRAM_DECAY = 0.9, 0.95, 0.99
_TURN_EVERY = 10


@dataclass
class Group:
    """Parameters that share a learning rate."""

    tensors: Sequence[Tensor]
    unit: float
    """What the learning rate is multiplied by."""
    matrix: bool = False
    """The tensors are one layer: a (out, in) weight and its bias, or a B-KAN's (in, node, out) weight."""


def schedule(step: int, progress: float) -> float:
    """The share of the peak learning rate.

    It rises over 30 steps and falls in a line to 0 with `progress`. It also sinks with the step, so that one peak
    suits a run of seconds and a run of hours.
    """
    return min(1.0, (step + 1) / 30) * max(0.0, 1 - progress) * (1 + step / 1000) ** -0.4


class Optimiser:
    """SOAP or Muon for the layers' matrices and Adam for all else, or Adam alone."""

    def __init__(self, groups: Iterable[Group], method: Method, learning_rate: float) -> None:
        self.learning_rate = learning_rate
        self.parts: list[torch.optim.Optimizer] = []
        sorted_groups: dict[bool, list[dict[str, Any]]] = {True: [], False: []}
        for group in groups:
            sorted_groups[group.matrix and method != "adam"].append({"params": group.tensors, "unit": group.unit})
        if sorted_groups[True]:
            self.parts.append((_Soap if method == "soap" else _Muon)(sorted_groups[True], {}))
        if sorted_groups[False]:
            self.parts.append(torch.optim.Adam(sorted_groups[False], betas=(0.9, 0.99), eps=1e-15, fused=True))

    def step(self, step: int, progress: float) -> None:
        """Apply the gradients, and clear them. `progress` runs from 0 to 1 over training."""
        for part in self.parts:
            for group in part.param_groups:
                group["lr"] = self.learning_rate * schedule(step, progress) * group["unit"]
            part.step()
            part.zero_grad()

    def take_state(self, other: Optimiser) -> None:
        """Keep what `other` has learnt about the parameters that the two share."""
        for part, old in zip(self.parts, other.parts, strict=True):
            tensors = [tensor for group in part.param_groups for tensor in group["params"]]
            part.state.update({tensor: old.state[tensor] for tensor in tensors if tensor in old.state})

    def state_dict(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)


class _MatrixOptimiser(torch.optim.Optimizer):
    """Treats each layer as one (out, in) matrix, with the bias as its last column."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weight = group["params"][0]
            if weight.grad is None:
                continue
            state = self.state[weight]
            gradient = torch.cat([_as_matrix(tensor.grad) for tensor in group["params"]], dim=1)
            state["count"] = state.get("count", 0) + 1
            update, scale = self.direction(gradient, state)
            matrices = [_as_matrix(tensor) for tensor in group["params"]]
            for matrix, part in zip(matrices, update.split([m.shape[1] for m in matrices], dim=1), strict=True):
                matrix.add_(part, alpha=-group["lr"] * scale)

    def direction(self, gradient: Tensor, state: dict[str, Any]) -> tuple[Tensor, float]:
        """The step to take, as a matrix and a factor."""
        raise NotImplementedError


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1).T if tensor.dim() == 3 else tensor.view(len(tensor), -1)


class _Muon(_MatrixOptimiser):
    """Nesterov momentum, made nearly orthogonal by Newton-Schulz steps (Jordan et al.), at the size of Adam's."""

    def direction(self, gradient: Tensor, state: dict[str, Any]) -> tuple[Tensor, float]:
        momentum = state.setdefault("momentum", torch.zeros_like(gradient)).lerp_(gradient, 1 - _MOMENTUM)
        tall = gradient.shape[0] > gradient.shape[1]
        x = gradient.lerp(momentum, _MOMENTUM)
        x = (x.T if tall else x) / (x.norm() + 1e-30)
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        return x.T if tall else x, 0.2 * math.sqrt(max(x.shape))


class _Soap(_MatrixOptimiser):
    """Adam in the eigenbasis of GᵀG: SOAP (Vyas et al.) on the input side, where activations are correlated."""

    def direction(self, gradient: Tensor, state: dict[str, Any]) -> tuple[Tensor, float]:
        count, size = state["count"], gradient.shape[1]
        if count == 1:
            state.update(momentum=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
            state["gram"] = gradient.new_zeros(size, size)
        state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        state["gram"].addmm_(gradient.T, gradient, beta=_GRAM_DECAY)
        if count % _TURN_EVERY == 0 or count in (1, 4):
            self._turn(state)
        basis = state["basis"]
        turned, momentum = (torch.cat([gradient, state["momentum"]]) @ basis).chunk(2)
        square = state["square"].lerp_(turned.square_(), 1 - _SQUARE_DECAY)
        # The momentum is older than the basis, so in a direction of tiny gradients the ratio can be huge.
        ratio = momentum.div_(square.sqrt().add_(1e-15)).clamp_(-1, 1)
        return ratio @ basis.T, math.sqrt(1 - _SQUARE_DECAY**count) / (1 - _MOMENTUM**count)

    @staticmethod
    def _turn(state: dict[str, Any]) -> None:
        """Follow the eigenbasis by one step of orthogonal iteration."""
        gram = state["gram"] / (state["gram"].trace() + 1e-30)
        gram.diagonal().add_(1e-9)
        if "basis" not in state:
            state["basis"] = torch.linalg.eigh(gram.double().nan_to_num())[1].flip(1).to(gram)
            return
        image = gram @ state["basis"]
        order = (state["basis"] * image).sum(0).argsort(descending=True)
        state["square"] = state["square"].index_select(1, order)
        state["basis"] = torch.linalg.qr(image.index_select(1, order))[0]
