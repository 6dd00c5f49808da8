"""`ns-train`'s flags by their short names, checked without starting a run."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from nerf_activations.arguments import as_arguments, flag_names, full_names, parse
from nerf_activations.errors import UserError
from nerf_activations.plugin import methods

METHODS: dict[str, Any] = {
    str(spec.config.method_name): spec.config
    for spec in vars(methods).values()
    if isinstance(spec, methods.MethodSpecification)
}


def train_arguments(method: str, flags: Mapping[str, Any], data: Path) -> tuple[list[str], dict[str, Any]]:
    """The arguments of `ns-train` for these flags, and all the settings that they resolve to.

    `method` is one of ours, or an activation. A flag may be named by its last parts alone: `num-layers`.
    """
    if method not in METHODS:
        name = method.removesuffix("-nerf")
        method, flags = (
            (f"{name}-nerf", flags) if f"{name}-nerf" in METHODS else ("gaussian-nerf", {"activation": name, **flags})
        )
    default = copy.deepcopy(METHODS[method])
    arguments = as_arguments({**full_names(flags, flag_names(default)), "data": data})
    config = parse(default, arguments)
    if config.load_dir or config.load_checkpoint or config.load_config:
        raise UserError("a study trains each run from the start, so it takes no load- flags")
    config.resolve()
    settings = {**asdict(config.pipeline.model), **asdict(config.pipeline.datamanager.dataparser)}
    return [method, *arguments], {key: value for key, value in settings.items() if key not in ("_target", "data")}
