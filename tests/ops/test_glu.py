import pytest
import torch

from support.table import OPS, every_dtype, to

every_activation = pytest.mark.parametrize("name", ["swiglu", "geglu", "geglu_exact"])


@every_activation
@every_dtype
@pytest.mark.parametrize("size", [0.0, 1e-3, 6.0, 100.0, 1e4])
def test_extreme_gates(name, dtype, size, device):
    gate = size * torch.linspace(-1, 1, 64)
    OPS[name].check(to({"gate": gate, "up": torch.rand(64)}, device, dtype))


@every_activation
def test_forward_rounds_where_the_model_rounds(name, device):
    inputs = OPS[name].inputs(device, width=512)
    inputs["gate"].clamp_(min=-3)  # below that, PyTorch's own 1 + tanh cancels
    assert (OPS[name].ours(**inputs) != OPS[name].formula(**inputs)).float().mean() < 0.005


@every_activation
def test_one_tensor_as_both_arguments(name, device):
    op = OPS[name]
    x = torch.randn(3, 20, device=device, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x, x).sum(), x) for f in (op.ours, op.formula)))


@every_activation
def test_scalars(name, device):
    OPS[name].check(to({"gate": torch.tensor(0.7), "up": torch.tensor(-2.0)}, device, torch.float32))
