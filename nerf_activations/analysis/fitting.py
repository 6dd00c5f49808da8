"""Encode an image or a 1-D signal as the weights of a network."""

from __future__ import annotations

import math
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from nerf_activations.analysis.images import over, read_rgba, to_image
from nerf_activations.analysis.metrics import SSIM_WINDOW, psnr, ssim
from nerf_activations.analysis.plots import plot_lipschitz, plot_signal
from nerf_activations.analysis.smoothness import layer_statistics, lipschitz_bound
from nerf_activations.errors import UserError, check_range
from nerf_activations.files import write_json
from nerf_activations.networks.backend import autocast
from nerf_activations.networks.encoding import FrequencyEncoding
from nerf_activations.networks.optimiser import Optimiser
from nerf_activations.networks.settings import MAX_WIDTH, NetworkSettings, count_parameters

FORMAT_VERSION = 1
MAX_POINTS = 1 << 24
SIGNAL_SUFFIXES = (".npy", ".txt", ".csv")
_CURVE_POINTS = 10


@dataclass
class FitSettings(NetworkSettings):
    """The network, and how long it trains."""

    num_layers: int = 4
    """Hidden layers."""
    layer_width: int | None = None
    """Units in a layer; by default the widest that --max-parameters allows."""
    max_parameters: int = 200_000
    """Sets the default width."""
    encoding: Literal["none", "frequency"] = "none"
    """The encoding of the coordinates."""
    max_train_seconds: float | None = None
    """Train for this long instead of for a number of steps. Counts from the end of the first step."""
    max_num_iterations: int = 3000
    """Steps to train for."""
    batch_size: int = 8192
    """Points in a step."""
    seed: int = 42
    """Of the initial weights and the batches."""


def read_signal(path: Path) -> Tensor:
    """An image as (height, width, 3) in [0, 1], or evenly spaced samples as (length, 1)."""
    if not path.is_file():
        raise UserError(f"{path} is not a file")
    if path.suffix.lower() not in SIGNAL_SUFFIXES:
        values = over(read_rgba(path))
    else:
        try:
            if path.suffix.lower() == ".npy":
                array = np.load(path).astype(np.float64)
            else:
                cells = (line.rstrip(",; \t") for line in path.read_text("utf-8-sig").strip().splitlines())
                array = np.array([float(cell.strip('"')) for cell in cells])
        except (ValueError, EOFError) as error:
            raise UserError(f"{path} must hold numbers alone, one to a line, with a decimal point: {error}") from None
        if array.squeeze().ndim != 1 or array.size < 2 or not np.isfinite(array).all() or not np.ptp(array):
            raise UserError(f"{path} must hold one column of finite numbers that vary; its shape is {array.shape}")
        values = torch.from_numpy(array.reshape(-1, 1))
    if (points := values[..., 0].numel()) > MAX_POINTS:
        raise UserError(f"{path} has {points:,} points; the limit is {MAX_POINTS:,}")
    return values


class SignalNetwork(nn.Module):
    """From coordinates, whose longest axis spans [-1, 1], to values in about [0, 1]."""

    def __init__(self, settings: FitSettings, shape: torch.Size) -> None:
        super().__init__()
        *sides, channels = shape
        octaves = max(1, round(math.log2(max(sides))) - 2) * (settings.encoding == "frequency")
        self.precision, self.encode = settings.precision, FrequencyEncoding(len(sides), octaves, settings.kernels)
        self.network = settings.build(self.encode.out_features, channels, [side / max(sides) for side in sides])

    def forward(self, points: Tensor) -> Tensor:
        with autocast(self.precision, points.device):
            return self.network(self.encode(points)) + 0.5

    def hidden_states(self, points: Tensor) -> list[Tensor]:
        return self.network.hidden_states(self.encode(points))


def resolve(settings: FitSettings, shape: torch.Size) -> FitSettings:
    """The settings with every value filled in for a signal of this shape."""

    def at_width(width: int) -> FitSettings:
        filled = replace(settings, layer_width=width)
        filled.resolve(settings.encoding != "none", max(shape[:-1]))
        return filled

    for name in ("max_num_iterations", "batch_size", "max_parameters"):
        check_range(name.replace("_", "-"), getattr(settings, name), 1)
    if settings.max_train_seconds is not None:
        check_range("max-train-seconds", settings.max_train_seconds, 0.001)
    if settings.layer_width is not None:
        return at_width(settings.layer_width)
    width = 0
    for step in (16, 1):  # the kernels work in blocks of 16
        while width + step <= MAX_WIDTH:
            if count_parameters(SignalNetwork(at_width(width + step), shape)) > settings.max_parameters:
                break
            width += step
        if width:
            return at_width(width)
    raise UserError(f"no network of {settings.num_layers} layers has as few as {settings.max_parameters} parameters")


@torch.no_grad()
def _predict(network: SignalNetwork, points: Tensor) -> Tensor:
    return torch.cat([network(chunk) for chunk in points.split(1 << 16)]).clamp(0, 1)


def train(network: SignalNetwork, points: Tensor, truth: Tensor, settings: FitSettings) -> list[dict[str, Any]]:
    """Minimise the squared error, in shuffled passes over the points. Returns the curve of PSNR over time."""
    groups = network.network.groups()
    optimiser = Optimiser(groups, settings.optimizer, settings.rate, settings.kernels, settings.precision)
    curve: list[dict[str, Any]] = []
    batches: list[Tensor] = []
    step, seconds, progress = 0, 0.0, 0.0
    while progress < 1:
        start = time.perf_counter()
        if not batches:
            order = torch.randperm(len(points), device=points.device)
            batches = list(order.tensor_split(-(-len(points) // settings.batch_size)))
        batch = batches.pop()
        loss = nn.functional.mse_loss(network(points.index_select(0, batch)), truth.index_select(0, batch))
        if not loss.isfinite():
            raise UserError(f"the loss is not finite at step {step}; try a lower --learning-rate")
        loss.backward()
        optimiser.step(step, progress)
        seconds += (time.perf_counter() - start) * (step > 0)
        step += 1
        before, budget = progress, settings.max_train_seconds
        progress = min(1, step / settings.max_num_iterations if budget is None else seconds / budget)
        if int(progress * _CURVE_POINTS) > int(before * _CURVE_POINTS):
            curve.append({"step": step - 1, "seconds": seconds, "psnr": psnr(_predict(network, points), truth)})
            print(f"{progress:4.0%}  step {step}  PSNR {curve[-1]['psnr']:.2f}", flush=True)
    return curve


def fit(path: Path, settings: FitSettings, output_dir: Path) -> dict[str, Any]:
    """Fit the signal in `path`; write `reconstruction.png`, `lipschitz.png` and `metrics.json`, and return the last."""
    signal = read_signal(path)
    settings, sides = resolve(settings, signal.shape), signal.shape[:-1]
    if path.resolve().parent == output_dir.resolve() and path.stem in ("reconstruction", "lipschitz"):
        raise UserError(f"the results would overwrite {path}; choose another --output-dir")
    if output_dir.is_file():
        raise UserError(f"the output folder {output_dir} is a file")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    low, span = (0.0, 1.0) if len(sides) == 2 else (float(signal.min()), float(signal.max() - signal.min()))
    truth = ((signal - low) / span).float().to(device)
    axes = [(2 * torch.arange(side, device=device) + 1 - side) / max(sides) for side in sides]
    points = torch.cartesian_prod(*axes).view(-1, len(sides))
    torch.manual_seed(settings.seed)
    network = SignalNetwork(settings, signal.shape).to(device)
    print(f"{settings.describe()}, {count_parameters(network):,} parameters; {settings.describe_path(device)}")
    curve = train(network, points, truth.flatten(0, -2), settings)

    output_dir.mkdir(parents=True, exist_ok=True)
    result = _predict(network, points).view(truth.shape)
    stride = -(-max(sides) // (384 if len(sides) == 2 else 4096))
    coarse = points.view(*sides, -1)[(slice(None, None, stride),) * len(sides)]
    bound = lipschitz_bound(network.hidden_states, coarse.flatten(0, -2)).view(coarse.shape[:-1])
    plot_lipschitz(bound.cpu()).savefig(output_dir / "lipschitz.png")
    if len(sides) == 2:
        result = (result * 255).round() / 255  # what is scored is what is saved
        to_image(result).save(output_dir / "reconstruction.png")
    else:
        values = result.cpu().double() * span + low
        plot_signal(signal, values).savefig(output_dir / "reconstruction.png")
        np.savetxt(output_dir / "reconstruction.txt", values.numpy())
    sample = points[torch.randperm(len(points), device=device)[:4096]]
    curve[-1]["layers"] = layer_statistics(network.hidden_states, sample, radius=2 / max(sides))
    metrics = {
        "version": FORMAT_VERSION,
        "psnr": psnr(result, truth),
        "ssim": ssim(result, truth) if len(sides) == 2 and min(sides) >= SSIM_WINDOW else None,
        "encoding": settings.encoding,
        "parameters": count_parameters(network),
        "steps": curve[-1]["step"] + 1,
        "train_seconds": curve[-1]["seconds"],
        "lipschitz_mean": float(bound.mean()),
        "settings": asdict(settings),
        "curve": curve,
    }
    write_json(output_dir / "metrics.json", metrics)
    return metrics
