"""Planned layers under checkpointing of every kind, and under offloading."""

import copy
import gc
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import liger
from liger.blocks.checkpoint import Checkpoint
from liger.recognition.tracing import CHECKPOINT_FUNCTION
from support.checkpoints import KINDS, gradients
from support.compare import assert_identical
from support.models import assert_planned, assert_same_step, batch, pair, small, step, with_lora


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_every_kind_gives_the_stock_gradients(kind, lora, device):
    stock = small("qwen3", device)
    stock = with_lora(stock) if lora else stock
    model = copy.deepcopy(stock)
    liger.apply(model)
    KINDS[kind](model)
    assert_same_step(gradients(step(model)), gradients(step(stock)))
    assert_planned(model)


@pytest.mark.parametrize("kind", ["stock", "reentrant", "PyTorch's wrapper"])
@pytest.mark.parametrize("length", [1, 6])
def test_a_recomputation_repeats_every_draw(kind, length, device):
    ids = torch.randint(20, (4, length), device=device)
    inputs = {"input_ids": ids, "labels": ids, "shift_labels": ids}
    model = with_lora(small("llama", device, attention_dropout=0.3), lora_dropout=0.3)
    liger.apply(model)
    found = []
    for checkpointed in (False, True):
        if checkpointed:
            KINDS[kind](model)
        torch.manual_seed(3)
        found.append((gradients(step(model, inputs)), torch.rand(1, device=device)))
    assert_identical(*found)
    assert_planned(model)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_under_an_offloader(checkpointed, reference_device):
    stock, model = pair("qwen3")
    liger.apply(model)
    if checkpointed:
        model.activation_checkpointing_enable()
    shapes = []

    def offloaded(**inputs):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: shapes.append(t.shape) or t.clone(), lambda t: t
        ):
            return model(**inputs)

    assert_same_step(step(model, call=offloaded), step(stock))
    assert_planned(model)
    assert shapes.count((2, 6, 32)) >= 2  # each layer's input
    assert ((2, 6, 48) in shapes) != checkpointed


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_routers_loss_gets_the_stock_gradient(reentrant, reference_device):
    stock, model = pair("mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=1.0)
    liger.apply(model)
    for m in (stock, model):
        m.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_step(step(model), step(stock))
    assert_planned(model)


def test_a_second_backward_and_two_forwards_before_one(reference_device):
    stock, model = pair("gemma2")
    liger.apply(model)
    model.activation_checkpointing_enable()
    found = []
    for m in (model, stock):
        loss = m(**batch("cpu", 4)).loss + m(**batch("cpu", 7)).loss
        found += [torch.autograd.grad(loss, list(m.parameters()), retain_graph=True) for _ in range(2)]
    assert_identical(*found[:2])
    assert_same_step(*(dict(enumerate(each)) for each in found[1:3]))


def test_the_recomputation_skips_the_last_gemm(reference_device):
    class DownProjections(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += "project" in str(function) and args[0].shape[1] == 48
            return function(*args, **(kwargs or {}))

    model = small("llama")
    liger.apply(model)
    model.activation_checkpointing_enable()
    with DownProjections() as seen:
        step(model)
    assert seen.count == 2


def test_a_layers_input_is_freed_by_backward_although_the_loss_lives_on(reference_device):
    model, inputs = small("llama"), []
    liger.apply(model)
    model.activation_checkpointing_enable()
    model.model.layers[1].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))
    gc.disable()
    try:
        loss = model(**batch("cpu")).loss
        assert inputs[0]() is not None
        loss.backward()
        assert inputs[0]() is None
    finally:
        gc.enable()


def test_a_checkpoint_function_finds_the_layer_in_its_partial(reference_device):
    model, seen = small("llama"), []
    liger.apply(model)
    model.activation_checkpointing_enable()
    for layer in model.model.layers:
        setattr(layer, CHECKPOINT_FUNCTION, lambda run, *args: seen.append(run.args[0]) or run(*args))
    step(model)
    assert seen == list(model.model.layers)
    assert_planned(model)


def test_a_partial_backward_leaves_nothing_behind(reference_device):
    model = small("llama")
    liger.apply(model)
    model.activation_checkpointing_enable()
    torch.autograd.grad(model(**batch("cpu")).loss, model.model.layers[1].mlp.down_proj.weight)
    gc.collect()
    assert not [found for found in gc.get_objects() if type(found) is Checkpoint]


def test_an_input_that_changes_before_backward_is_noticed(reference_device):
    model = small("llama")
    liger.apply(model)
    model.activation_checkpointing_enable()
    output = model(**batch("cpu"), output_hidden_states=True)
    output.hidden_states[1].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.loss.backward()


def test_a_layer_whose_class_changes_still_checkpoints(mesh, reference_device):
    model = small("llama")
    liger.apply(model)
    step(model)
    model.activation_checkpointing_enable()
    layer, calls = model.model.layers[0], []
    torch.distributed.fsdp.fully_shard(layer, mesh=mesh)
    layer.self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    step(model)
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["stock", "PyTorch's wrapper"])
@pytest.mark.parametrize(
    "child", ["input_layernorm", "self_attn.q_norm", "self_attn.q_proj", "mlp", "mlp.down_proj"]
)
def test_a_hook_may_go_between_the_two_passes(child, kind, reference_device):
    stock, model = pair("qwen3")
    liger.apply(model)
    hooked = model.model.layers[1].get_submodule(child)
    KINDS[kind](model)

    def watched(**inputs):
        with hooked.register_forward_hook(lambda *_: None):
            return model(**inputs)

    assert_same_step(gradients(step(model, call=watched)), gradients(step(stock)))


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_under_compile(lora, triton_device, launches):
    stock = small("qwen3", triton_device, num_hidden_layers=1)
    stock = with_lora(stock) if lora else stock
    model = copy.deepcopy(stock)
    liger.apply(model)
    model.activation_checkpointing_enable()
    model.get_decoder().layers[0].compile(fullgraph=True, backend="aot_eager", dynamic=True)
    for length in (6, 9):
        inputs = batch(triton_device, length)
        assert_same_step(step(model, inputs), step(stock, inputs))
    assert launches["norm_rope._backward"] == 2
    assert_planned(model)
