"""Uses of a model that are too particular for the draws of `test_setups.py`, against the stock model."""

import copy
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import liger
from liger.core import accumulation, bound
from liger.integrations.stand_in.functions import fused_linear_cross_entropy_forward
from support import sweep
from support.models import assert_same_step, padded_batch, reason_left, small, step
from support.setups import lora


def test_a_late_read_of_the_logits_ignores_a_patch_that_came_after_the_call(reference_device):
    stock, inputs, linear = small("llama"), padded_batch("cpu"), F.linear
    liger.apply(model := copy.deepcopy(stock))
    outputs = [each(**inputs) for each in (model, stock)]
    with mock.patch.object(F, "linear", lambda *args: 2 * linear(*args)):
        assert_same_step(*({"logits": output.logits.detach()} for output in outputs))
    assert reason_left(model, "fused_linear_cross_entropy") is None


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize("adapted", [False, True], ids=["all weights", "LoRA"])
def test_an_unpadded_mixture_is_evaluated_in_inference_mode_and_then_trained(
    family, adapted, reference_device
):
    """Its first call in each mode probes whether the padding matters to the experts, and to a mixer."""
    stock, inputs, _ = sweep.stock_run("text", family)
    stock, inputs = sweep.tuned(stock) if adapted else stock, sweep.padded(inputs, "right")
    liger.apply(model := copy.deepcopy(stock), unpad=True)
    with torch.inference_mode():
        assert_same_step(*({"loss": each.eval()(**inputs).loss} for each in (model, stock)))
    assert reason_left(model, "unpad") is None
    assert not sweep.mismatches(*(sweep.step(each.train(), inputs) for each in (model, stock)))


def test_liger_kernels_bare_forward_of_the_head_runs_in_inference_mode(reference_device):
    weight, target = nn.Parameter(torch.randn(9, 8)), torch.arange(4)
    with torch.inference_mode():
        x = torch.randn(4, 8)
        loss = fused_linear_cross_entropy_forward(x, weight, target)[0]
        torch.testing.assert_close(loss, F.cross_entropy(x @ weight.T, target))


def training_step(model, **changes):
    return step(model, {**padded_batch("cpu"), **changes})


def logits_in_another_order(model):
    """The labels then have the mask's shape, and belong to other positions."""
    return training_step(model, logits_to_keep=torch.arange(9).flip(0))


def gradient_of_an_input_that_a_pre_hook_took(model):
    taken = []
    model.model.layers[1].register_forward_pre_hook(lambda _, args: taken.append(args[0]))
    loss = model(**padded_batch("cpu")).loss
    return {"gradient": torch.autograd.grad(loss, taken[0])[0]}


def pre_hook_that_writes_past_autograd(model):
    def steer(_, args):
        args[0].data[..., :8] = 1

    model.model.layers[1].register_forward_pre_hook(steer)
    return training_step(model)


def pre_hook_that_narrows_the_mask_in_place(model):
    def hide_the_first_token(_, args, kwargs):
        kwargs["attention_mask"][:, :, 1:, 0] = False

    model.activation_checkpointing_disable()  # the first layer would be recomputed with the narrowed mask
    model.model.layers[1].register_forward_pre_hook(hide_the_first_token, with_kwargs=True)
    with torch.no_grad():
        return {"loss": model(**padded_batch("cpu")).loss}


def empty_row(model):
    return step(model, padded_batch("cpu", (9, 0, 1)))


def bidirectional_attention(model):
    return step(model, {**padded_batch("cpu", (9, 9)), "is_causal": False})


def labels_and_mask_that_change_before_backward(model):
    inputs = padded_batch("cpu")
    loss = model(**inputs).loss
    inputs["labels"].fill_(5)
    inputs["attention_mask"].fill_(1)
    return dict(enumerate(torch.autograd.grad(loss, list(model.parameters()))))


def gradients_in_one_unaligned_buffer(model):
    sizes = [p.numel() for p in model.parameters()]
    buffer = torch.zeros(1 + sum(sizes))
    for parameter, part in zip(model.parameters(), buffer[1:].split(sizes)):
        parameter.grad = part.view_as(parameter)
    with accumulation.in_place():
        for seed in range(2):
            model(**padded_batch("cpu", seed=seed)).loss.backward()
    return {"buffer": buffer}


def weights_that_become_transposed_and_strided(model):
    training_step(model)
    for p in model.parameters():
        p.data = p.data.T.contiguous().T if p.dim() == 2 else p.data.repeat_interleave(2)[::2]
    return training_step(model)


def pruning_and_weight_norm(model):
    training_step(model)
    first, second = model.model.layers
    prune.l1_unstructured(first.mlp.up_proj, "weight", 0.5)
    prune.l1_unstructured(first.input_layernorm, "weight", 0.5)
    parametrizations.weight_norm(second.self_attn.q_proj)
    parametrizations.weight_norm(second.input_layernorm, dim=None)
    return training_step(model)


def trained_rotary_angles(model):
    model.scale = nn.Parameter(torch.ones(8))
    model.model.rotary_emb.register_forward_hook(lambda _, args, ys: tuple(model.scale * y for y in ys))
    return training_step(model)


def checkpoint_around_the_whole_model(model):
    loss = checkpoint(lambda: model(**padded_batch("cpu")).loss, use_reentrant=False)
    return dict(enumerate(torch.autograd.grad(loss, list(model.parameters()))))


def replicated_layers(model):
    return training_step(peft.get_peft_model(model, lora(layer_replication=[[0, 2], [1, 2]])))


def prompt_tuning(model):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return step(peft.get_peft_model(model, config), padded_batch("cpu", side="left"))


USES = [
    logits_in_another_order,
    gradient_of_an_input_that_a_pre_hook_took,
    pre_hook_that_writes_past_autograd,
    pre_hook_that_narrows_the_mask_in_place,
    empty_row,
    bidirectional_attention,
    labels_and_mask_that_change_before_backward,
    gradients_in_one_unaligned_buffer,
    weights_that_become_transposed_and_strided,
    pruning_and_weight_norm,
    trained_rotary_angles,
    checkpoint_around_the_whole_model,
    replicated_layers,
    prompt_tuning,
]


@pytest.mark.parametrize("use", USES)
def test_with_every_switch_the_results_are_the_stock_ones(use, reference_device, monkeypatch):
    monkeypatch.setattr(bound, "RECORD_AT_CALL", 1)
    stock = small("llama", use_cache=False)
    stock.activation_checkpointing_enable()
    liger.apply(model := copy.deepcopy(stock), unpad=True, any_loss=True, activation_bytes=30_000)
    assert_same_step(*(torch.manual_seed(1) and use(each) for each in (model, stock)))
    assert "fusions" in {entry.op for entry in liger.report(model).swapped}
