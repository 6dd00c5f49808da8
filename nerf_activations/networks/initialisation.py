"""Initial weights of a `CoordinateMLP`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal, get_args

import torch
from torch import nn

from nerf_activations.errors import check_choice

if TYPE_CHECKING:
    from nerf_activations.networks.mlp import CoordinateMLP

Init = Literal["ours", "torch", "xavier", "kaiming", "siren"]

_SIREN_OMEGA = 30.0
_STEEPEST = 1.2
"""Units of the activation from one place of the first layer to the next. Steeper bumps would leave gaps."""


@torch.no_grad()
def initialise(network: CoordinateMLP, init: Init) -> None:
    """Set the weights of a network that torch has just built. All but `ours` keep torch's biases."""
    check_choice("init", init, get_args(Init))
    if init == "ours":
        _ours(network)
    for index, layer in enumerate(network.layers):
        if init == "xavier":
            nn.init.xavier_normal_(layer.weight)
        elif init == "kaiming":
            nn.init.kaiming_normal_(layer.weight)
        elif init == "siren":
            limit = math.sqrt(6 / layer.in_features) / _SIREN_OMEGA if index else 1 / layer.in_features
            layer.weight.uniform_(-limit, limit)


def _ours(network: CoordinateMLP) -> None:
    """One scheme for all activations, in multiples of each one's unit."""
    unit, tuning = network.activation.unit, network.tuning
    (first, *hidden, output), exact = network.layers, network.coordinates
    first.weight.normal_(0, unit * tuning.hidden / math.sqrt(first.in_features))
    first.bias.normal_(0, unit / 2)
    if exact:
        _place_units(network)
    for layer in hidden:
        width = layer.out_features
        layer.weight.zero_()  # the skip starts closed
        layer.bias.normal_(0, unit / 2)
        weights = layer.weight[:, -width:].normal_(0, unit * tuning.hidden / math.sqrt(width))
        if width > 2:  # most activations have a mean, which would push whole units out of range
            weights -= weights.mean(1, keepdim=True)
    output.weight.normal_(0, 0.3 / math.sqrt(output.in_features))
    output.bias.zero_()


def _place_units(network: CoordinateMLP) -> None:
    """Stand the first layer's bumps or kinks in even rows along the axes.

    The next layer can then draw any profile along each axis, which units in random directions do not allow.
    Beside an encoding, half of the units stay broad and lie at random, so that they mostly read the encoding.
    """
    first, activation, dimensions = network.layers[0], network.activation, network.coordinates
    weights, extent = first.weight[:, :dimensions], torch.tensor(network.extent)
    weights.normal_(0, activation.unit * network.tuning.first / 6)
    centres = torch.empty_like(weights).uniform_(-0.8, 0.8) * extent

    count = first.out_features - (first.in_features > dimensions) * first.out_features // 2
    ends = 2 * extent.cumsum(0)  # the axes, laid end to end
    spacing = float(ends[-1]) / count
    places = (torch.arange(count) + 0.5) * spacing
    axes = torch.searchsorted(ends, places)
    centres[:count] = 0.95 * (places - ends[axes] + extent[axes])[:, None]
    slopes = torch.randn(count).sign() * network.tuning.first * math.sqrt(dimensions)
    if activation.is_wave:  # shifted copies of one wave are not independent
        slopes *= torch.randn(count).mul(0.7).exp()
    else:
        slopes.clamp_(-_STEEPEST / spacing, _STEEPEST / spacing)
    weights[:count] = torch.eye(dimensions)[axes] * activation.unit * slopes[:, None]
    first.bias.copy_(-(weights * centres).sum(1))
