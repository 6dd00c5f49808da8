"""The paper's measures of a network's hidden layers: stable rank, spread of norms, and the Lipschitz bound."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

HiddenStates = Callable[[Tensor], list[Tensor]]
"""From (n, dimensions) coordinates to each layer's (n, width) output."""

_DIFFERENCE = 2**-13


def stable_ranks(features: Tensor) -> tuple[float, float]:
    """The paper's Σ√λ / max √λ over the singular values λ, and the usual ‖X‖²_F / ‖X‖²₂."""
    squares = torch.linalg.eigvalsh(features.double().T @ features.double()).flip(0)[: len(features)]
    relative = squares / squares[0].clamp(min=1e-300)
    relative = torch.where(relative > 1e-14, relative, 0)  # the fourth root would make much of rounding
    return float((relative**0.25).sum()), float(relative.sum())


def norm_spread(features: Tensor) -> float:
    """(max - min) / max of the outputs' norms in each neighbourhood, averaged: the paper's Figure 15.

    `features` is (neighbourhood, member, width).
    """
    low, high = features.norm(dim=-1).aminmax(dim=1)
    return float(((high - low) / high.clamp(min=1e-30)).mean())


@torch.no_grad()
def layer_statistics(hidden_states: HiddenStates, points: Tensor, radius: float) -> dict[str, list[float]]:
    """Each layer's stable ranks over `points`, and its spread of norms within `radius` of some of them."""
    ranks = [stable_ranks(state) for state in hidden_states(points)]
    steps = torch.eye(points.shape[1], device=points.device) * radius
    patches = points[:: max(1, len(points) // 128), None] + torch.cat([0 * steps[:1], steps, -steps])
    spreads = [norm_spread(state.unflatten(0, patches.shape[:2])) for state in hidden_states(patches.flatten(0, 1))]
    return {
        "stable_rank_paper": [rank[0] for rank in ranks],
        "stable_rank_usual": [rank[1] for rank in ranks],
        "norm_spread": spreads,
    }


@torch.no_grad()
def lipschitz_bound(hidden_states: HiddenStates, points: Tensor) -> Tensor:
    """The Frobenius norm of the last hidden layer's Jacobian by position, at each point.

    Central differences cost two passes an axis whatever the width, and work through any kernel or encoding.
    """
    steps = torch.eye(points.shape[1], device=points.device) * _DIFFERENCE
    norms = []
    for chunk in points.split(4096):
        columns = [hidden_states(chunk + step)[-1] - hidden_states(chunk - step)[-1] for step in steps]
        norms.append(torch.cat(columns, dim=1).norm(dim=1) / (2 * _DIFFERENCE))
    return torch.cat(norms)
