"""A whole training step of the 8×256 field, as a share of this machine's matrix rate."""

from __future__ import annotations

import tempfile
from pathlib import Path

import tyro
from benchmark_layers import Row, matrix_rate, show
from measuring import hardware, train

from nerf_activations.files import read_json


def measure(data: Path, seconds: float, share: float, samples: int) -> Row:
    """A sample takes 2 operations a weight forward and 4 backward. Below a share of 1, backward repeats forward."""
    flags = f"gradient-share={share}", f"samples-per-step={samples}"
    before = matrix_rate(2)  # a shared machine's speed drifts, so it is measured on both sides of each run
    with tempfile.TemporaryDirectory() as folder:
        budget = f"--max-train-seconds={seconds}", "--curve-points=0"
        run, _ = train("gaussian-nerf", data, Path(folder), *budget, *(f"--pipeline.model.{flag}" for flag in flags))
        history = read_json(run / "history.json")
    operations = 6 if share == 1 else 2 + 6 * share
    rate = 1e-9 * operations * history["parameters"] * history["samples"] / history["train_seconds"]
    ceiling = (before + matrix_rate(2)) / 2
    return {
        "Samples a step": samples,
        "Backward on": f"{share:.0%}",
        "Step ms": 1e3 * history["train_seconds"] / history["steps"],
        "GFLOP/s": rate,
        "Matrix rate": ceiling,
        "Share": rate / ceiling,
    }


def main(
    data: Path, seconds: float = 15, samples: tuple[int, ...] = (16384, 36864), shares: tuple[float, ...] = (0.25, 1)
) -> None:
    """Run on an idle machine. The time is all of training; the operations are the field's products alone.

    Args:
        data: A scene.
        seconds: Training time for each row.
        samples: Values of --pipeline.model.samples-per-step; by default its own for a short run and for one of 600 s.
        shares: Values of --pipeline.model.gradient-share.
    """
    show(hardware(), [measure(data.resolve(), seconds, share, count) for count in samples for share in shares])


if __name__ == "__main__":
    tyro.cli(main)
