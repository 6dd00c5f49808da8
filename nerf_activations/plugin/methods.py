"""The methods that `ns-train` lists. Each is the same config with another default activation."""

from nerfstudio.plugins.types import MethodSpecification

from nerf_activations.plugin.model_config import ActivationModelConfig
from nerf_activations.plugin.pipeline import ActivationPipelineConfig
from nerf_activations.plugin.trainer_config import ActivationTrainerConfig


def _method(activation: str, description: str) -> MethodSpecification:
    pipeline = ActivationPipelineConfig(model=ActivationModelConfig(activation=activation))
    return MethodSpecification(
        ActivationTrainerConfig(method_name=f"{activation}-nerf", pipeline=pipeline), description
    )


gaussian = _method("gaussian", "NeRF with the Gaussian activation exp(-x²/2a²).")
quadratic = _method("quadratic", "NeRF with the quadratic activation 1/(1+(ax)²).")
multi_quadratic = _method("multi-quadratic", "NeRF with the multi-quadratic activation 1/√(1+(ax)²).")
laplacian = _method("laplacian", "NeRF with the Laplacian activation exp(-|x|/a).")
super_gaussian = _method("super-gaussian", "NeRF with the super-Gaussian activation exp(-x²/2a²)^b.")
expsin = _method("expsin", "NeRF with the ExpSin activation exp(-sin ax).")
sine = _method("sine", "NeRF with SIREN's activation sin(ax).")
relu = _method("relu", "NeRF with ReLU: the baseline, with the same sampler, optimiser and budget as the others.")
bkan = _method("bkan", "NeRF made of B-KAN layers, which learn a function on every edge.")
