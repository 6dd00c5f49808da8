"""Open a saved run from Python."""

from pathlib import Path

from nerfstudio.utils.eval_utils import eval_setup

from nerf_activations.errors import UserError
from nerf_activations.plugin.model import ActivationModel


def open_model(config: Path) -> ActivationModel:
    """The model of a run's `config.yml`, with its latest weights, in eval mode."""
    model = eval_setup(config, test_mode="inference")[1].model
    if not isinstance(model, ActivationModel):
        raise UserError(f"{config} is not a run of a nerf-activations method")
    return model
