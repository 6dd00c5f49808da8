"""Compile every Triton kernel for two generations of GPU, which needs no GPU. Prints each one's PTX target."""

import re

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from nerf_activations.networks.activations import get_activation
from nerf_activations.networks.gpu import activation, bkan_per_edge, mlp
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

HALVES = ("entries", "hidden", "exits", "states", "slopes", "deltas")


def build(kernel, constants, halves=(), **options):
    """Yields the shared memory that it needs on each generation. Pointers are aligned, as torch's are."""
    kinds = {"int": "i32", "float": "fp32", "tl.constexpr": "constexpr", "tl.tensor": "*fp32"}
    signature = {name: kinds[kernel.fn.__annotations__[name]] for name in kernel.arg_names}
    signature |= {name: "*i64" for name in ("starts", "counts") if name in signature}
    signature |= {name: "*bf16" for name in halves if name in signature}
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature.values()) if "*" in kind}
    source = ASTSource(kernel, signature, {name: constants[name] for name in constants if name in signature}, aligned)
    for capability in (80, 90):
        compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        assert compiled.asm["cubin"]
        print(re.search(r"\.target sm_\d+", compiled.asm["ptx"])[0])
        yield compiled.metadata.shared


for kernel, constants in KERNELS:
    list(build(kernel, constants, ("x", "given", "out") if kernel is activation.activation_kernel else ()))

for shape, coordinates in [(mlp.Shape(63, 256, 64, 8, 4), 3), (mlp.Shape(59, 48, 3, 1, 0), 0)]:
    constants = {name.upper(): value for name, value in vars(shape).items()}
    constants |= dict(zip(("IN", "WIDTH", "OUT"), shape.blocks, strict=True))
    constants |= {"formula": formula("gaussian"), "VALUES": 2, "COORDINATES": coordinates, "ROWS": mlp.ROWS}
    for kernel, save in [(mlp.forward_kernel, False), (mlp.forward_kernel, True), (mlp.backward_kernel, None)]:
        needs = list(build(kernel, {**constants, "SAVE": save}, (*HALVES, "given"), num_warps=mlp.WARPS, num_stages=1))
        assert max(needs) <= shape.shared_bytes, (shape, needs)
