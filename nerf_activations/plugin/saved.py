"""Open a saved run from Python."""

from pathlib import Path

from nerfstudio.utils.eval_utils import eval_setup

from nerf_activations.errors import UserError
from nerf_activations.plugin.pipeline import ActivationPipeline


def open_pipeline(config: Path) -> ActivationPipeline:
    """The model and the test views of a run's `config.yml`, with its latest weights, in eval mode."""
    pipeline = eval_setup(config)[1]
    if not isinstance(pipeline, ActivationPipeline):
        raise UserError(f"{config} is not a run of a nerf-activations method")
    return pipeline
