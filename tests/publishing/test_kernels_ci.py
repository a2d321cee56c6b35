"""Each op of a build against plain PyTorch, forward and backward.

`make test-build` and kernel-builder's `ci-test` run these on the build that LOCAL_KERNELS names.
The latter has only torch, kernels and pytest, and of this project only the tests and build.toml.
"""

import os
import tomllib
from pathlib import Path

import kernels
import pytest
import torch

from support import formulas

pytestmark = pytest.mark.kernels_ci

GENERAL = tomllib.loads((Path(__file__).parents[2] / "build.toml").read_text(encoding="utf-8"))["general"]
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
ON_TRITON = DEVICE.type in ("cuda", "xpu") or (DEVICE.type == "cpu" and "TRITON_INTERPRET" in os.environ)


def given(*shape):
    return torch.randn(shape, device=DEVICE)


def leaf(*shape):
    return given(*shape).requires_grad_()


def labels():
    return torch.tensor([3, -100, 0, 49, 7], device=DEVICE)


def heads():
    return leaf(5, 16), leaf(50, 16), given(5, 24), given(50, 24)


INPUTS = {
    "rms_norm": lambda: (leaf(5, 48), leaf(48)),
    "layer_norm": lambda: (leaf(5, 48), leaf(48), leaf(48)),
    "swiglu": lambda: (leaf(5, 48), leaf(5, 48)),
    "geglu": lambda: (leaf(5, 48), leaf(5, 48)),
    "rope": lambda: (leaf(1, 4, 5, 16), leaf(1, 2, 5, 16), given(1, 5, 16), given(1, 5, 16)),
    "cross_entropy": lambda: (leaf(5, 50), labels()),
    "linear_cross_entropy": lambda: (leaf(5, 16), leaf(50, 16), labels()),
    "kl_div": lambda: (given(5, 50).log_softmax(-1).requires_grad_(), given(5, 50).softmax(-1)),
    "jsd": lambda: (given(5, 50).log_softmax(-1).requires_grad_(), given(5, 50).log_softmax(-1)),
    "tvd": lambda: (given(5, 50).softmax(-1).requires_grad_(), given(5, 50).softmax(-1)),
    "linear_kl_div": heads,
    "linear_jsd": heads,
}


@pytest.fixture(params=["LOCAL_KERNELS"] if "LOCAL_KERNELS" in os.environ else ["built", "built_by_builder"])
def liger(request):
    if request.param == "LOCAL_KERNELS":
        return kernels.get_kernel(GENERAL["hub"]["repo-id"], version=GENERAL["version"])
    return kernels.get_local_kernel(request.getfixturevalue(request.param))


def both_ways(op, inputs):
    outputs = op(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.manual_seed(1)
    upstream = [given(*y.shape) for y in outputs]
    return outputs, torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], upstream)


@pytest.mark.parametrize("name", INPUTS)
def test_op_matches_pytorch(name, liger, request):
    launches = request.getfixturevalue("launches") if ON_TRITON else None
    inputs = INPUTS[name]()
    ours, stock = (both_ways(getattr(module, name), inputs) for module in (liger.functional, formulas))
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)
    assert launches or not ON_TRITON
