"""On a GPU these run the kernels. Elsewhere they run under Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from compare import broadcast_formula, errors_against_float64
from scenery import assert_composites_like_torch, assert_same_samples, blobs

from nerf_activations import BKANLayer, CoordinateMLP
from nerf_activations.networks.activations import BUILT_IN
from nerf_activations.rendering import compositing, marching

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def errors(module, x, **options):
    """The float64 twin takes the plain path whatever its `kernels` say."""
    return max(errors_against_float64(module.to(DEVICE), x.to(DEVICE), **options))


@pytest.mark.parametrize("name", BUILT_IN)
def test_triton_activation(name):
    assert errors(CoordinateMLP(3, 2, name, 2, 24, kernels="triton"), torch.rand(50, 3) * 2 - 1) < 3e-4


@pytest.mark.parametrize(("basis", "shape"), [("bspline", (3, 37, 4)), ("gaussian", (2, 5, 3)), ("relu", (1, 1, 1))])
def test_triton_per_edge_bkan(basis, shape):
    layer = BKANLayer(*shape, basis, kernels="triton")
    assert errors(layer, torch.rand(70, shape[0]) * 2 - 1, reference=broadcast_formula) < 1e-5


@pytest.mark.parametrize("budget", [None, 300])
def test_triton_marching(budget):
    from nerf_activations.rendering import marching_triton

    inputs = blobs(DEVICE, 150)
    assert_same_samples(marching_triton.march(*inputs, budget), marching.march(*inputs, budget))


def test_triton_compositing():
    assert_composites_like_torch(compositing.implementation("triton"), DEVICE)


def test_triton_kernels_compile_for_sm80_and_sm90(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_triton.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count(".target sm_80") == done.stdout.count(".target sm_90") == 8
