"""`torch.func` transforms are not supported, and the error says that liger is the reason."""

import pytest
import torch

import liger
from liger import functional
from support.models import assert_planned, assert_same_step, pair, step

REFUSED = r"liger's \w+ cannot run under torch\.func"

pytestmark = pytest.mark.every_case

OPS = {
    "swiglu": lambda x: functional.swiglu(x, x),
    "rms_norm": lambda x: functional.rms_norm(x, x[0]),
    "cross_entropy": lambda x: functional.cross_entropy(x, torch.arange(2, device=x.device)),
}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_an_op_refuses_grad_and_vmap(op, triton_device):
    x = torch.randn(3, 2, 16, device=triton_device)
    with pytest.raises(RuntimeError, match=REFUSED):
        torch.func.grad(lambda x: op(x).sum())(x[0])
    with pytest.raises(RuntimeError, match=REFUSED):
        torch.func.vmap(op)(x)


def test_a_model_refuses_grad_and_trains_afterwards(reference_device):
    stock, ours = pair("llama", num_hidden_layers=1)
    liger.apply(ours)
    step(ours)

    def loss(parameters):
        inputs = {"input_ids": torch.arange(6)[None], "use_cache": False}
        return torch.func.functional_call(ours, parameters, kwargs=inputs).logits.sum()

    with pytest.raises(RuntimeError, match=REFUSED):
        torch.func.grad(loss)({name: p.detach() for name, p in ours.named_parameters()})
    assert_same_step(step(ours), step(stock))
    assert_planned(ours)
