"""The activations: one formula each, and the registry that finds them by name."""

from __future__ import annotations

import functools
import importlib
import inspect
import runpy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, abs, cos, exp, relu, rsqrt, sigmoid, sin, tanh, where
from torch.nn.functional import softplus

from nerf_activations.errors import UserError, check_choice

ENTRY_POINT_GROUP = "nerf_activations.activations"

Formula = Callable[..., Tensor]
"""`formula(x, a=0.1, ...)`: elementwise in `x`, with a numeric default for each parameter."""


@dataclass(frozen=True)
class Tuning:
    """Initialisation and learning rate, in multiples of the activation's `unit`."""

    first: float = 12.0
    """Root mean square of the weights on raw coordinates, which span [-1, 1]."""
    hidden: float = 1.5
    """Standard deviation of the other weights, times the root of the fan-in."""
    rate: float = 0.0125
    """Peak learning rate."""


@dataclass(frozen=True)
class Activation:
    """A formula, with the settings that suit it."""

    formula: Formula
    tuning: Tuning = Tuning()

    @functools.cached_property
    def defaults(self) -> dict[str, float]:
        """The formula's parameters: its arguments after `x` whose default is a number."""
        try:
            arguments = list(inspect.signature(self.formula).parameters.values())[1:]
        except ValueError:  # built-ins such as torch.sin have no signature
            return {}
        return {arg.name: float(arg.default) for arg in arguments if type(arg.default) in (int, float)}

    @functools.cached_property
    def unit(self) -> float:
        """The change of input that moves the output by 1 where it is steepest within two such units of 0.

        Measured at the default parameters. It is 1 for ReLU, 1/a for sin(ax), and 1.65a for the Gaussian.
        """
        reach = torch.logspace(-16, 12, 8192, base=2, dtype=torch.float64)
        x = torch.stack([-reach, reach])
        with torch.enable_grad():
            (slope,) = torch.autograd.grad(self(x.requires_grad_() * 1).sum(), x)
        steepest = slope.abs().amax(0).cummax(0).values
        return float(f"{1 / steepest[(steepest * reach >= 2).int().argmax()]:.3g}")

    @functools.cached_property
    def is_wave(self) -> bool:
        """Whether it still rises and falls far from 0."""
        slopes = self(torch.linspace(10, 30, 201) * self.unit).diff()
        return bool(slopes.max() > 0.02 and slopes.min() < -0.02)

    @functools.cached_property
    def is_bounded(self) -> bool:
        """Whether it stays small far from 0, as ReLU does not."""
        return bool(self(torch.tensor([-30.0, 30.0]) * self.unit).abs().max() < 10)

    def parameters(self, changes: Mapping[str, float] | None = None) -> dict[str, float]:
        """The defaults, with `changes` applied."""
        for name in changes or {}:
            check_choice("activation parameter", name, self.defaults)
        return {**self.defaults, **(changes or {})}

    def __reduce__(self) -> tuple[Any, ...]:
        """Built-in formulas are lambdas, so they are pickled by name."""
        name = next((name for name in BUILT_IN if _REGISTRY[name] == self), None)
        return (get_activation, (name,)) if name else (Activation, (self.formula, self.tuning))

    def __call__(self, x: Tensor, *values: Tensor) -> Tensor:
        """The formula at `x`. `values` are its parameters in order; the defaults if left out."""
        values = values or tuple(x.new_full((), value) for value in self.defaults.values())
        return self.formula(x, **dict(zip(self.defaults, values, strict=True)))


_RECTIFIER = Tuning(first=8.0, rate=0.02)
_WAVE = Tuning(first=10.0, rate=0.013)
_STEP = Tuning(first=16.0, rate=0.02)

_REGISTRY: dict[str, Activation] = {
    # "Beyond Periodicity", Table 1
    "gaussian": Activation(lambda x, a=0.1: exp(-(x**2) / (2 * a**2))),
    "quadratic": Activation(lambda x, a=10.0: 1 / (1 + (a * x) ** 2)),
    "multi-quadratic": Activation(lambda x, a=20.0: rsqrt(1 + (a * x) ** 2), Tuning(rate=0.015)),
    "laplacian": Activation(lambda x, a=0.1: exp(-abs(x) / a), Tuning(rate=0.016)),
    "super-gaussian": Activation(lambda x, a=0.15, b=2.0: exp(-b * x**2 / (2 * a**2))),
    "expsin": Activation(lambda x, a=10.0: exp(-sin(a * x)), Tuning(first=14.0, rate=0.0125)),
    # its baselines
    "relu": Activation(lambda x: relu(x), _RECTIFIER),
    "prelu": Activation(lambda x, a=0.25: where(x > 0, x, a * x), _RECTIFIER),
    "sine": Activation(lambda x, a=30.0: sin(a * x), _WAVE),
    "tanh": Activation(lambda x: tanh(x), _STEP),
    "sigmoid": Activation(lambda x: sigmoid(x), _STEP),
    "silu": Activation(lambda x: x * sigmoid(x), Tuning(rate=0.02)),
    "softplus": Activation(lambda x, a=10.0: softplus(a * x) / a, _RECTIFIER),
    # later rivals: FINER, the real Gabor wavelet of WIRE, and sin(ax)/ax
    "finer": Activation(lambda x, a=30.0: sin(a * (abs(x) + 1) * x), _WAVE),
    "gabor": Activation(lambda x, a=10.0, b=5.0: cos(a * x) * exp(-((b * x) ** 2))),
    "sinc": Activation(lambda x, a=30.0: sin(abs(a * x) + 1e-4) / (abs(a * x) + 1e-4)),
    # the cubic B-spline of support [-2, 2], B-KAN's usual basis
    "bspline": Activation(lambda x: (relu(2 - (r := abs(x))) ** 3 - 4 * relu(1 - r) ** 3) / 6),
}
BUILT_IN = tuple(_REGISTRY)


def register_activation(name: str, formula: Formula, tuning: Tuning | None = None) -> Activation:
    """Make `formula` available as `name`, and return it with its tuning.

    >>> bump = register_activation("bump", lambda x, a=10.0: 1 / torch.cosh(a * x))
    """
    if name in BUILT_IN or name == "bkan" or ":" in name:
        raise UserError(f"cannot register an activation as {name!r}: the name is built in, or has a colon")
    _REGISTRY[name] = _checked(name, Activation(formula, tuning or Tuning()))
    return _REGISTRY[name]


def activation_names() -> list[str]:
    """The names that are built in, registered, or offered by installed packages."""
    return list(dict.fromkeys([*_REGISTRY, *sorted(entry_points(group=ENTRY_POINT_GROUP).names)]))


def get_activation(source: str | Activation | Formula) -> Activation:
    """Find an activation from a name, `module:object`, `file.py:object`, or the formula itself."""
    if not isinstance(source, str):
        return _checked(repr(source), source)
    if source in _REGISTRY:
        return _REGISTRY[source]
    if ":" in source:
        return _load(absolute_source(source))
    check_choice("activation", source, activation_names())
    return _checked(source, entry_points(group=ENTRY_POINT_GROUP)[source].load())


def source_file(source: str) -> Path | None:
    """The file of a `file.py:object` source; None for any other kind."""
    place = source.rpartition(":")[0]
    return Path(place).expanduser().resolve() if place.endswith(".py") else None


def absolute_source(source: str) -> str:
    """The same source, valid from any working directory."""
    file = source_file(source)
    return source if file is None else f"{file}:{source.rpartition(':')[2]}"


@functools.cache
def _load(source: str) -> Activation:
    place, _, name = source.rpartition(":")
    try:
        names = runpy.run_path(place) if source_file(source) else vars(importlib.import_module(place))
    except Exception as error:
        raise UserError(f"cannot load activation {source!r}: {type(error).__name__}: {error}") from error
    check_choice(f"object in {place}", name, (key for key, value in names.items() if callable(value)))
    return _checked(source, names[name])


def _checked(label: str, found: Activation | Formula) -> Activation:
    """`found` as an Activation, once it has shown itself to be a differentiable elementwise function."""
    if isinstance(found, type):
        found = found()
    if isinstance(found, torch.nn.Module) and list(found.parameters()):
        raise UserError(f"activation {label} has weights of its own; write it as a function f(x, a=1.0) instead")
    activation = found if isinstance(found, Activation) else Activation(found)
    x = torch.linspace(-0.3, 0.4, 6).view(2, 3)
    try:
        together, apart = activation(x.clone()), torch.stack([activation(item) for item in x.view(6, 1, 1)])
        fine = together.shape == x.shape and torch.allclose(together, apart.view(2, 3), atol=1e-5)
        fine = fine and 0 < activation.unit < torch.inf
    except Exception as error:
        raise UserError(f"activation {label} fails on a tensor: {type(error).__name__}: {error}") from error
    if not fine:
        raise UserError(f"activation {label} must be elementwise, with a finite slope that is not 0 everywhere")
    return activation
