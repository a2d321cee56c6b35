"""What a head holds between its forward and its backward, as the manual's "Memory of the heads" has it."""

import gc
import weakref

import pytest
import torch

from liger.ops.head import chunks
from support.table import OPS


@pytest.mark.parametrize("name", ["head", "linear_kl_div"])
@pytest.mark.parametrize(
    ("reduction", "dtype", "trained", "each"),
    [
        ("sum", torch.bfloat16, True, 1),
        ("none", torch.bfloat16, True, 0),
        ("sum", torch.float16, True, 0),
        ("sum", torch.bfloat16, False, 0),
    ],
    ids=["reduced", "unreduced", "fp16", "frozen"],
)
def test_gradients_of_the_weight_that_await_a_backward(
    name, reduction, dtype, trained, each, reference_device, monkeypatch
):
    allocate, alive = chunks.gradients_like, []

    def watched(operands, needs):
        gradients = allocate(operands, needs)
        alive.extend([] if gradients[1] is None else [weakref.ref(gradients[1].untyped_storage())])
        return gradients

    def held():
        gc.collect()
        return sum(storage() is not None for storage in alive)

    monkeypatch.setattr(chunks, "gradients_like", watched)
    inputs = OPS[name].inputs(reference_device, dtype)
    inputs["x"].requires_grad_()
    inputs["weight"].requires_grad_(trained)
    losses = [OPS[name].bare(**inputs, reduction=reduction).sum() for _ in range(3)]
    assert held() == 3 * each
    sum(losses).backward()
    inputs["weight"].grad = None
    assert len(alive) == 3 * trained
    assert held() == 0  # though the losses and their graphs are still there
