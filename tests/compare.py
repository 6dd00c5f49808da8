import copy

import torch


def relative_error(got, expected):
    return float(
        (got.detach().cpu().double() - expected.detach().cpu()).norm() / expected.detach().norm().clamp(min=1e-9)
    )


def errors_against_float64(module, *inputs, reference=None, autocast=False, dtype=torch.bfloat16):
    """Relative errors of a module's output and of all its gradients, against plain torch in float64."""
    twin = copy.deepcopy(module).cpu().double()
    inputs, exact = (
        [x.detach().requires_grad_() for x in inputs],
        [x.detach().cpu().double().requires_grad_() for x in inputs],
    )
    with torch.autocast(inputs[0].device.type, dtype, enabled=autocast):
        output = module(*inputs)
    expected = reference(twin, *exact) if reference else twin(*exact)
    given = torch.randn_like(output) + 0.5
    results = [output, *torch.autograd.grad(output, [*inputs, *module.parameters()], given)]
    truths = [expected, *torch.autograd.grad(expected, [*exact, *twin.parameters()], given.cpu().double())]
    assert [result.shape for result in results] == [truth.shape for truth in truths]
    return [relative_error(result, truth) for result, truth in zip(results, truths, strict=True)]


def broadcast_formula(layer, x):
    """B-KAN as its author wrote it."""
    return (layer.weight * layer.basis(layer.squeeze * (x[..., None, None] - layer.shift), *layer.values)).sum((-3, -2))
