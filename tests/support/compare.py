"""The tests' one tolerance: against float64, at most 1.5 times eager PyTorch's error in the same dtypes."""

import torch
from torch.utils._pytree import tree_leaves


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def takes_gradient(name, value):
    data = (
        "class_weight",
        "fixed_",
        "teacher_",
        "ref_",
        "old_",
        "sampler_",
        "advantages",
        "attention_mask",
        "vllm_",
        "kl",
    )
    return is_float(value) and not name.startswith(data)


def upstream_for(outputs):
    """Upstream gradients that are exact in every dtype, and the same at every call."""
    generator = torch.Generator().manual_seed(1)
    noise = [torch.randn(y.shape, generator=generator) if y.dim() else torch.ones(()) for y in outputs]
    return [((n * 16).round() / 16).to(y.device, y.dtype) for n, y in zip(noise, outputs)]


def run(function, inputs, frozen=(), upstream=upstream_for):
    """The outputs and every gradient, by name. The inputs keep their strides and their storage."""
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in inputs.items()
        if takes_gradient(name, value) and name not in frozen
    }
    outputs = tree_leaves(function(**{**inputs, **leaves}))
    results = {f"output {i}": y.detach() for i, y in enumerate(outputs)}
    tracked = [(y, g) for y, g in zip(outputs, upstream(outputs)) if y.requires_grad]
    if leaves:
        ys, gs = zip(*tracked)
        results.update(
            zip((f"d{name}" for name in leaves), torch.autograd.grad(ys, list(leaves.values()), gs))
        )
    return results


def in_float64(inputs):
    return {name: value.double() if is_float(value) else value for name, value in inputs.items()}


def assert_close(name, ours, eager, truth, eps, factor=1.5):
    """Asserts that our error is at most `factor` times eager's in norm, and twice that in any element.

    A relative error of `eps` in norm and of 4 `eps` in an element always passes. In fp32 both are four times
    as large.
    """
    assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype), name
    finite = truth.isfinite()
    assert torch.equal(ours.isfinite(), finite), f"{name} is not finite just where float64 is"
    if not finite.any():
        return
    floor = eps * (4 if eps < 1e-6 else 1)
    error, allowed = ((t.double() - truth)[finite].nan_to_num(0, 0, 0) for t in (ours, eager))
    truth = truth[finite]
    assert error.norm() <= max(factor * allowed.norm(), floor * truth.norm()), (
        f"{name}: {error.norm() / truth.norm():.2e} against eager's {allowed.norm() / truth.norm():.2e}"
    )
    worst = max(2 * factor * allowed.abs().max(), 4 * floor * truth.abs().max())
    assert error.abs().max() <= worst, f"{name}: an element is off by {error.abs().max():.2e}"


def assert_right(ours, formula, inputs, *, eps=None, factors=None, **options):
    """Asserts that `ours` has the outputs, dtypes and gradients of `formula`. Returns our results."""
    results, eager = run(ours, inputs, **options), run(formula, inputs, **options)
    truth = run(formula, in_float64(inputs), **options)
    eps = eps or max(torch.finfo(value.dtype).eps for value in inputs.values() if is_float(value))
    assert results.keys() == truth.keys()
    for name in results:
        assert_close(name, results[name], eager[name], truth[name], eps, (factors or {}).get(name, 1.5))
    return results


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
