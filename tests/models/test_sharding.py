"""PyTorch's own engines, in a group of one process."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import liger
from support.models import assert_same_step, batch, pair, step


def test_ddp(mesh, reference_device):
    stock, model = pair("llama")
    liger.apply(model)
    assert_same_step(step(model, call=DistributedDataParallel(model)), step(stock))


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("head", ["in the root", "its own unit"])
@pytest.mark.filterwarnings("ignore:liger cannot fuse .* its head has a hook")
def test_fsdp2_with_a_sharded_head(order, head, mesh, reference_device):
    stock, model = pair("llama")
    if order == "before":
        liger.apply(model)
    for unit in (*model.model.layers, *([model.lm_head] if head == "its own unit" else []), model):
        fully_shard(unit, mesh=mesh)
    if order == "after":
        liger.apply(model)
    results = {name: t if name == "loss" else t.full_tensor() for name, t in step(model).items()}
    assert_same_step(results, step(stock))
    assert isinstance(model(**batch("cpu")).logits, torch.Tensor) == (head == "its own unit")
