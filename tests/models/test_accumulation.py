"""Under gradient accumulation a GEMM adds dW to `.grad`, but only where no hook or user could notice."""

import copy

import pytest
import torch
from torch.autograd.graph import get_gradient_edge

import liger
from liger.core import accumulation, bound
from liger.ops.low_rank import op as low_rank
from support.compare import assert_close
from support.models import assert_planned, small
from support.trl_runs import train, trainer

IDS = torch.arange(24).view(2, 2, 6)


@pytest.fixture
def added(monkeypatch):
    """Collects each `.grad` that a GEMM adds to, except in a replayed call."""
    totals, add = [], low_rank.add_weight_gradient
    monkeypatch.setattr(low_rank, "add_weight_gradient", lambda t, *rest: totals.append(t) or add(t, *rest))
    return totals


def pair(device, dtype=torch.float32):
    stock = small("llama", device, dtype, num_hidden_layers=1)
    liger.apply(ours := copy.deepcopy(stock))
    return stock, ours


def loss_of(model, ids, autocast=None):
    with torch.autocast(model.device.type, autocast, autocast is not None):
        return model(input_ids=ids.to(model.device), labels=ids.to(model.device)).loss


def accumulate(model, batches=IDS, autocast=None):
    with accumulation.in_place():
        for ids in batches:
            loss_of(model, ids, autocast).backward()
    return {name: p.grad for name, p in model.named_parameters()}


def down(model):
    return model.model.layers[0].mlp.down_proj.weight


@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.bfloat16, None), (torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16)],
)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_sums_are_right_and_replayed(dtype, autocast, checkpointed, device, added, monkeypatch):
    monkeypatch.setattr(bound, "RECORD_AT_CALL", 1)
    (stock, ours), batches = pair(device, dtype), [*IDS, IDS[0] + 1]
    if checkpointed:
        ours.activation_checkpointing_enable()
    truth = accumulate(copy.deepcopy(stock).double(), batches)
    found, eager = accumulate(ours, batches, autocast), accumulate(stock, batches, autocast)
    for name in found:
        assert_close(name, found[name], eager[name], truth[name], 2**-7)
    assert len(added) == 7  # the first batch has no `.grad` yet, and the third is replayed
    assert_planned(ours)


WATCHERS = {
    "a hook": lambda p, seen: p.register_hook(lambda g: seen.append(g.clone())),
    "a hook after the sum": lambda p, seen: p.register_post_accumulate_grad_hook(
        lambda p: seen.append(p.grad.clone())
    ),
    "a hook before its node": lambda p, seen: get_gradient_edge(p).node.register_prehook(seen.extend),
    "a hook after its node": lambda p, seen: get_gradient_edge(p).node.register_hook(
        lambda _, incoming: seen.extend(incoming)
    ),
}


@pytest.mark.parametrize("watch", WATCHERS.values(), ids=WATCHERS)
def test_a_hook_sees_what_it_would_have(watch, reference_device, added):
    models, seen = pair(reference_device), ([], [])
    for model, log in zip(models, seen):
        _kept_alive = get_gradient_edge(down(model))
        watch(down(model), log)
        accumulate(model)
    torch.testing.assert_close(*seen)
    assert (len(seen[1]), len(added)) == (2, 6)


def test_a_backward_that_does_not_accumulate_leaves_the_sums_alone(reference_device, added):
    stock, ours = pair(reference_device)
    before = copy.deepcopy(accumulate(ours, IDS[:1]))
    with accumulation.in_place():
        found, expected = (torch.autograd.grad(loss_of(m, IDS[1]), down(m)) for m in (ours, stock))
        loss_of(ours, IDS[1]).backward(inputs=[ours.model.embed_tokens.weight])
    torch.testing.assert_close(found, expected)
    assert torch.equal(down(ours).grad, before["model.layers.0.mlp.down_proj.weight"])
    assert not added


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_a_weight_with_a_second_use_and_a_transposed_sum(reference_device, added):
    models = pair(reference_device)
    for model in models:
        mlp = model.model.layers[0].mlp
        mlp.up_proj.weight = mlp.gate_proj.weight
        down(model).grad = torch.ones(down(model).shape[::-1]).T
        with accumulation.in_place():
            for ids in IDS:
                (loss_of(model, ids) + mlp.up_proj.weight.square().sum()).backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models))
    assert len(added) == 6


def test_a_weight_that_was_frozen_after_forward_gets_nothing(reference_device, added):
    _, ours = pair(reference_device)
    before = accumulate(ours, IDS[:1])["model.layers.0.mlp.down_proj.weight"].clone()
    loss = loss_of(ours, IDS[1])
    down(ours).requires_grad_(False)
    with accumulation.in_place():
        loss.backward()
    assert torch.equal(down(ours).grad, before)
    assert len(added) == 6


def test_an_input_that_requires_a_gradient_and_has_no_node(reference_device, added):
    models = pair(reference_device)
    for model in models:
        for ids in IDS:
            embedded = model.model.embed_tokens(ids)
            with torch.no_grad():
                view = embedded[:1]
            with accumulation.in_place():
                model(inputs_embeds=view, labels=ids[:1]).loss.backward()
    torch.testing.assert_close(*([p.grad for p in model.model.layers.parameters()] for model in models))
    assert len(added) == 7


def test_outside_a_trainer_autograd_adds(reference_device, added):
    _, ours = pair(reference_device)
    for ids in IDS:
        loss_of(ours, ids).backward()
    assert_planned(ours)
    assert not added


@pytest.mark.parametrize("distributed", [False, True])
def test_a_trainer_allows_it_unless_it_is_distributed(
    distributed, tmp_path, reference_device, added, request
):
    """`test_apply_to_trainer.py` compares such a run with the stock trainer's."""
    ours = trainer("SFT", tmp_path, reference_device, gradient_accumulation_steps=2, max_steps=1)
    if distributed:
        request.getfixturevalue("mesh")
    liger.apply(ours)
    try:
        train(ours)
    finally:
        liger.revert(ours)
    assert bool(added) != distributed
    assert "backward" not in vars(ours.accelerator)
    assert not accumulation.is_allowed()
