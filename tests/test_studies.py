import csv
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from browser import needs_chromium, new_page
from commands import call, execute
from PIL import Image
from test_viewer import until

from nerf_activations.errors import UserError
from nerf_activations.studies import tables
from nerf_activations.studies.job import program
from nerf_activations.studies.plan import plan
from nerf_activations.studies.spec import built_in, read_study

ODD = "=1+1 <img src=x onerror=\"document.title='run'\"> & $_{a}|"
STUDY = f"""
title: {json.dumps(ODD)}
methods: [mine.py:bump]
flags: {{num-layers: 2, layer-width: 32, samples-per-step: 2048}}
variants:
  {json.dumps(ODD)}: {{}}
  broken: {{activation: relu, learning-rate: 1e30}}
steps: 120
published: view-synthesis
"""


def write_study(folder, text=STUDY):
    (folder / "mine.py").write_text("def bump(x, a=10.0):\n    return 1 / (1 + (a * x) ** 4)\n")
    (folder / "study.yaml").write_text(text)
    return folder / "study.yaml"


def planned(path, *data):
    return plan(read_study(path), path.parent, list(data), path.parent / "out")


@pytest.fixture(scope="module")
def done(scene, tmp_path_factory):
    """A study with one good run and one that fails, on data in an awkwardly named folder."""
    folder = tmp_path_factory.mktemp("study")
    data = shutil.copytree(scene, folder / "=a <b> 'c'")
    with pytest.raises(SystemExit, match="some runs failed"):
        call("nerf-activations", "study", write_study(folder), "--data", data, "--output-dir", folder / "out put")
    return folder / "out put"


def test_results_are_ns_evals_and_names_stay_text(done):
    good, bad = csv.DictReader((done / "runs.csv").open())
    assert (good["status"], bad["status"], bad["psnr"]) == ("finished", "failed", "")
    assert (good["scene"], good["settings"]) == ("'=a <b> 'c'", f"'{ODD}")
    assert (
        float(good["psnr"])
        == json.loads((done / "runs" / good["folder"] / "eval.json").read_text())["results"]["psnr"]
        > 14
    )
    assert r"\$\_{a}\|" in (done / "table.md").read_text()
    assert r"\& \$\_\{a\}\textbar{}" in (done / "table.tex").read_text()


@needs_chromium
def test_the_report_in_a_browser(done, tmp_path):
    with new_page(1280, 900) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path(shutil.copy(done / "report.html", tmp_path)).as_uri())
        assert page.title() == page.locator("h1").inner_text() == ODD
        cells = page.locator("#results td").all_inner_texts()
        assert (cells[2], cells[-1]) == (ODD, "0 (1 failed)")
        assert "not finite" in page.locator("pre").text_content()
        assert page.get_by_text("Published figures, not measured here").count() == 1
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 6
        assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_a_killed_study_goes_on_without_repeating(tmp_path):
    Image.radial_gradient("L").resize((24, 24)).save(tmp_path / "ring.png")
    study = write_study(tmp_path, "{task: fit, methods: [sine], flags: {layer-width: 16}, seeds: [0, 1], steps: 50}")
    arguments = "study", study, "--data", tmp_path / "ring.png", "--output-dir", tmp_path / "out"
    with subprocess.Popen([program("nerf-activations"), *arguments], start_new_session=True) as process:
        (first,) = until(lambda: list(tmp_path.glob("out/runs/*/result.json")))
        os.killpg(process.pid, signal.SIGKILL)
    before = first.stat().st_mtime_ns
    assert "2 runs of 50 steps, 1 done" in execute("nerf-activations", *arguments)
    assert first.stat().st_mtime_ns == before
    (row,) = csv.DictReader((tmp_path / "out/table.csv").open())
    assert row["Seeds"] == "2"
    assert " ± " in row["PSNR"]


def test_any_change_gives_a_new_run(scene, tmp_path):
    data, study = shutil.copytree(scene, tmp_path / "data"), write_study(tmp_path)
    folders = [planned(study, data)[0].folder]
    assert planned(study, data)[0].folder == folders[0]
    for change in (
        lambda: study.write_text(STUDY.replace("120", "121")),
        lambda: study.write_text(STUDY.replace("num-layers: 2", "num-layers: 2, draw-by-error: false")),
        lambda: (tmp_path / "mine.py").write_text("def bump(x, a=10.0):\n    return 1 / (1 + (a * x) ** 6)\n"),
        lambda: Image.new("RGBA", (48, 48)).save(data / "test/r_2.png"),
    ):
        change()
        folders.append(planned(study, data)[0].folder)
    assert len(set(folders)) == 5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("methods", "metods", "unknown key 'metods'; did you mean 'methods'"),
        ("num-layers", "num-layer", "unknown flag 'num-layer'; did you mean 'num-layers'"),
        ("activation: relu", "encoding: fourier", "fourier"),
        ("layer-width: 32", "layer-width: [32, 0]", "layer-width must be from 1"),
        ("mine.py:bump", "gausian-nerf", "unknown activation 'gausian'"),
        ("steps: 120", "steps: 120\nsteps: 5", "'steps' is given twice"),
        ("steps: 120", "", "give one budget"),
        pytest.param(STUDY, "", "give one budget", id="empty"),
        ("num-layers: 2", "seed: 2", "the study sets seed itself"),
    ],
)
def test_mistakes_are_named_before_anything_trains(scene, tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        planned(write_study(tmp_path, STUDY.replace(old, new)), scene)


@pytest.mark.parametrize("name", built_in())
def test_built_in_studies_are_valid(name, scene, tmp_path):
    study = read_study(built_in()[name])
    study.scenes, study.methods = [], study.methods[-2:]
    runs = plan(study, tmp_path, [scene if study.task == "nerf" else scene / "val/r_0.png"], tmp_path)
    assert len({run.folder for run in runs}) == len(list(study.rows())) * len(study.seeds)


def test_means_and_spread():
    common = {"method": "m", "settings": "", "status": "finished", "parameters": 5, "train_seconds": 1, "steps": 2}
    scores = {("a", 0): 20, ("a", 1): 22, ("b", 0): 30, ("b", 1): 36}
    records = [{**common, "scene": scene, "seed": seed, "psnr": psnr} for (scene, seed), psnr in scores.items()]
    assert [row[3] for row in tables.summary_table(records)[1]] == ["21.00 ± 1.41", "33.00 ± 4.24", "27.00 ± 2.83"]
    records[3]["status"] = "failed"
    assert tables.summary_table(records)[1][2][3::4] == ["25.00", "1 (1 failed)"]


def test_results_of_format_1_still_open(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("saved") / "format-1/study", tmp_path / "study")
    expected = (folder / "table.md").read_text()
    (folder / "table.md").unlink()
    call("nerf-activations", "report", folder)
    assert (folder / "table.md").read_text() == expected


def test_the_demo(tmp_path, scene, capfd):
    shutil.copytree(scene, tmp_path / "data/scene")
    call("nerf-activations", "demo", f"--output-dir={tmp_path}", "--max-train-seconds=1")
    (scores,) = tmp_path.glob("scene/*/*/eval.json")
    output = capfd.readouterr().out
    assert f"PSNR {json.loads(scores.read_text())['results']['psnr']:.2f} dB" in output
    assert "--viewer.websocket-host 127.0.0.1" in output
    assert Image.open(scores.with_name("preview.png")).size == (96, 48)
