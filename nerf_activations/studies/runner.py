"""Run a study's jobs on this machine or on a Slurm cluster, and write its report."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import torch

from nerf_activations.errors import UserError
from nerf_activations.files import write_json
from nerf_activations.studies import job
from nerf_activations.studies.plan import plan
from nerf_activations.studies.report import write_report
from nerf_activations.studies.spec import find_study, read_study
from nerf_activations.studies.tables import markdown_table, summary_table


def run_study(name: str, data: list[Path], output_dir: Path, slurm: dict[str, str] | None = None) -> bool:
    """Do the runs that are not done, and report on all. Returns whether all finished."""
    path, output_dir = find_study(name), output_dir.resolve()
    study = read_study(path)
    runs = plan(study, path.parent, data, output_dir)
    by_folder = {output_dir / "runs" / run.folder: run for run in runs}
    waiting = [folder for folder in by_folder if (job.read_result(folder) or {}).get("status") != "finished"]
    print(f"{study.title}: {len(by_folder)} runs of {study.budget}, {len(by_folder) - len(waiting)} done", flush=True)
    for folder in waiting:
        write_json(folder / "run.json", asdict(by_folder[folder]))
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        ended = _on_slurm(waiting, output_dir, slurm) if slurm is not None and waiting else _locally(waiting)
        for count, folder in enumerate(ended, start=len(by_folder) - len(waiting) + 1):
            if (result := job.read_result(folder)) is None:  # the job itself was killed
                write_json(folder / "result.json", result := {"status": "failed", "version": job.FORMAT_VERSION})
            outcome = (
                f"{result['psnr']:.2f} dB" if result["status"] == "finished" else f"FAILED, see {folder / 'log.txt'}"
            )
            print(f"[{count}/{len(by_folder)}] {by_folder[folder]}: {outcome}", flush=True)
    except KeyboardInterrupt:
        raise SystemExit("Stopped. The same command goes on from here.") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    results = [job.read_result(output_dir / "runs" / run.folder) or {"status": "failed"} for run in runs]
    records = [result | asdict(run) for result, run in zip(results, runs, strict=True)]
    write_json(output_dir / "results.json", {"version": job.FORMAT_VERSION, "study": asdict(study), "runs": records})
    write_report(output_dir)
    print(f"\n{markdown_table(*summary_table(records))}\nReport: {output_dir / 'report.html'}")
    return all(record["status"] == "finished" for record in records)


def _locally(folders: list[Path]) -> Iterator[Path]:
    """One job on each GPU at a time, or one on the CPU. Yields each folder as its job ends."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    free = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [{}]
    waiting, running = list(folders), dict[subprocess.Popen[bytes], tuple[Path, dict[str, str]]]()
    try:
        while waiting or running:
            while waiting and free:
                folder, slot = waiting.pop(0), free.pop()
                command = [sys.executable, "-m", job.__name__, str(folder)]
                running[subprocess.Popen(command, env={**os.environ, **slot})] = folder, slot
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                folder, slot = running.pop(process)
                free.append(slot)
                yield folder
    finally:
        for process in running:
            process.terminate()
        for process in running:
            process.wait()


def _on_slurm(folders: list[Path], output_dir: Path, options: dict[str, str]) -> Iterator[Path]:
    """One array job. `options` are sbatch's, by their long names."""
    try:
        import submitit
    except ImportError:
        raise UserError('--slurm needs submitit: install this package with its extra, "[slurm]"') from None
    try:
        executor = submitit.SlurmExecutor(str(output_dir / "slurm").replace("%", "%%"))
        minutes = options.pop("time", "1440")
        executor.update_parameters(job_name="nerf-activations", time=minutes, additional_parameters=options)
        jobs = dict(zip(executor.map_array(job.execute, folders), folders, strict=True))
    except RuntimeError as error:
        raise UserError(f"Slurm took no job: {' '.join(str(error).split())}") from error
    for ended in submitit.helpers.as_completed(list(jobs), poll_frequency=2):
        yield jobs[ended]
