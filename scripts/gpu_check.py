"""All that needs a GPU in one command: the kernel tests, the kernel benchmarks, and timed training with scores.

It needs no network, and is sized for nine minutes. Each part's result, or its failure, goes into one JSON file.
"""

from __future__ import annotations

import functools
import os
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import tyro
from measuring import hardware, median_seconds, timed, train

from nerf_activations.analysis.synthetic import write_scene
from nerf_activations.files import read_json, write_json


def training(data: Path, folder: Path, *flags: str) -> dict[str, Any]:
    from peer import score

    from nerf_activations.plugin.saved import open_pipeline

    run, _ = train("gaussian-nerf", data, folder, "--curve-points=3", "--steps-per-eval-image=0", *flags)
    pipeline, history = open_pipeline(run / "config.yml"), read_json(run / "history.json")
    dataset = pipeline.datamanager.eval_dataset
    return {
        **{key: history[key] for key in ("steps", "train_seconds")},
        "psnr_of_8_evenly_spaced_test_views": score(pipeline, dataset, 8, 1)[0],
        "frames_a_second": 1 / median_seconds(lambda: pipeline.model.get_outputs_for_camera(dataset.cameras[:1])),
    }


def main(
    output: Path = Path("outputs/gpu.json"), data: Path | None = None, seconds: float = 90, rehearse: bool = False
) -> None:
    """Exits with 1 if any part failed.

    Args:
        output: The JSON file.
        data: A scene; by default our own.
        seconds: Training time for each of the two runs, with torch's kernels and with Triton's.
        rehearse: Run each part at a tiny size, with Triton's interpreter if there is no GPU.
    """
    if not torch.cuda.is_available():
        if not rehearse:
            raise SystemExit("error: there is no GPU; --rehearse runs a tiny version on the CPU")
        os.environ["TRITON_INTERPRET"] = "1"
    import benchmark_layers as layers

    results: dict[str, Any] = {"hardware": hardware(), "rehearsal": rehearse, "failed": []}
    with tempfile.TemporaryDirectory() as temporary:
        folder, tests = Path(temporary), Path(__file__).parents[1] / "tests" / "test_triton.py"
        if data is None:
            write_scene(data := folder / "scene", *((12, 6, 1, 1) if rehearse else (200, 100)))
        tiny = [
            "--pipeline.model.num-layers=1",
            "--pipeline.model.layer-width=8",
            "--pipeline.model.grid-resolution=8",
            "--pipeline.model.samples-per-step=256",
        ]
        flags = (
            [*tiny, "--pipeline.datamanager.eval-num-rays-per-batch=64", "--max-num-iterations=2"]
            if rehearse
            else [f"--max-train-seconds={seconds}"]
        )
        chosen = "compositing" if rehearse else "not sm80"
        parts: dict[str, Callable[[], Any]] = {
            "tests_passed_in_seconds": lambda: timed("python", "-m", "pytest", tests, "-k", chosen).seconds,
            "per_edge": lambda: layers.per_edge(*((2, 8) if rehearse else (64, 65536)), "triton"),
            "mlp": lambda: layers.mlp(*((1, 8, 8) if rehearse else (8, 256, 1 << 18)), "triton", compiled=not rehearse),
            **{
                f"training_{kernels}": functools.partial(
                    training, data, folder, *flags, f"--pipeline.model.kernels={kernels}"
                )
                for kernels in ("torch", "triton")
            },
        }
        for name, part in parts.items():
            try:
                results[name] = part()
            except (Exception, SystemExit):
                results[name] = traceback.format_exc()
                results["failed"].append(name)
            write_json(output, results)
    print(output.read_text())
    raise SystemExit(bool(results["failed"]))


if __name__ == "__main__":
    tyro.cli(main)
