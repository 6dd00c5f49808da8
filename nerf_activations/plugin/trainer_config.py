"""The top of `config.yml`: what `ns-train` resolves before a run, and how a saved run finds its parts again."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from nerfstudio.configs.base_config import LocalWriterConfig, LoggingConfig, ViewerConfig
from nerfstudio.engine.trainer import TrainerConfig
from tyro.conf import Suppress

from nerf_activations.errors import UserError, check_choice, check_range, one_line_errors
from nerf_activations.files import write_whole
from nerf_activations.networks.activations import source_file
from nerf_activations.plugin import callers, checkpoints
from nerf_activations.plugin.pipeline import ActivationPipelineConfig
from nerf_activations.plugin.splits import DATA_VARIABLE
from nerf_activations.plugin.trainer import ActivationTrainer

_SOURCE_FIELDS = ("activation", "head_activation", "basis")


@dataclass
class ActivationTrainerConfig(TrainerConfig):
    """Train a radiance field with a chosen activation."""

    _target: type = field(default_factory=lambda: ActivationTrainer)
    pipeline: ActivationPipelineConfig = field(default_factory=ActivationPipelineConfig)
    max_train_seconds: float | None = None
    """Train for this long instead of for a number of steps. Counts training alone, from the end of the first step."""
    max_num_iterations: int = 30_000
    """Steps in all, those of a resumed run included."""
    steps_per_save: int = 5000
    """Steps between checkpoints. One is also saved at the end, on Ctrl-C and on SIGTERM."""
    steps_per_eval_batch: int = 0
    """Steps between extra scores of the val rays; 0 for none."""
    steps_per_eval_image: int = 5000
    """Steps between val images in TensorBoard; 0 for none."""
    steps_per_eval_all_images: int = 0
    """Steps between scores of all val images; 0 for none."""
    curve_points: int = 10
    """How many times val PSNR is measured over the run, for the terminal, TensorBoard and history.json."""
    save_preview: bool = False
    """At the end, save preview.png: the first val view, with the truth on the left."""
    vis: Literal[
        "viewer", "wandb", "tensorboard", "comet", "viewer+wandb", "viewer+tensorboard", "viewer+comet", "viewer_legacy"
    ] = "viewer+tensorboard"
    """Where to show and log the run."""
    viewer: ViewerConfig = field(default_factory=lambda: ViewerConfig(websocket_host="127.0.0.1"))
    logging: LoggingConfig = field(
        default_factory=lambda: LoggingConfig(steps_per_log=50, local_writer=LocalWriterConfig(), profiler="none")
    )
    format_version: Suppress[int] = checkpoints.FORMAT_VERSION
    run_dir: Suppress[Path | None] = None
    """Where a saved config was found. Never saved itself."""
    optimizers: Suppress[dict[str, Any]] = field(default_factory=dict)
    gradient_accumulation_steps: Suppress[dict[str, int]] = field(default_factory=dict)
    mixed_precision: Suppress[bool] = False
    use_grad_scaler: Suppress[bool] = False
    log_gradients: Suppress[bool] = False
    load_scheduler: Suppress[bool] = True
    prompt: Suppress[str | None] = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs as `config.yml` is read: bind the config to the folder that it is in now."""
        self.__dict__.update(state)
        path = callers.evaluated_config_path() or callers.trained_config_path()
        if path is None or self.run_dir is not None:
            return
        with one_line_errors():
            checkpoints.check_version(self.format_version, str(path))
        self.run_dir = path.resolve().parent
        self.load_dir = self.load_checkpoint = None
        self.load_step = self.load_step if callers.evaluated_config_path() else None
        if steps := checkpoints.saved_steps(self.get_checkpoint_dir()):
            self.load_dir, self.load_step = self.get_checkpoint_dir(), self.load_step or steps[-1]
        elif callers.evaluated_config_path():
            raise SystemExit(f"error: there is no checkpoint in {self.get_checkpoint_dir()}")
        if self.pipeline.model.kernels == "triton" and not torch.cuda.is_available():
            self.pipeline.model.kernels = "auto"
        if moved := os.environ.get(DATA_VARIABLE):
            data = self.pipeline.datamanager
            self.data = data.data = data.dataparser.data = Path(moved).resolve()
        for name, _, kept in self._user_files():
            if kept.is_file():
                setattr(self.pipeline.model, name, f"{kept}:{getattr(self.pipeline.model, name).rpartition(':')[2]}")

    def _user_files(self) -> list[tuple[str, Path, Path]]:
        """The fields that name a user's file, with that file and the place of its copy in the run's folder."""
        files = ((name, source_file(getattr(self.pipeline.model, name))) for name in _SOURCE_FIELDS)
        return [(name, file, self.get_base_dir() / "code" / name / file.name) for name, file in files if file]

    def get_base_dir(self) -> Path:
        return self.run_dir or super().get_base_dir()

    def set_timestamp(self) -> None:
        """Left to `save_config`, which also claims the folder."""

    def print_to_terminal(self) -> None:
        """The trainer prints a few lines instead; `config.yml` has the rest."""

    def save_config(self) -> None:
        """`ns-train` calls this first. The file is written later, once the data and any checkpoint are accepted."""
        with one_line_errors():
            self.resolve()
        if self.timestamp == "{timestamp}":
            super().set_timestamp()
            self._claim_folder()

    def _claim_folder(self) -> None:
        """Runs that start in the same second get a folder each."""
        time = self.timestamp
        self.get_base_dir().parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(2):
            try:
                self.get_base_dir().mkdir()
                return
            except FileExistsError:
                self.timestamp = f"{time}_{number}"

    def resolve(self) -> None:
        """Check every value, and fill in all that do not follow the data."""
        if self.machine.device_type == "cuda" and not torch.cuda.is_available():
            self.machine.device_type = "cpu"
        check_choice("device-type", self.machine.device_type, ("cuda", "cpu"))
        if self.machine.num_devices > max(1, torch.cuda.device_count()):
            raise UserError(f"num-devices is {self.machine.num_devices}, with {torch.cuda.device_count()} GPUs here")
        if self.max_train_seconds is not None:
            check_range("max-train-seconds", self.max_train_seconds, 0.001)
        self.pipeline.model.resolve_model(self.machine.device_type, self.max_train_seconds)
        self.pipeline.datamanager.data = self.data or self.pipeline.datamanager.data
        self.pipeline.datamanager.resolve()
        self.data, self.output_dir = self.pipeline.datamanager.data, self.output_dir.resolve()
        check_range("max-num-iterations", self.max_num_iterations, 1)
        check_range("curve-points", self.curve_points, 0)
        check_range("logging.steps-per-log", self.logging.steps_per_log, 1)
        resumed, folder = self.checkpoint_to_resume(), self.get_checkpoint_dir()
        if (steps := checkpoints.saved_steps(folder)) and resumed != checkpoints.checkpoint_path(
            folder.resolve(), steps[-1]
        ):
            raise UserError(f"{folder} holds another run's checkpoint; give it to --load-dir, or change --timestamp")

    def checkpoint_to_resume(self) -> Path | None:
        if self.load_dir is None:
            return self.load_checkpoint and self.load_checkpoint.resolve()
        for folder in (self.load_dir, self.load_dir / self.relative_model_dir):
            if steps := checkpoints.saved_steps(folder):
                return checkpoints.checkpoint_path(
                    folder.resolve(), steps[-1] if self.load_step is None else self.load_step
                )
        raise UserError(f"there is no checkpoint in {self.load_dir}")

    def write(self) -> None:
        """Save `config.yml`, and a copy of any file that holds a user's activation."""
        for _, file, kept in self._user_files():
            write_whole(kept, file.read_bytes())
        saved = replace(self, run_dir=None, load_dir=None, load_step=None, load_checkpoint=None, load_config=None)
        saved.pipeline, saved.format_version = replace(self.pipeline, fresh=False), checkpoints.FORMAT_VERSION
        write_whole(self.get_base_dir() / "config.yml", yaml.dump(saved))
