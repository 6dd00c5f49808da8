"""The one MLP that serves every activation."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from nerf_activations.errors import check_range
from nerf_activations.networks.activations import Activation, Formula, Tuning, get_activation
from nerf_activations.networks.backend import Kernels, choose_kernels
from nerf_activations.networks.initialisation import Init, initialise
from nerf_activations.networks.optimiser import Group
from nerf_activations.networks.tracing import scalar_source, tolerates_error


def skip_layer(num_layers: int) -> int | None:
    """The layer that sees the input again: the middle one, in networks of four layers or more."""
    return num_layers // 2 if num_layers >= 4 else None


def activate(activation: Activation, x: Tensor, values: Tensor, kernels: Kernels) -> Tensor:
    """The formula at `x`, with the parameters `values`."""
    wanted = choose_kernels(kernels, values) == "triton" and x.numel() and not values.requires_grad
    if wanted and (source := scalar_source(activation)):
        from nerf_activations.networks.gpu.activation import fused_activation

        return fused_activation(source, values, x)
    return activation(x.to(values.dtype), *values)  # in bf16 each of the formula's steps would round


class CoordinateMLP(nn.Module):
    """`num_layers` activated layers of `layer_width` units, then a linear output.

    Under autocast the products run in bf16, except those with the coordinates. The output is float32.

    Args:
        activation: A name, `module:object`, `file.py:object`, or the formula itself.
        parameters: The activation's parameters, where they differ from its defaults.
        learn_parameters: Let each layer learn a positive factor on each of those parameters.
        init: The initialisation. `ours` follows `tuning`, which by default is the activation's own.
        skip: Feed the input again to the middle layer.
        coordinates: How many leading inputs are raw coordinates in [-1, 1]; by default all, up to 4 inputs.
        extent: How far the signal reaches from 0 along each coordinate, where that is less than 1. For `ours`.
        kernels: `torch` gives plain torch, which second derivatives and `torch.func` need.

    >>> CoordinateMLP(2, 3, "gaussian", parameters={"a": 0.05})(torch.rand(10, 2)).shape
    torch.Size([10, 3])
    """

    base_values: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: str | Activation | Formula = "gaussian",
        num_layers: int = 4,
        layer_width: int = 128,
        *,
        parameters: Mapping[str, float] | None = None,
        learn_parameters: bool = False,
        init: Init = "ours",
        tuning: Tuning | None = None,
        skip: bool = True,
        coordinates: int | None = None,
        extent: Sequence[float] | None = None,
        kernels: Kernels = "auto",
    ) -> None:
        super().__init__()
        sizes = {"in_features": in_features, "out_features": out_features}
        for name, size in {**sizes, "num_layers": num_layers, "layer_width": layer_width}.items():
            check_range(name, size, 1)
        self.activation = get_activation(activation)
        self.tuning = tuning or self.activation.tuning
        self.in_features, self.kernels = in_features, kernels
        self.coordinates = (in_features if in_features <= 4 else 0) if coordinates is None else coordinates
        self.extent = [float(reach) for reach in extent or [1] * self.coordinates]
        if len(self.extent) != self.coordinates or not all(0 < reach < math.inf for reach in self.extent):
            raise ValueError(f"extent needs {self.coordinates} positive numbers, got {extent}")
        self.input_layers = {0, (skip and skip_layer(num_layers)) or 0}
        self.layers = [
            nn.Linear(
                in_features * (index in self.input_layers) + layer_width * (index > 0),
                layer_width if index < num_layers else out_features,
            )
            for index in range(num_layers + 1)
        ]
        self.linears = nn.ModuleList(self.layers)
        values = torch.tensor(list(self.activation.parameters(parameters).values())).repeat(num_layers, 1)
        self.register_buffer("base_values", values)
        learnt = learn_parameters and values.numel() > 0
        self.log_factors = nn.Parameter(torch.zeros_like(values)) if learnt else None
        initialise(self, init)

    @property
    def values(self) -> Tensor:
        """The activation's parameters, a row for each layer."""
        return self.base_values if self.log_factors is None else self.base_values * self.log_factors.exp()

    def forward(self, *inputs: Tensor) -> Tensor:
        """Map (..., in_features) to (..., out_features). Several inputs count as their concatenation."""
        batch = inputs[0].shape[:-1]
        if sum(x.shape[-1] for x in inputs) != self.in_features or any(x.shape[:-1] != batch for x in inputs):
            raise ValueError(f"expected {self.in_features} features, got {[tuple(x.shape) for x in inputs]}")
        output = self.layers[-1]
        kernels = choose_kernels(self.kernels, *inputs, output.weight)
        if kernels != "torch" and (source := scalar_source(self.activation)):
            rows = [x if x.dim() == 2 else x.reshape(-1, x.shape[-1]) for x in inputs]
            result = self._fused_on_cpu(source, rows) if kernels == "numba" else self._fused_on_gpu(source, rows)
            if result is not None:
                return result.view(*batch, output.out_features)
        (last,) = deque(self._states(torch.cat(inputs, dim=-1)), maxlen=1)
        return output(last).to(output.weight.dtype)

    @property
    def _weights(self) -> list[Tensor]:
        return [tensor for layer in self.layers for tensor in (layer.weight, layer.bias)]

    def _fused_on_cpu(self, source: str, rows: list[Tensor]) -> Tensor:
        from nerf_activations.networks.cpu.functions import ROUGH_ERROR
        from nerf_activations.networks.cpu.mlp import fused_mlp

        rough = tolerates_error(self.activation, ROUGH_ERROR)
        return fused_mlp(source, rough, self.coordinates, self.values, self._weights, *rows)

    def _fused_on_gpu(self, source: str, rows: list[Tensor]) -> Tensor | None:
        """None where the network does not fit on the chip, or learns its activation."""
        from nerf_activations.networks.gpu.mlp import Shape, fused_mlp

        device, (*hidden, output) = rows[0].device, self.layers
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32
        shape = Shape(self.in_features, output.in_features, output.out_features, len(hidden), max(self.input_layers))
        if self.log_factors is not None or not len(rows[0]) or not shape.suits(device, dtype):
            return None
        return fused_mlp(source, shape, self.coordinates, dtype, self.values, self._weights, *rows)

    def hidden_states(self, x: Tensor) -> list[Tensor]:
        """The output of each activated layer."""
        return list(self._states(x))

    def _states(self, x: Tensor) -> Iterator[Tensor]:
        state = x[..., :0]
        for index, (layer, values) in enumerate(zip(self.layers, self.values, strict=False)):
            if index in self.input_layers:
                exact, rest = self.coordinates, torch.cat([x[..., self.coordinates :], state], dim=-1)
                with torch.autocast(x.device.type, enabled=False):
                    sums = nn.functional.linear(
                        x[..., :exact].to(layer.bias.dtype), layer.weight[:, :exact], layer.bias
                    )
                if rest.shape[-1]:
                    sums = sums + nn.functional.linear(rest, layer.weight[:, exact:])
            else:
                sums = layer(state)
            yield (state := activate(self.activation, sums, values, self.kernels))

    def groups(self) -> list[Group]:
        """The parameters, for the optimiser. Layers that feed the activation learn in its unit."""
        units = [self.activation.unit] * (len(self.layers) - 1) + [0.5]
        groups = [Group([layer.weight, layer.bias], unit, True) for layer, unit in zip(self.layers, units, strict=True)]
        return groups if self.log_factors is None else [*groups, Group([self.log_factors], 0.1)]
