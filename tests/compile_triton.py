"""Compile every Triton kernel for two generations of GPU, which needs no GPU. Prints each one's PTX target."""

import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nerf_activations.networks.activations import get_activation
from nerf_activations.networks.gpu import activation, bkan_per_edge
from nerf_activations.networks.tracing import scalar_source
from nerf_activations.rendering import compositing_triton, marching_triton


def formula(name):
    return activation.device_function(scalar_source(get_activation(name)))


EDGES = {"basis": formula("bspline"), "INPUTS": 48, "NODES": 5, "OUTPUTS": 48, "ROWS": 64, "COLUMNS": 32}
KERNELS = [
    (activation.activation_kernel, {"formula": formula("gaussian"), "BACKWARD": False, "BLOCK": 1024}),
    (activation.activation_kernel, {"formula": formula("softplus"), "BACKWARD": True, "BLOCK": 1024}),
    (bkan_per_edge.forward_kernel, EDGES),
    (bkan_per_edge.backward_kernel, EDGES),
    (marching_triton.march_kernel, {"WRITE": False, "RAYS": 128}),
    (marching_triton.march_kernel, {"WRITE": True, "RAYS": 128}),
    (compositing_triton.forward_kernel, {"RAYS": 64}),
    (compositing_triton.backward_kernel, {"RAYS": 64}),
]

for kernel, constants in KERNELS:
    kinds = {"int": "i32", "float": "fp32", "tl.constexpr": "constexpr", "tl.tensor": "*fp32"}
    signature = {name: kinds[kernel.fn.__annotations__[name]] for name in kernel.arg_names}
    signature |= {name: "*i64" for name in ("starts", "counts") if name in signature}
    if kernel is activation.activation_kernel:
        signature |= dict.fromkeys(("x", "given", "out"), "*bf16")
    for capability in (80, 90):
        compiled = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32))
        assert compiled.asm["cubin"]
        print(re.search(r"\.target sm_\d+", compiled.asm["ptx"])[0])
