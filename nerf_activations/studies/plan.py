"""From a study to its runs. Every flag, activation and data set is checked here, before anything trains."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nerf_activations.analysis import fitting, synthetic
from nerf_activations.analysis.images import SUFFIXES
from nerf_activations.arguments import as_arguments, flag_names, full_names, parse
from nerf_activations.errors import UserError
from nerf_activations.networks.activations import BUILT_IN, get_activation, source_file
from nerf_activations.networks.settings import BKAN
from nerf_activations.studies.job import Run
from nerf_activations.studies.spec import Study

_SET_BY_STUDY = (
    "data",
    "output-dir",
    "experiment-name",
    "timestamp",
    "seed",
    "max-train-seconds",
    "max-num-iterations",
)


def plan(study: Study, study_folder: Path, data: list[Path], output_dir: Path) -> list[Run]:
    """The runs, scene by scene. A run's folder is named after a digest of all that decides its result."""
    rows = [(method, label, _beside(study_folder, {"": method, **flags})) for method, label, flags in study.rows()]
    for key in (key for _, _, flags in rows for key in flags):
        if key.lstrip("-").replace("_", "-").rpartition(".")[2] in _SET_BY_STUDY:
            raise UserError(f"the study sets {key} itself; use its keys scenes, seeds, seconds and steps")
    scenes = _scenes(study, study_folder, data, output_dir)
    budget = {"max-num-iterations": study.steps} if study.steps else {"max-train-seconds": study.seconds}
    runs = []
    for name, path in scenes.items():
        content = _digest(_data_files(study.task, path))
        for method, label, flags in rows:
            flags = {**flags, **budget}
            arguments, settings = _arguments(study.task, flags.pop(""), flags, path)
            unplaced = [argument for argument in arguments if argument not in (f"--data={path}", str(path))]
            code = _digest(_code_files(settings))
            for seed in study.seeds:
                identity = [version("nerf-activations"), content, code, sorted(unplaced), settings, seed]
                digest = hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest()[:12]
                slug = re.sub(r"[^a-z0-9]+", "-", f"{name} {Path(method).name}".lower()).strip("-")[:60]
                seeded = [*arguments, f"--{'machine.' * (study.task == 'nerf')}seed={seed}"]
                runs.append(Run(study.task, method, label, name, seed, str(path), seeded, f"{slug}-{digest}"))
    return runs


def _beside(folder: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """`file.py:object` is relative to the study file."""
    return {key: str(folder / Path(value).expanduser()) if ".py:" in value else value for key, value in flags.items()}


def _scenes(study: Study, study_folder: Path, data: list[Path], output_dir: Path) -> dict[str, Path]:
    """By name. `--data` replaces the file's scenes, but for those that the study makes itself."""
    made = [name for name in study.scenes if name.startswith("builtin:")]
    given = data or [study_folder / Path(name).expanduser() for name in study.scenes if name not in made]
    if not (given and study.task == "nerf"):
        given = [*given, *(_make(name.partition(":")[2], output_dir / "data") for name in made)]
    paths = list(dict.fromkeys(path.resolve() for path in given))
    if study.task == "fit":
        suffixes = (*SUFFIXES, *fitting.SIGNAL_SUFFIXES)
        listed = (
            [f for f in sorted(p.iterdir()) if f.suffix.lower() in suffixes] if p.is_dir() else [p] for p in paths
        )
        paths = [path for group in listed for path in group]
    if not paths:
        raise UserError("no data: give --data, or scenes in the study file")
    names = [path.name for path in paths]
    return {path.name if names.count(path.name) == 1 else str(path): path for path in paths}


def _make(name: str, folder: Path) -> Path:
    images = {"text": synthetic.text_image, "noise": synthetic.noise_image}
    folder.mkdir(parents=True, exist_ok=True)
    if name in images:
        images[name]().save(folder / f"{name}.png")
        return folder / f"{name}.png"
    if name != "scene":
        raise UserError(f"unknown scene builtin:{name}; choose from: builtin:scene, builtin:text, builtin:noise")
    if not (folder / name / "transforms_train.json").exists():  # written last
        synthetic.write_scene(folder / name)
    return folder / name


def _arguments(task: str, method: str, flags: dict[str, Any], path: Path) -> tuple[list[str], dict[str, Any]]:
    if task == "nerf":
        from nerf_activations.plugin.flags import train_arguments

        return train_arguments(method, flags, path)
    default = fitting.FitSettings()
    arguments = as_arguments(full_names({"activation": method, **flags}, flag_names(default)))
    settings = fitting.resolve(parse(default, arguments), fitting.read_signal(path).shape)
    return [str(path), *arguments], asdict(settings)


def _data_files(task: str, path: Path) -> Iterator[Path]:
    if task == "fit":
        fitting.read_signal(path)
        yield path
        return
    from nerf_activations.plugin.splits import read_splits

    splits = read_splits(path)
    yield from sorted(splits.source.path.parent.glob("transforms_*.json"))
    yield splits.source.path
    for frames in splits.frames.values():
        yield from (file for frame in frames for file in (frame.image, frame.mask) if file)


def _code_files(settings: dict[str, Any]) -> Iterator[Path]:
    """The files that define a user's activations."""
    for source in (settings.get(key) for key in ("activation", "head_activation", "basis")):
        if source and source not in (*BUILT_IN, BKAN):
            code = getattr(get_activation(source).formula, "__code__", None)
            yield from filter(None, [source_file(source), code and Path(code.co_filename)])


def _digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes())
    return digest.hexdigest()
