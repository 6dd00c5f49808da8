"""Initial weights of a `CoordinateMLP`."""

from __future__ import annotations

import math, os
from typing import TYPE_CHECKING, Literal, get_args

import torch
from torch import nn

from nerf_activations.errors import check_choice

if TYPE_CHECKING:
    from nerf_activations.networks.mlp import CoordinateMLP

Init = Literal["ours", "torch", "xavier", "kaiming", "siren"]
K = dict(enc=2.0, skip=0.0, bias=0.5, out=0.3, center=1, decay=1.0)


@torch.no_grad()
def initialise(network: CoordinateMLP, init: Init) -> None:
    """Set the weights of a network that torch has just built."""
    check_choice("init", init, get_args(Init))
    if init == "ours":
        _ours(network)


def _ours(network: CoordinateMLP) -> None:
    unit, tuning, exact = network.activation.unit, network.tuning, network.coordinates
    n = network.in_features
    for index, layer in enumerate(network.layers[:-1]):
        layer.weight.normal_(0, unit * tuning.hidden / math.sqrt(layer.out_features if index else n))
        layer.bias.normal_(0, unit * K["bias"])
        if index in network.input_layers:
            if exact and n > exact:
                octave = torch.arange(n - exact) // (2 * exact)
                layer.weight[:, exact:n] *= K["enc"] * K["decay"] ** octave
            if index:
                layer.weight[:, :n] *= K["skip"]
            elif exact:
                layer.weight[:, :exact].normal_(0, unit * tuning.first)
                centres = torch.empty(layer.out_features, exact).uniform_(-1, 1) * K.get("spread", 0.7)
                layer.bias.copy_(-(layer.weight[:, :exact] * centres).sum(1))
        if index and K["center"]:
            hidden = layer.weight[:, -layer.out_features:]
            hidden -= hidden.mean(1, keepdim=True)
    output = network.layers[-1]
    output.weight.normal_(0, K["out"] / math.sqrt(output.in_features))
    output.bias.zero_()
