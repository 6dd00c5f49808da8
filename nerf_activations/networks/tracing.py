"""Turn an activation's torch formula into scalar code, so that kernels need no second copy of it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nerf_activations.networks.activations import Activation

PRIMITIVES = ("exp", "log", "sin", "cos", "sqrt", "floor", "abs", "maximum", "minimum", "where")
"""The functions that traced code calls. Each kind of kernel supplies its own."""

_TEMPLATES = {
    **{name: name + "({0})" for name in PRIMITIVES[:7]},
    **{name: name + "({0}, {1})" for name in ("maximum", "minimum")},
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh_copy", "scalar_tensor"), "{0}"),
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "rsub": "{1} - {0}", "mul": "{0} * {1}", "div": "{0} / {1}"},
    **{"lt": "{0} < {1}", "le": "{0} <= {1}", "gt": "{0} > {1}", "ge": "{0} >= {1}"},
    **{"eq": "{0} == {1}", "ne": "{0} != {1}", "logical_not": "~{0}", "bitwise_not": "~{0}"},
    **{"logical_and": "{0} & {1}", "bitwise_and": "{0} & {1}", "logical_or": "{0} | {1}", "bitwise_or": "{0} | {1}"},
    "logical_and_": "{0} & {1}",  # in clamp's derivative, on a temporary
    "exp2": "exp({0} * 0.6931471805599453)",
    "where": "where({0}, {1}, {2})",
    "full_like": "{1}",
    "full": "{1}",
    "neg": "-{0}",
    "reciprocal": "1.0 / {0}",
    "rsqrt": "1.0 / sqrt({0})",
    "relu": "maximum({0}, 0.0)",
    "sign": "where({0} > 0.0, 1.0, where({0} < 0.0, -1.0, 0.0))",
    "sigmoid": "1.0 / (1.0 + exp(-{0}))",
    "tanh": "1.0 - 2.0 / (1.0 + exp(2.0 * {0}))",
    "cosh": "0.5 * (exp({0}) + exp(-{0}))",
    "sinh": "0.5 * (exp({0}) - exp(-{0}))",
    "log1p": "log(1.0 + {0})",
    "expm1": "exp({0}) - 1.0",
}


class _Unsupported(Exception):
    """The formula uses an operation that has no scalar form here."""


@functools.cache
def scalar_source(activation: Activation) -> str | None:
    """Python source of `formula(x, p0, ...)`, or None if the formula cannot be traced.

    The function returns the value, its derivative by `x`, and its derivative by each parameter. It uses
    arithmetic, comparisons and `PRIMITIVES` alone. Compilers drop whichever results a kernel leaves unused.
    """
    from torch._decomp import core_aten_decompositions, get_decompositions
    from torch.fx.experimental.proxy_tensor import make_fx

    def with_derivatives(*inputs: Tensor) -> tuple[Tensor, ...]:
        value = activation(*inputs)
        return value, *torch.autograd.grad(value, inputs, torch.ones_like(value), materialize_grads=True)

    aten = torch.ops.aten
    simpler = {**core_aten_decompositions(), **get_decompositions([aten.elu, aten.leaky_relu, aten.gelu])}
    simpler[aten.erf.default] = _erf
    inputs = [torch.full((2,), value, requires_grad=True) for value in (0.5, *activation.defaults.values())]
    try:
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return _emit(make_fx(with_derivatives, simpler)(*inputs).graph)
    except (_Unsupported, RuntimeError):  # make_fx raises RuntimeError on a branch that depends on the data
        return None


@functools.cache
def tolerates_error(activation: Activation, error: float) -> bool:
    """Whether its value and slope stay within bf16's rounding when exp, sin and cos are off by this share.

    They do not where terms cancel, as in (1 - cos x) / x².
    """
    reach = np.geomspace(1e-5, 30, 200) * activation.unit
    results = []
    for factor in (1, 1 + error):
        scope = {name: getattr(np, name) for name in PRIMITIVES}
        scope |= {"exp": _scaled(np.exp, factor), "sin": _scaled(np.sin, factor), "cos": _scaled(np.cos, 1 / factor)}
        exec(scalar_source(activation) or "", scope)
        with np.errstate(all="ignore"):
            value, slope, *_ = scope["formula"](np.append(-reach, reach), *activation.defaults.values())
        results.append(np.append(value, slope * activation.unit))
    return np.allclose(results[1], results[0], rtol=2**-9, atol=2**-9)


def _scaled(function: Callable[[Any], Any], factor: float) -> Callable[[Any], Any]:
    return lambda x: factor * function(np.clip(x, -50, 50))


def _erf(x: Tensor) -> Tensor:
    """Abramowitz and Stegun 7.1.26, good to 1.5e-7."""
    t = 1 / (1 + 0.3275911 * x.abs())
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return x.sign() * (1 - series * torch.exp(-x * x))


def _emit(graph: torch.fx.Graph) -> str:
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    names = {node: f"p{index - 1}" if index else "x" for index, node in enumerate(inputs)}
    lines = [f"def formula({', '.join(names.values())}):"]
    varying = {inputs[0]}

    def show(argument: Any) -> str:
        if isinstance(argument, torch.fx.Node):
            return names[argument]
        if isinstance(argument, int | float) and not math.isfinite(argument):
            raise _Unsupported
        return f"({float(argument)!r})" if isinstance(argument, int | float) else ""

    for node in graph.nodes:
        if node.op == "output":
            lines.append(f"    return {', '.join(map(show, node.args[0]))}")
        elif node.op != "placeholder":
            if varying.intersection(node.all_input_nodes):
                varying.add(node)
            names[node] = f"t{len(names)}"
            lines.append(f"    {names[node]} = {_expression(node, show, varying)}")
    return "\n".join(lines) + "\n"


def _expression(node: Any, show: Callable[[Any], str], varying: set[torch.fx.Node]) -> str:
    if node.op == "get_attr":
        constant = getattr(node.graph.owning_module, node.target)
        if constant.numel() != 1:
            raise _Unsupported
        return show(constant.item())
    name = str(node.target).split(".")[1]
    if node.kwargs.get("alpha", 1) != 1 or node.kwargs.get("rounding_mode") is not None:
        raise _Unsupported
    arguments = [show(argument) for argument in node.args]
    for index, argument in enumerate(node.args):
        if name in ("add", "sub", "rsub", "mul", "div", "_to_copy") and _is_bool(argument):
            arguments[index] = f"where({arguments[index]}, 1.0, 0.0)"
    if name == "_to_copy" and node.meta["val"].dtype == torch.float32:
        return arguments[0]
    if name == "div" and node.args[1] not in varying:  # the reciprocal then moves out of the kernel's loop
        return f"{arguments[0]} * (1.0 / {arguments[1]})"
    if name == "mul" and str(getattr(node.args[1], "target", "")) == "aten.sign.default":  # abs's derivative
        signed = show(node.args[1].args[0])  # choosing is cheaper than multiplying
        return f"where({signed} > 0.0, {arguments[0]}, where({signed} < 0.0, -{arguments[0]}, 0.0))"
    if name == "pow":
        return _power(arguments[0], arguments[1], node.args[1])
    if name == "clamp":
        for function, bound in zip(("maximum", "minimum"), arguments[1:], strict=False):
            arguments[0] = f"{function}({arguments[0]}, {bound})" if bound else arguments[0]
        return arguments[0]
    if name not in _TEMPLATES or (name.startswith("logical") and not all(map(_is_bool, node.args))):
        raise _Unsupported
    return _TEMPLATES[name].format(*arguments)


def _is_bool(argument: Any) -> bool:
    return isinstance(argument, torch.fx.Node) and getattr(argument.meta.get("val"), "dtype", None) == torch.bool


def _power(base: str, shown: str, exponent: Any) -> str:
    if isinstance(exponent, int | float) and 2 * exponent == int(2 * exponent) and abs(exponent) <= 16:
        whole, half = divmod(int(abs(2 * exponent)), 2)
        product = " * ".join([base] * whole + [f"sqrt({base})"] * half) or "1.0"
        return product if exponent >= 0 else f"1.0 / ({product})"
    # A negative base has a real power only for a whole exponent, whose parity gives the sign.
    sign = f"where({base} < 0.0, cos({math.pi} * {shown}), 1.0)"
    return f"{sign} * exp({shown} * log(maximum(abs({base}), 1e-37)))"
