"""The radiance field: a trunk from position to density and features, and a colour head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from nerf_activations.errors import check_choice
from nerf_activations.networks.activations import get_activation
from nerf_activations.networks.backend import autocast, same_weights
from nerf_activations.networks.encoding import FrequencyEncoding
from nerf_activations.networks.optimiser import Group
from nerf_activations.networks.settings import BKAN, MAX_WIDTH, NetworkSettings, checked_source
from nerf_activations.rendering.thinning import thinned

Encoding = Literal["frequency", "none", "hash"]

_MAX_LOG_DENSITY = 15.0
_MAX_ROWS = 1 << 19
"""Samples that go through the networks at a time, where no gradient is kept."""


@dataclass
class FieldSettings(NetworkSettings):
    """A network's settings, and what makes a radiance field of it."""

    head_activation: str | None = None
    """The colour head's activation; by default the same."""
    encoding: Encoding = "frequency"
    """The encoding of positions. none drops the encoding of directions too."""
    num_frequencies: int | None = None
    """Octaves in the frequency encoding of positions; by default as many as the images resolve."""
    direction_frequencies: int = 4
    """Octaves in the encoding of directions."""
    feature_width: int | None = None
    """Values that the trunk hands to the head, the density among them."""
    head_width: int | None = None
    """Units in each of the head's hidden layers."""
    head_layers: int | None = None
    """The head's hidden layers: 2, or 1 for B-KAN."""
    direction_noise: float | None = None
    """Noise on the directions that the head sees in training, which fades to 0. By default 2 / √views."""

    def resolve_field(self) -> None:
        """As `resolve`, for all but those that follow the data or a checkpoint."""
        check_choice("encoding", self.encoding, get_args(Encoding))
        self.resolve(self.encoded)
        self.head_activation = checked_source(self.head_activation or self.activation)
        get_activation(self.head.formula_source)
        self.fill("feature_width", 16 if self.activation == BKAN else max(16, self.width // 4), 1, MAX_WIDTH)
        self.fill("head_width", max(32, self.width // 2), 1, MAX_WIDTH)
        self.fill("direction_frequencies", None, 0, 16)
        for name, limits in {"num_frequencies": (0, 16), "head_layers": (1, 3), "direction_noise": (0, 10)}.items():
            if getattr(self, name) is not None:
                self.fill(name, None, *limits)

    @property
    def encoded(self) -> bool:
        return self.encoding != "none"

    @property
    def head(self) -> NetworkSettings:
        same = self.head_activation == self.activation
        return replace(
            self,
            activation=self.head_activation or self.activation,
            activation_parameters=self.activation_parameters if same else "",
            num_layers=self.head_layers or 1,
            layer_width=self.head_width,
            hidden_scale=1.0,
        )


def _log_density(features: Tensor) -> Tensor:
    """The first feature, scaled so that a new field is a light fog."""
    return 2 * features[:, :1] + 1


class RadianceField(nn.Module):
    """Positions span [-1, 1], and density is per unit of that length.

    Args:
        settings: Resolved settings.
        hash_grid: For the `hash` encoding: maps positions to themselves and their features, `out_features` in all.
        extent: How far the scene reaches from 0 along each axis.
    """

    direction_noise: Tensor
    """The present spread of the noise on directions."""

    def __init__(
        self, settings: FieldSettings, hash_grid: nn.Module | None = None, extent: Sequence[float] = (1, 1, 1)
    ) -> None:
        super().__init__()
        assert settings.feature_width is not None and settings.num_frequencies is not None
        self.precision, encoded = settings.precision, settings.encoded
        self.encode_position = hash_grid or FrequencyEncoding(3, settings.num_frequencies * encoded, settings.kernels)
        self.encode_direction = FrequencyEncoding(3, settings.direction_frequencies * encoded, settings.kernels)
        inputs = getattr(self.encode_position, "out_features")  # noqa: B009
        self.trunk = settings.build(inputs, settings.feature_width, extent)
        self.head = settings.head.build(self.encode_direction.out_features + settings.feature_width, 3, ())
        self._first_noise = settings.direction_noise or 0
        self.register_buffer("direction_noise", torch.tensor(0.0), persistent=False)

    def advance(self, progress: float) -> None:
        """While directions are blurred, the field cannot explain away a wrong shape by colours that follow the view."""
        self.direction_noise.fill_(self._first_noise * (1 - progress))

    def features(self, positions: Tensor) -> Tensor:
        with autocast(self.precision, positions.device):
            return self.trunk(self.encode_position(positions))

    def log_density(self, positions: Tensor) -> Tensor:
        return _log_density(self.features(positions))[:, 0]

    def hidden_states(self, positions: Tensor) -> list[Tensor]:
        """The output of each of the trunk's layers, in float32."""
        return self.trunk.hidden_states(self.encode_position(positions))

    def _logits(self, positions: Tensor, directions: Tensor) -> Tensor:
        if len(positions) > _MAX_ROWS and not torch.is_grad_enabled():
            with same_weights({}):
                return torch.cat(list(map(self._logits, positions.split(_MAX_ROWS), directions.split(_MAX_ROWS))))
        features = self.features(positions)
        with autocast(self.precision, positions.device):
            colour = self.head(self.encode_direction(directions), features)
        return torch.cat([_log_density(features), colour], dim=1)

    def forward(self, positions: Tensor, directions: Tensor, gradient_share: float = 1.0) -> tuple[Tensor, Tensor]:
        """Density (n,) and colour (n, 3). The backward pass visits `gradient_share` of the samples."""
        if self.training and self._first_noise:
            directions = directions.addcmul(torch.randn_like(directions), self.direction_noise)
            directions = nn.functional.normalize(directions, dim=1)
        if gradient_share < 1 and torch.is_grad_enabled():
            count = max(1, round(gradient_share * len(positions)))
            logits = thinned(self._logits, (positions, directions), list(self.parameters()), count)
        else:
            logits = self._logits(positions, directions)
        log_density, colour = logits.split([1, 3], dim=1)
        # A sigmoid reaches black and white only in the limit, so it is stretched a little.
        return log_density[:, 0].clamp(-30, _MAX_LOG_DENSITY).exp(), colour.contiguous().sigmoid() * 1.002 - 0.001

    def normals(self, positions: Tensor) -> Tensor:
        """Unit vectors down the slope of the density."""
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.log_density(positions).sum(), positions)
        return -nn.functional.normalize(slope, dim=1)

    def groups(self) -> list[Group]:
        tables = list(self.encode_position.parameters())
        return [*self.trunk.groups(), *self.head.groups(), *([Group(tables, 1.0)] if tables else [])]
