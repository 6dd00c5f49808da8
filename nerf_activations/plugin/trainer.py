"""The training loop: a budget in steps or seconds, and a run that can be cut at any moment."""

from __future__ import annotations

import math
import shlex
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

import torch
from nerfstudio.engine.trainer import Trainer
from nerfstudio.utils import comms, writer
from nerfstudio.utils.misc import step_check
from nerfstudio.utils.rich_utils import CONSOLE

from nerf_activations.analysis.metrics import decibels
from nerf_activations.errors import UserError, one_line_errors
from nerf_activations.files import write_json
from nerf_activations.networks.settings import count_parameters
from nerf_activations.plugin import checkpoints, ranks
from nerf_activations.plugin.monitor import Monitor
from nerf_activations.plugin.pipeline import ActivationPipeline
from nerf_activations.plugin.stepping import Stepper

if TYPE_CHECKING:
    from nerf_activations.plugin.trainer_config import ActivationTrainerConfig

_READ_EVERY = 10
"""With fixed shapes, the most steps that are sent to the device before the host reads a result."""
_EMPTY_STEPS = 200
"""A field that has shown nothing for this many steps does not come back."""


class ActivationTrainer(Trainer):
    """Keeps nerfstudio's viewer, loggers and evaluation, and replaces its loop."""

    config: ActivationTrainerConfig
    pipeline: ActivationPipeline

    def __init__(self, config: ActivationTrainerConfig, local_rank: int = 0, world_size: int = 1) -> None:
        config.save_config()  # for callers other than ns-train; a second call changes nothing
        with CONSOLE.capture(), warnings.catch_warnings():  # its remarks are on a gradient scaler that we do not use
            warnings.simplefilter("ignore", FutureWarning)
            super().__init__(config, local_rank, world_size)
        if self.device.startswith("cuda"):
            torch.cuda.set_device(self.device)
        self.steps_done, self.seconds, self._empty_steps, self._saved_steps, self._signal = 0, 0.0, 0, 0, 0
        self._first_step: dict[str, float] = {}
        self._totals = {"rays": 0, "samples": 0}
        """Trained on since the start. With fixed shapes, a step that is read stands for those that were not."""
        self.stop_training = False

    @property
    def progress(self) -> float:
        budget = self.config.max_train_seconds
        return self.steps_done / self.config.max_num_iterations if budget is None else self.seconds / budget

    def setup(self, test_mode: Literal["test", "val", "inference"] = "val") -> None:
        with one_line_errors():
            path = self.config.checkpoint_to_resume()
            self._resumed = checkpoints.load(path) if path else None
            model = self.config.pipeline.model
            if self._resumed:
                checkpoints.adopt_measured(self._resumed, model)
            self.config.pipeline.fresh = path is None
            self.base_dir.mkdir(parents=True, exist_ok=True)
            super().setup(test_mode)
            if comms.is_main_process():
                self.config.write()
                self._introduce()

    def setup_optimizers(self) -> Any:
        """nerfstudio calls this between building the pipeline and starting the viewer: the time to load weights."""
        resumed, model = self._resumed, self.pipeline.model
        self.monitor = Monitor(self.pipeline, self.config.curve_points)
        if resumed:
            self.pipeline.load_pipeline(resumed["pipeline"], resumed["step"])
        else:
            self.pipeline.warm_up()
        self.stepper = Stepper(self.pipeline)
        if resumed:
            self._restore(resumed["step"] + 1, resumed["training"])
        ranks.copy_from_first(model)

    def _load_checkpoint(self) -> None:
        """Done in `setup_optimizers`."""

    def _introduce(self) -> None:
        config, data = self.config.pipeline.model, self.pipeline.datamanager
        cameras, parameters = data.train_dataset.cameras, count_parameters(self.pipeline.model)
        print(f"Field: {config.describe()}, encoding {config.encoding}, {parameters:,} parameters")
        size = f"{int(cameras.width[0])}×{int(cameras.height[0])}"
        views = f"{len(cameras)} training views of {size}, {len(data.eval_dataset)} val views"
        print(f"Data: {views}; {config.sampler} sampler")
        graphs = ", CUDA graphs" * (self.pipeline.fixed_shapes and self.device != "cpu")
        print(f"Path: {config.describe_path(torch.device(self.device))}{graphs}")
        if self.viewer_state is not None:
            print(*getattr(self.viewer_state, "viewer_info", []))

    def train(self) -> None:
        with one_line_errors():
            if comms.is_main_process():
                outputs = self.pipeline.datamanager.train_dataparser_outputs
                outputs.save_dataparser_transform(self.base_dir / "dataparser_transforms.json")
            self._init_viewer_state()
            if self.progress >= 1:
                print("The checkpoint has used the whole budget, so there is nothing to train.")
            with self._catching_signals():
                self._loop()
                if self.steps_done:
                    self.save_checkpoint(self.steps_done - 1)
        if comms.is_main_process():
            self._conclude()
        if self._signal:
            raise SystemExit(128 + self._signal)

    def _loop(self) -> None:
        self.pipeline.train()
        while True:
            signalled = self._signal or self.stop_training
            self.seconds, stop = ranks.largest([self.seconds, float(signalled)], self.device)
            if stop or self.progress >= 1:
                return
            if self.training_state == "paused":
                time.sleep(0.01)
                continue
            with self.train_lock:
                start, before = time.perf_counter(), self.steps_done
                metrics = self._train_steps()
                duration = time.perf_counter() - start
                if self._first_step:
                    self.seconds += duration
                else:  # it compiles kernels, so the clock starts after it
                    self._first_step = {"first_step_ended": time.time(), "first_step": duration}
                if comms.is_main_process():
                    self._report(self.step, duration / (self.steps_done - before), metrics)
            self._update_viewer_state(self.step)
            if getattr(self.viewer_state, "render_statemachines", None):
                time.sleep(0.001)  # or this thread takes the lock again before a waiting viewer wakes
            if step_check(self.step, self.config.steps_per_save):
                self.save_checkpoint(self.step)

    def _train_steps(self) -> dict[str, float]:
        """Take one step, or with fixed shapes all up to the next that is read. Returns the last one's results."""
        first = self.steps_done
        while True:
            self.step = self.steps_done
            results = self.stepper.take(self.step, self.progress)
            self.steps_done += 1
            if not (self.pipeline.fixed_shapes and self._first_step) or self._is_read(self.step):
                break
        metrics = dict(zip(results, torch.stack(list(results.values())).tolist(), strict=True))
        broken, opacity = ranks.largest([float(not math.isfinite(metrics["loss"])), metrics["opacity"]], self.device)
        self._empty_steps = self._empty_steps + self.steps_done - first if opacity < 0.01 else 0
        if broken:
            raise self._failure(f"the loss is not finite at step {self.step}")
        if self._empty_steps >= _EMPTY_STEPS:
            raise self._failure(f"the field has been empty since step {self.steps_done - self._empty_steps}")
        self.pipeline.size_batch(metrics["samples"] / metrics["rays"])
        for name in self._totals:
            self._totals[name] += round(metrics[name]) * (self.steps_done - first) * self.world_size
        return metrics

    def _is_read(self, step: int) -> bool:
        config = self.config
        evaluations = config.steps_per_eval_batch, config.steps_per_eval_image, config.steps_per_eval_all_images
        periods = _READ_EVERY, config.logging.steps_per_log, config.steps_per_save, *evaluations
        return self.progress >= 1 or any(step_check(step, period) for period in periods)

    def _failure(self, cause: str) -> UserError:
        steps = checkpoints.saved_steps(self.checkpoint_dir)
        kept = f"The checkpoint of step {steps[-1]} is kept" if steps else "No checkpoint was saved"
        return UserError(
            f"{cause}. {kept}. Try a lower --pipeline.model.learning-rate, or check the activation's range"
        )

    def _report(self, step: int, duration: float, metrics: dict[str, float]) -> None:
        psnr = decibels(metrics["squared_error"])
        self.monitor.measure(step, self.seconds, self.progress)
        self.monitor.show(step, self.seconds, self.progress, psnr)
        if step % self.config.logging.steps_per_log == 0:
            rays = self.world_size * metrics["rays"]
            writer.put_time(writer.EventName.TRAIN_RAYS_PER_SEC, rays / duration, step)
            writer.put_scalar("Train Loss", metrics["loss"], step)
            writer.put_dict("Train Loss Dict", {name: metrics[name] for name in metrics if "_loss" in name}, step)
            writer.put_scalar("Train Metrics Dict/psnr", psnr, step)
        self.eval_iteration(step)
        writer.write_out_storage()

    def save_checkpoint(self, step: int) -> None:
        if not comms.is_main_process() or self._saved_steps == self.steps_done:
            return
        model, data = self.pipeline.model, self.pipeline.datamanager
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise self._failure(f"the weights are not finite at step {step}")
        training: dict[str, Any] = {
            "seconds": self.seconds,
            "optimizer": self.config.pipeline.model.optimizer,
            "optimiser_state": self.stepper.optimiser.state_dict(),
            "error_map": data.error_map.state_dict(),
            "rays": data.get_train_rays_per_batch(),
            "random": {"cpu": torch.get_rng_state()},
            "curve": self.monitor.curve,
            "empty_steps": self._empty_steps,
            "totals": self._totals,
        }
        if self.device.startswith("cuda"):
            training["random"]["cuda"] = torch.cuda.get_rng_state()
        state = {"step": step, "pipeline": self.pipeline.checkpoint_state(), "training": training}
        checkpoints.save(state, self.checkpoint_dir, self.config.save_only_latest_checkpoint)
        self._saved_steps = self.steps_done
        history: dict[str, Any] = {"version": checkpoints.FORMAT_VERSION, "steps": self.steps_done}
        history["train_seconds"] = self.seconds
        history |= {"parameters": count_parameters(model), "statistics_seconds": self.monitor.statistics_seconds}
        history |= {**self._totals, **self._first_step, "curve": self.monitor.curve}
        write_json(self.base_dir / "history.json", history)

    def _restore(self, steps_done: int, training: dict[str, Any]) -> None:
        if training["optimizer"] != (wanted := self.config.pipeline.model.optimizer):
            raise UserError(f"optimizer is {training['optimizer']} in the checkpoint and {wanted} here")
        self.steps_done, self.seconds, self._empty_steps = steps_done, training["seconds"], training["empty_steps"]
        if steps_done - 1 in checkpoints.saved_steps(self.checkpoint_dir):
            self._saved_steps = steps_done
        self._totals |= training.get("totals", {})  # format 1 did not count
        self.stepper.optimiser.load_state_dict(training["optimiser_state"])
        self.pipeline.datamanager.error_map.load_state_dict(training["error_map"])
        self.pipeline.datamanager.set_train_rays_per_batch(training["rays"])
        # The budget may have changed, and with it how far along each point of the curve is.
        by_clock = self.config.max_train_seconds
        for point in training["curve"]:
            along = point["seconds"] / by_clock if by_clock else (point["step"] + 1) / self.config.max_num_iterations
            self.monitor.curve.append({**point, "progress": min(along, 1)})
        if not comms.is_main_process():
            torch.manual_seed(self.config.machine.seed + steps_done * self.world_size + comms.get_rank())
            return
        torch.set_rng_state(training["random"]["cpu"])
        if "cuda" in training["random"] and self.device.startswith("cuda"):
            torch.cuda.set_rng_state(training["random"]["cuda"])

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """Let Ctrl-C and SIGTERM end the loop between two steps."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = [signal.signal(number, lambda got, _: setattr(self, "_signal", got)) for number in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, handler)

    def _conclude(self) -> None:
        writer.write_out_storage()
        config = shlex.quote(str(self.base_dir / "config.yml"))
        if self._signal:
            saved = f"saved step {self.steps_done - 1}" if self.steps_done else "no step was taken"
            print(f"\nStopped; {saved}. To go on:\n  ns-train {self.config.method_name} --load-config {config}")
            return
        if self.config.save_preview:
            with self.train_lock:
                self.monitor.preview().save(self.base_dir / "preview.png")
        print(f"Trained {self.steps_done} steps in {self.seconds:.1f} s. Next:\n  ns-eval --load-config {config}")
        print(f"  ns-viewer --load-config {config} --viewer.websocket-host 127.0.0.1", flush=True)
        if self.viewer_state is not None and not self.config.viewer.quit_on_train_completion:
            print("The viewer keeps serving.", flush=True)
            try:
                self._train_complete_viewer()
            except KeyboardInterrupt:
                return
