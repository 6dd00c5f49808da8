import json
from pathlib import Path

import pytest
from commands import execute

pytest.importorskip("triton")


def test_the_rehearsal_measures_every_part(tmp_path):
    execute("python", Path(__file__).parents[1] / "scripts/gpu_check.py", "--rehearse", f"--output={tmp_path}/gpu.json")
    results = json.loads((tmp_path / "gpu.json").read_text())
    target, paths = results["target"], [results[f"path_{name}"] for name in ("torch_graphs", "triton_graphs")]
    assert (target["steps"], target["frame_size"], target["test_views"]) == (2, [12, 12], 1)
    assert target["psnr"] == pytest.approx(target["psnr_of_8_evenly_spaced_test_views"], abs=0.01)
    for path in paths:
        assert path["psnr_of_8_evenly_spaced_test_views"] == pytest.approx(target["psnr"], abs=0.01)
    rates = [results[name]["rays_per_second"] for name in ("target", "path_torch", "vanilla_nerf")]
    times = [results[name]["Ours ms"] for name in ("per_edge", "mlp_8x256", "mlp_4x128")]
    assert min(*rates, *times, results["tests_passed_in_seconds"]) > 0
