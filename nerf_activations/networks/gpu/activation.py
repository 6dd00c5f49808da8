"""A traced formula as a Triton function, and as an activation that takes one pass each way."""

from __future__ import annotations

import functools
import hashlib
import linecache
import re
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from nerf_activations.networks.tracing import PRIMITIVES

_BLOCK = 1024


@functools.cache
def device_function(source: str) -> Any:
    """`formula(x, values)`, which loads its parameters from `values` and returns the value and the slope."""
    head, *body, last = re.sub(rf"\b({'|'.join(PRIMITIVES)})\(", r"tl.\1(", source).splitlines()
    loads = [f"    p{index} = tl.load(values + {index})" for index in range(head.count(","))]
    value, slope = last.removeprefix("    return ").split(", ")[:2]
    name = f"formula_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    result = f"    return tl.zeros_like(x) + {value}, tl.zeros_like(x) + {slope}\n"
    text = "\n".join([f"def {name}(x, values):", *loads, *body, result])
    linecache.cache[f"<{name}>"] = (len(text), None, text.splitlines(True), f"<{name}>")  # Triton reads the source
    scope = {"tl": tl, "__name__": __name__}
    exec(compile(text, f"<{name}>", "exec"), scope)
    return triton.jit(scope[name])


def nonempty(values: Tensor) -> Tensor:
    """An activation's parameters with one spare, since an empty tensor has no address to pass."""
    return torch.nn.functional.pad(values, (0, 1))


@triton.jit
def activation_kernel(
    x: tl.tensor, given: tl.tensor, out: tl.tensor, values: tl.tensor, size: int,
    formula: tl.constexpr, BACKWARD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    result, slope = formula(tl.load(x + places, places < size, 0.0).to(tl.float32), values)
    if BACKWARD:
        result = slope * tl.load(given + places, places < size, 0.0).to(tl.float32)
    tl.store(out + places, result, places < size)


def _launch(source: str, values: Tensor, x: Tensor, given: Tensor | None) -> Tensor:
    out, backward = torch.empty_like(x), given is not None
    arguments = x, given if backward else x, out, values, x.numel(), device_function(source), backward, _BLOCK
    activation_kernel[(triton.cdiv(x.numel(), _BLOCK),)](*arguments)
    return out


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: str, values: Tensor, x: Tensor) -> Tensor:
        ctx.source = source
        ctx.save_for_backward(values, x)
        return _launch(source, values, x, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, ...]:
        values, x = ctx.saved_tensors
        return None, None, _launch(ctx.source, values, x, given.contiguous())


def fused_activation(source: str, values: Tensor, x: Tensor) -> Tensor:
    """The traced activation at `x`, of any float type. Its parameters `values` get no gradient."""
    return _Fused.apply(source, nonempty(values), x.contiguous())
