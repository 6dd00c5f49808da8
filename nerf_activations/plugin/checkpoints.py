"""The checkpoint format, and the check that a checkpoint is of the field that the flags describe."""

from __future__ import annotations

import io
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from nerf_activations.errors import UserError
from nerf_activations.files import write_whole
from nerf_activations.networks.activations import Activation, get_activation
from nerf_activations.networks.settings import BKAN
from nerf_activations.plugin.model_config import LATER_SETTINGS, ActivationModelConfig

FORMAT_VERSION = 3
"""Of `config.yml` and of checkpoints. A change that older files cannot meet needs a new number and a migration."""

HEADER = "nerf_activations"
"""The key of our header among the pipeline's weights, the one part of a checkpoint that `ns-eval` passes on."""


def check_version(version: object, what: str) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{what} has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade nerf-activations"
        )


def _probe(activation: Activation) -> torch.Tensor:
    """A formula's values, at parameters that do not depend on its defaults."""
    points = torch.tensor([-3.1, -0.7, -0.09, -0.013, 0.004, 0.03, 0.21, 1.3], dtype=torch.float64)
    return activation(points, *(points.new_tensor(0.7) for _ in activation.defaults))


def header(config: ActivationModelConfig) -> dict[str, Any]:
    """All that gives the weights their meaning."""
    names = ["activation", "head_activation", "activation_parameters", "learn_parameters", "num_layers", "layer_width"]
    names += ["feature_width", "head_width", "head_layers", "encoding", "sampler"]
    names += ["num_frequencies", "direction_frequencies"] * config.encoded
    names += ["grid_resolution"] * (config.sampler == "occupancy")
    names += ["hash_log2_size"] * (config.encoding == "hash")
    names += ["hash_implementation"] * (config.encoding == "hash" or config.sampler == "proposal")
    names += ["basis", "knots", "num_nodes", "coordinate_nodes"] * (BKAN in (config.activation, config.head_activation))
    # A user's file may move, so its folder is left out; the formula's values tell whether it is the same.
    flags = {name: re.sub(r".*[/\\]", "", str(getattr(config, name))) for name in names}
    measured = "num_frequencies", "grid_resolution", "first_scale", *LATER_SETTINGS
    return {
        "version": FORMAT_VERSION,
        "flags": flags,
        "formulas": torch.stack([_probe(get_activation(each.formula_source)) for each in (config, config.head)]),
        "measured": {name: getattr(config, name) for name in measured},
    }


def _checked(saved: dict[str, Any] | None) -> dict[str, Any]:
    if saved is None:
        raise UserError("the checkpoint was not written by a nerf-activations method")
    check_version(saved["version"], "the checkpoint")
    flags = {"head_layers": str(LATER_SETTINGS["head_layers"])} | saved["flags"]
    return saved | {"flags": flags, "measured": LATER_SETTINGS | saved["measured"]}


def check_fits(saved: dict[str, Any] | None, config: ActivationModelConfig) -> None:
    """Refuse a checkpoint of another field, and name the differences."""
    saved, own = _checked(saved), header(config)
    differences = [
        f"{name.replace('_', '-')} is {value} in the checkpoint and {own['flags'][name]} here"
        for name, value in saved["flags"].items()
        if own["flags"].get(name, value) != value
    ]
    if differences:
        raise UserError(f"the checkpoint does not fit the flags: {'; '.join(differences)}")
    if not torch.allclose(saved["formulas"], own["formulas"], atol=1e-6, equal_nan=True):
        raise UserError(f"the formula of {config.formula_source} is not the one that the checkpoint was trained with")


def adopt_measured(state: dict[str, Any], config: ActivationModelConfig) -> None:
    """Take from a checkpoint the settings that its run measured on the data, unless the user gave them."""
    for name, value in _checked(state.get("pipeline", {}).get(HEADER))["measured"].items():
        config.fill(name, value, 0)
    config.fill_first_scale(config.encoded)  # where a checkpoint lacks it, it did not follow the data


def saved_steps(folder: Path) -> list[int]:
    """The steps of a folder's checkpoints, in order. Other files in it are passed over."""
    names = (re.fullmatch(r"step-(\d+)\.ckpt", path.name) for path in folder.glob("step-*.ckpt"))
    return sorted(int(name[1]) for name in names if name)


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09d}.ckpt"


def save(state: dict[str, Any], folder: Path, only_latest: bool) -> None:
    """Older checkpoints go only once the new one is whole. nerfstudio allows no other file in `folder`."""
    content = io.BytesIO()
    torch.save(state, content)
    write_whole(checkpoint_path(folder, state["step"]), content.getvalue(), via=folder.parent)
    for step in saved_steps(folder) if only_latest else ():
        if step < state["step"]:
            checkpoint_path(folder, step).unlink()


def load(path: Path) -> dict[str, Any]:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"cannot read the checkpoint {path}: {str(error).partition(chr(10))[0]}") from error
