"""A study's tables and its one-file HTML report, from `results.json` and the runs' pictures."""

from __future__ import annotations

import base64
import io
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from nerf_activations.analysis.fitting import SIGNAL_SUFFIXES
from nerf_activations.analysis.images import over, read_rgba, to_image
from nerf_activations.analysis.plots import new_figure, plain
from nerf_activations.errors import UserError
from nerf_activations.files import read_json, write_whole
from nerf_activations.studies import tables
from nerf_activations.studies.job import FORMAT_VERSION
from nerf_activations.studies.published import PUBLISHED
from nerf_activations.studies.spec import Study
from nerf_activations.studies.tables import Record, finished, grouped

_ERROR_RANGE = 0.2
_STATISTICS = {
    "stable_rank_paper": "Stable rank, the paper's: Σ√λ / max √λ",
    "stable_rank_usual": "Stable rank, the usual: ‖X‖²F / ‖X‖²₂",
    "norm_spread": "Spread of norms nearby",
}


def write_report(folder: Path) -> None:
    results = read_json(folder / "results.json")
    if results.get("version") != FORMAT_VERSION:
        raise UserError(f"{folder} has format {results.get('version')}, and this release reads {FORMAT_VERSION}")
    study, records = Study(**results["study"]), results["runs"]
    summary = tables.summary_table(records)
    write_whole(folder / "runs.csv", tables.csv_table(*tables.run_table(records)))
    write_whole(folder / "table.csv", tables.csv_table(*summary))
    write_whole(folder / "table.md", tables.markdown_table(*summary))
    write_whole(folder / "table.tex", tables.latex_table(*summary))
    scenes = [
        {"name": name, "plots": _plots(runs, study.task), "pictures": _pictures(runs, folder)}
        for (name,), runs in grouped(finished(records), "scene").items()
    ]
    failures = [
        {"name": f"{record['scene']}, {_label(record)}, seed {record['seed']}", "log": _log_tail(folder, record)}
        for record in records
        if record["status"] != "finished"
    ]
    template = jinja2.Template(files(__package__).joinpath("report.html").read_text("utf-8"), autoescape=True)
    page = template.render(
        study=study, summary=summary, scenes=scenes, failures=failures, error_range=_ERROR_RANGE,
        published=PUBLISHED.get(study.published or ""),
    )  # fmt: skip
    write_whole(folder / "report.html", page)


def _label(record: Record) -> str:
    return ", ".join(filter(None, [record["method"], record["settings"]]))


def _log_tail(folder: Path, record: Record) -> str:
    log = folder / "runs" / record["folder"] / "log.txt"
    return log.read_text("utf-8", "replace")[-4000:] if log.exists() else "The job left no log."


def _embedded(image: Any) -> str:
    """A Pillow image or a matplotlib figure, as a data URI."""
    content = io.BytesIO()
    (image.save if isinstance(image, Image.Image) else image.savefig)(content, format="png")
    return "data:image/png;base64," + base64.b64encode(content.getvalue()).decode()


def _plots(runs: list[Record], task: str) -> str:
    """PSNR over time, and the last hidden layer's statistics against the final PSNR."""
    figure, (axes,) = new_figure(1, 4, (3.6, 3.4), width_ratios=[1.6, 1, 1, 1])
    groups = grouped(runs, "method", "settings").values()
    for index, group in enumerate(groups):
        style = {"color": f"C{index % 10}", "marker": "osD^v"[index // 10 % 5], "markersize": 4}
        for run in group:
            curve = [[point[key] for point in run["curve"]] for key in ("seconds", "psnr")]
            axes[0].plot(*curve, **style, label=plain(_label(run)) if run is group[0] else None)
            layers = run["curve"][-1].get("layers") if run["curve"] else None
            for axis, key in zip(axes[1:], _STATISTICS if layers else (), strict=False):
                axis.plot(layers[key][-1], run["psnr"], **{**style, "markersize": 7})  # type: ignore[index]
    axes[0].set(xlabel="Training seconds", ylabel="PSNR on val rays" if task == "nerf" else "PSNR")
    for axis, title in zip(axes[1:], _STATISTICS.values(), strict=True):
        axis.set(xlabel=title, ylabel="Final PSNR")
    columns = max(1, 170 // max(len(_label(run)) + 10 for run in runs))
    figure.set_figheight(3.4 + 0.22 * -(-len(groups) // columns))
    figure.legend(loc="outside lower center", ncols=columns, frameon=False)
    return _embedded(figure)


def _pictures(runs: list[Record], folder: Path) -> list[dict[str, Any]]:
    """The truth, then the first seed of each row. All share one crop, where the first row errs most."""
    firsts = [group[0] for group in grouped(runs, "method", "settings").values()]
    paths = [folder / "runs" / run["folder"] / run["picture"] for run in firsts]
    if Path(firsts[0]["data"]).suffix.lower() in SIGNAL_SUFFIXES:
        return [
            {"name": _label(run), "plot": _embedded(Image.open(path))} for run, path in zip(firsts, paths, strict=True)
        ]
    if firsts[0]["task"] == "nerf":
        pairs = [over(read_rgba(path)).chunk(2, dim=1) for path in paths]
    else:
        pairs = [(over(read_rgba(Path(firsts[0]["data"]))), over(read_rgba(path))) for path in paths]
    centre = _worst_place(*pairs[0])
    pictures = [{"name": "Truth", **_views(pairs[0][0], centre)}]
    for run, (truth, render) in zip(firsts, pairs, strict=True):
        error = colormaps["inferno"]((render - truth).abs().mean(-1).numpy() / _ERROR_RANGE)[..., :3]
        shown = _embedded(_small(to_image(torch.from_numpy(error))))
        pictures.append({"name": _label(run), "psnr": run["psnr"], "error": shown, **_views(render, centre)})
    return pictures


def _worst_place(truth: Tensor, render: Tensor) -> tuple[float, float]:
    """The top left of the quarter-size window with the largest error, as shares of the height and width."""
    coarse = torch.nn.functional.adaptive_avg_pool2d((render - truth).square().mean(-1)[None], 16)
    row, column = divmod(int(torch.nn.functional.avg_pool2d(coarse, 4, stride=1).argmax()), 13)
    return row / 16, column / 16


def _views(image: Tensor, place: tuple[float, float]) -> dict[str, str]:
    height, width = image.shape[:2]
    crop = image[int(place[0] * height) :, int(place[1] * width) :][: max(1, height // 4), : max(1, width // 4)]
    return {"whole": _embedded(_small(to_image(image))), "crop": _embedded(_small(to_image(crop)))}


def _small(image: Image.Image) -> Image.Image:
    image.thumbnail((320, 320))
    return image
