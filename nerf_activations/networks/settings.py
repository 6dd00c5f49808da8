"""The flags that describe a network, shared by `ns-train` and `fit`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import nn

from nerf_activations.errors import UserError, check_choice, check_range
from nerf_activations.networks.activations import Tuning, absolute_source, activation_names, get_activation
from nerf_activations.networks.backend import Kernels, Precision, choose_kernels, uses_bf16
from nerf_activations.networks.bkan import BKANLayer, Knots
from nerf_activations.networks.bkan_network import BKANNetwork
from nerf_activations.networks.initialisation import Init
from nerf_activations.networks.mlp import CoordinateMLP
from nerf_activations.networks.optimiser import Method
from nerf_activations.networks.tracing import scalar_source

BKAN = "bkan"
MAX_LAYERS, MAX_WIDTH, MAX_NODES = 256, 4096, 4096

Network = CoordinateMLP | BKANNetwork


@dataclass
class NetworkSettings:
    """A value of None follows the activation, and `resolve` fills it in."""

    activation: str = "gaussian"
    """A registered name (gaussian, quadratic, multi-quadratic, laplacian, super-gaussian, expsin, relu, prelu, sine,
    tanh, sigmoid, silu, softplus, finer, gabor, sinc), module:object, file.py:object, or bkan for B-KAN layers."""
    activation_parameters: str = ""
    """Parameters of the activation, or of B-KAN's basis, as a=0.05,b=2. Initial weights and rates stay as they
    are for the defaults, so this changes the network's bandwidth."""
    learn_parameters: bool = False
    """Let each layer of an MLP learn the activation's parameters."""
    num_layers: int = 8
    """Hidden layers. From 4 up, the middle one sees the input again."""
    layer_width: int | None = None
    """Units in a layer: 256, or 48 for B-KAN."""
    init: Init = "ours"
    """An MLP's initial weights: ours, torch's default, Xavier's, Kaiming's or SIREN's."""
    first_scale: float | None = None
    """For `ours`: the size of the weights on coordinates, in the activation's unit. Sets the first frequencies. By
    default it follows the activation and the size of the images."""
    hidden_scale: float | None = None
    """For `ours`: the spread of the other weights, in the activation's unit over the root of the fan-in."""
    basis: str = "bspline"
    """B-KAN's basis: bspline, or any activation."""
    knots: Knots = "shared"
    """B-KAN's shift and squeeze: trained for each edge, trained for each input, or fixed on a grid."""
    num_nodes: int = 5
    """B-KAN's nodes on each edge."""
    coordinate_nodes: int | None = None
    """B-KAN's nodes in a first layer that reads raw coordinates alone."""
    optimizer: Method = "soap"
    """SOAP or Muon on the layers' matrices with Adam on the rest, or Adam on everything."""
    learning_rate: float | None = None
    """The peak rate, in the activation's unit."""
    precision: Precision = "auto"
    """auto multiplies in bf16 where the hardware is fast at it. Coordinates stay in float32."""
    kernels: Kernels = "auto"
    """auto: Numba on the CPU, torch on a GPU. torch: the plain reference. triton: GPU kernels, with which
    training is not measured yet."""

    @property
    def formula_source(self) -> str:
        """The activation that the layers evaluate."""
        return self.basis if self.activation == BKAN else self.activation

    def resolve(self, encoded: bool, side: int | None = None) -> None:
        """Check every value and fill in those that follow the activation. Doing it again changes nothing.

        Args:
            encoded: Whether an encoding supplies the high frequencies.
            side: For a signal that is fitted point by point, the points along its longest side. A radiance field
                calls `fill_first_scale` once it has seen the data.
        """
        self.activation, self.basis = checked_source(self.activation), absolute_source(self.basis)
        formula, is_bkan = get_activation(self.formula_source), self.activation == BKAN
        values = formula.parameters(parse_parameters(self.activation_parameters))
        self.activation_parameters = ",".join(f"{name}={value!r}" for name, value in values.items())
        if not formula(torch.tensor([0.0, 0.1]), *map(torch.tensor, values.values())).isfinite().all():
            raise UserError(f"{self.formula_source} is not finite at or near 0 ({self.activation_parameters})")
        self.fill("layer_width", 48 if is_bkan else 256, 1, MAX_WIDTH)
        self.fill("num_layers", None, 1, MAX_LAYERS)
        self.fill("num_nodes", None, 1, MAX_NODES)
        detail = max(1.0, (side or 0) / 100)
        self.fill("coordinate_nodes", min(round(48 * detail), 512), 1, MAX_NODES)
        tuning = Tuning(rate=0.01) if is_bkan else formula.tuning
        if side is not None or self.first_scale is not None:
            self.fill_first_scale(encoded, 1 if encoded else detail / 2)
        self.fill("hidden_scale", tuning.hidden * (0.6 if encoded or side else 1), 0)
        size = 1.0 if is_bkan else math.sqrt(512 / max(512, self.width * self.num_layers))
        # A fit's gradients are far less noisy than a radiance field's, so it can take longer steps.
        boldness = 1 if not formula.is_bounded else 1.5 if is_bkan else 2
        unencoded = max(size, 0.5) if side is None else boldness
        self.fill("learning_rate", tuning.rate * size * (0.8 if encoded else unencoded), 0)
        for name, kind in {"init": Init, "knots": Knots, "optimizer": Method, "kernels": Kernels}.items():
            check_choice(name, getattr(self, name), get_args(kind))
        if is_bkan and (self.learn_parameters or self.init != "ours"):
            raise UserError("learn-parameters and init are for MLPs; B-KAN learns its squeeze, and has its own init")

    def fill_first_scale(self, encoded: bool, steepness: float = 1.0) -> None:
        """`steepness` is how much finer the signal is than those of 200 points, for which `Tuning.first` holds."""
        formula = get_activation(self.formula_source)
        # Steeper ramps add no detail, and would drown an encoding.
        steepness, beside_encoding = (max(1.0, steepness), 0.7) if formula.is_bounded else (1.0, 0.075)
        self.fill("first_scale", formula.tuning.first * steepness * (beside_encoding if encoded else 1), 0)

    def fill(self, name: str, default: float | None, low: float, high: float = math.inf) -> None:
        """Give a field its default if it has no value, and check its range."""
        if getattr(self, name) is None:
            setattr(self, name, default if not isinstance(default, float) else float(f"{default:.4g}"))
        check_range(name.replace("_", "-"), getattr(self, name), low, high)

    @property
    def width(self) -> int:
        assert self.layer_width is not None, "the settings are not resolved"
        return self.layer_width

    @property
    def rate(self) -> float:
        assert self.learning_rate is not None, "the settings are not resolved"
        return self.learning_rate

    def build(self, in_features: int, out_features: int, extent: Sequence[float]) -> Network:
        """The network for inputs that start with raw coordinates, which reach as far from 0 as `extent` says."""
        coordinates = len(extent)
        parameters = parse_parameters(self.activation_parameters)
        assert self.hidden_scale is not None and self.coordinate_nodes is not None
        if self.activation != BKAN:
            assert self.first_scale is not None
            return CoordinateMLP(
                in_features, out_features, self.activation, self.num_layers, self.width, parameters=parameters,
                learn_parameters=self.learn_parameters, init=self.init, coordinates=coordinates, kernels=self.kernels,
                tuning=Tuning(self.first_scale, self.hidden_scale, self.rate), extent=extent,
            )  # fmt: skip
        first_nodes = self.coordinate_nodes if coordinates == in_features else self.num_nodes

        def make_layer(inputs: int, outputs: int, first: bool) -> BKANLayer:
            nodes = first_nodes if first else self.num_nodes
            wiggle = 1.0 if first and coordinates == in_features else 0.3  # with no encoding, detail starts here
            return BKANLayer(
                inputs,
                outputs,
                nodes,
                self.basis,
                self.knots,
                parameters=parameters,
                wiggle=wiggle,
                kernels=self.kernels,
            )

        return BKANNetwork(in_features, out_features, self.num_layers, self.width, make_layer, coordinates > 0)

    def describe(self) -> str:
        kind = f"B-KAN ({self.basis}, {self.knots} knots)" if self.activation == BKAN else self.activation
        return f"{kind} {self.num_layers}×{self.layer_width}"

    def describe_path(self, device: torch.device) -> str:
        """The device, the kernels and the precision in use."""
        kernels: str = choose_kernels(self.kernels, torch.empty(0, device=device))
        if kernels != "torch" and scalar_source(get_activation(self.formula_source)) is None:
            kernels = "torch (the activation cannot be traced)"
        where = f"{torch.get_num_threads()} CPU threads" if device.type == "cpu" else str(device)
        return f"{where}, {kernels} kernels, {'bf16' if uses_bf16(self.precision, device) else 'float32'} products"


def checked_source(source: str) -> str:
    """An activation's source, or `bkan`, in a form that is valid from any folder."""
    if ":" not in source:
        check_choice("activation", source, [*activation_names(), BKAN])
    return absolute_source(source)


def parse_parameters(text: str) -> dict[str, float]:
    """`a=0.05,b=2` as a dictionary."""
    try:
        values = {name: float(value) for name, value in (item.split("=") for item in text.replace(",", " ").split())}
    except ValueError:
        raise UserError(f"activation-parameters must look like a=0.05,b=2, not {text!r}") from None
    for name, value in values.items():
        check_range(f"activation parameter {name}", value, -1e12, 1e12)
    return values


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
