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
        # Each unit's bump or kink passes through a random point of the scene.
        on_coordinates = first.weight[:, :exact].normal_(0, unit * tuning.first)
        first.bias.copy_((on_coordinates * torch.empty_like(on_coordinates).uniform_(-0.85, 0.85)).sum(1))
        first.weight[:, exact:] *= 2
    for layer in hidden:
        width = layer.out_features
        layer.weight.zero_()  # the skip starts closed
        layer.bias.normal_(0, unit / 2)
        weights = layer.weight[:, -width:].normal_(0, unit * tuning.hidden / math.sqrt(width))
        if width > 2:  # most activations have a mean, which would push whole units out of range
            weights -= weights.mean(1, keepdim=True)
    output.weight.normal_(0, 0.3 / math.sqrt(output.in_features))
    output.bias.zero_()
