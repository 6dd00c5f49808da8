"""One run of a study, in a process of its own: `python -m nerf_activations.studies.job FOLDER`.

The folder holds `run.json`. `result.json` appears, whole, once the run has finished or failed.
"""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from nerf_activations.errors import UserError
from nerf_activations.files import read_json, write_json

FORMAT_VERSION = 1
_STOPPED = {sign * number + shift for number in (signal.SIGINT, signal.SIGTERM) for sign, shift in ((-1, 0), (1, 128))}


@dataclass
class Run:
    task: str
    method: str
    settings: str
    scene: str
    seed: int
    data: str
    arguments: list[str]
    folder: str
    """Its name under `runs/`."""

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.scene, self.method, self.settings, f"seed {self.seed}"]))


def program(name: str) -> str:
    """A command of this Python environment, whether or not it is activated."""
    found = shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]))
    if found is None:
        raise UserError(f"{name} is not installed")
    return found


def read_result(folder: Path) -> dict[str, Any] | None:
    return read_json(folder / "result.json") if (folder / "result.json").exists() else None


def wait_or_stop(process: subprocess.Popen[bytes]) -> int:
    """The exit status. If we are interrupted, the process is too, and has time to save."""
    try:
        return process.wait()
    except KeyboardInterrupt:
        process.terminate()
        process.wait()
        raise


def _call(log: IO[str], name: str, *arguments: str) -> None:
    print("$", shlex.join([name, *arguments]), file=log, flush=True)
    process = subprocess.Popen([program(name), *arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    if (status := wait_or_stop(process)) in _STOPPED:
        raise KeyboardInterrupt
    if status:
        raise UserError(f"{name} ended with status {status}")


def _train(run: Run, folder: Path, log: IO[str]) -> dict[str, Any]:
    base = folder / "train" / run.arguments[0] / "run"
    fixed = [f"--output-dir={folder}", "--experiment-name=train", "--timestamp=run", "--vis=tensorboard"]
    resume = [f"--load-dir={base}"] if any(base.glob("*/step-*.ckpt")) else []
    _call(log, "ns-train", *run.arguments, *fixed, "--save-preview=True", *resume)
    _call(log, "ns-eval", f"--load-config={base / 'config.yml'}", f"--output-path={folder / 'eval.json'}")
    scores = read_json(folder / "eval.json")["results"]
    scores = {key: scores[key] for key in ("psnr", "ssim", "lpips") if key in scores}
    return {**read_json(base / "history.json"), **scores, "picture": str((base / "preview.png").relative_to(folder))}


def _fit(run: Run, folder: Path, log: IO[str]) -> dict[str, Any]:
    _call(log, "nerf-activations", "fit", *run.arguments, f"--output-dir={folder}")
    return {**read_json(folder / "metrics.json"), "picture": "reconstruction.png"}


def execute(folder: Path) -> None:
    """Do the run unless it is done. A job left over from a killed study holds the lock until it ends."""
    with FileLock(folder / "lock"):
        if (read_result(folder) or {}).get("status") == "finished":
            return
        run = Run(**read_json(folder / "run.json"))
        with (folder / "log.txt").open("a", encoding="utf-8") as log:
            try:
                result = {**(_train if run.task == "nerf" else _fit)(run, folder, log), "status": "finished"}
            except UserError as error:
                print(error, file=log)
                result = {"status": "failed"}
        write_json(folder / "result.json", {**result, "version": FORMAT_VERSION})


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        execute(Path(sys.argv[1]))
    except KeyboardInterrupt:
        sys.exit(130)
