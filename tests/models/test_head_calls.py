"""Other people's ways to call a model with labels, and what the head's swaps note of each."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from transformers import LlamaForCausalLM

import liger
from liger.core import activity
from support.models import assert_same_step, batch, pair, small, step

ONLY_THE_HEAD = {"rms_norm": False, "rope": False, "swiglu": False}


def noted(model):
    """Why the fused head and the cross entropy did not run: None if they did."""
    outcomes = activity.outcomes_of(model)
    ops = ("fused_linear_cross_entropy", "cross_entropy")
    return tuple(outcomes[op].reason if op in outcomes else "no note" for op in ops)


@dataclasses.dataclass(frozen=True)
class Record:
    loss: Any
    logits: Any


class Named(NamedTuple):
    loss: Any
    logits: Any


#: How a subclass packs its loss and its logits, and how its caller unpacks them.
RESULTS = {
    "the bare loss": (lambda loss, logits: loss, lambda loss: (loss, None)),
    "a dataclass": (Record, lambda result: (result.loss, result.logits)),
    "a named tuple": (Named, lambda result: (result.loss, result.logits)),
    "nested": (lambda loss, logits: [loss, {"logits": (logits,)}], lambda r: (r[0], r[1]["logits"][0])),
}


@pytest.mark.parametrize("how", ["training", "evaluation", pytest.param("compiled", marks=pytest.mark.long)])
@pytest.mark.parametrize(("pack", "unpack"), RESULTS.values(), ids=RESULTS)
def test_a_subclass_returns_what_it_likes(pack, unpack, how, reference_device, built_logits):
    class Packing(LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            return pack(output.loss, output.logits)

    stock, model = pair("llama", num_hidden_layers=1)
    stock.__class__ = model.__class__ = Packing
    liger.apply(model, **ONLY_THE_HEAD)
    if how == "compiled":
        model.compile(backend="eager", fullgraph=True)
    with torch.set_grad_enabled(how != "evaluation"):
        ours, theirs = (m.train(how != "evaluation")(**batch("cpu")) for m in (model, stock))
    assert (type(ours), noted(model)[0], built_logits) == (type(theirs), None, [])
    (loss, logits), expected = unpack(ours), unpack(theirs)
    torch.testing.assert_close(
        (loss, logits[...] if how == "compiled" and logits is not None else logits), expected
    )


def test_labels_by_position(reference_device):
    stock, model = pair("llama", num_hidden_layers=1)
    liger.apply(model, **ONLY_THE_HEAD)
    ids = batch("cpu")["input_ids"]
    torch.testing.assert_close(*(m(ids, None, None, None, None, ids).loss for m in (model, stock)))
    assert noted(model)[0] is None


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_a_step_without_memory(kind, reference_device):
    config = small("llama", num_hidden_layers=1).config
    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        model = LlamaForCausalLM(config)
        liger.apply(model, **ONLY_THE_HEAD)
        ids = torch.zeros(2, 6, dtype=torch.long)
        output = model(ids, labels=ids)
        output.loss.backward()
        assert output.logits.argmax(-1).shape == (2, 6)
    assert (model.lm_head.weight.grad.shape, noted(model)[0]) == ((96, 32), None)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.long)])
def test_export_with_labels(strict, reference_device):
    stock, model = pair("llama", num_hidden_layers=1)
    liger.apply(model, **ONLY_THE_HEAD)
    ids = batch("cpu")["input_ids"]
    inputs = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    output, expected = (
        torch.export.export(model, (), inputs, strict=strict).module()(**inputs),
        stock(**inputs),
    )
    torch.testing.assert_close((output.loss, output.logits), (expected.loss, expected.logits))


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.filterwarnings("ignore:liger. a gradient passes the logits")
def test_under_lora_the_frozen_head_is_fused_and_its_logits_can_be_trained_on(order, reference_device):
    def adapt(model):
        torch.manual_seed(3)
        return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))

    def distilled(model):
        model.zero_grad()
        with torch.no_grad(), model.disable_adapter():
            teacher = model(**batch("cpu")).logits
        output = model(**batch("cpu"))
        (output.loss + (output.logits - teacher).square().mean()).backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    stock, inner = pair("llama", num_hidden_layers=1)
    if order == "before":
        liger.apply(inner, **ONLY_THE_HEAD)
    stock, model = adapt(stock), adapt(inner)
    if order == "after":
        liger.apply(model, **ONLY_THE_HEAD)
    assert_same_step(distilled(model), distilled(stock))
    call = torch.compile(model, backend="eager", fullgraph=True) if order == "after" else None
    activity.forget(inner)
    assert_same_step(step(model, call=call), step(stock))
    assert noted(inner)[0] is None


def test_each_call_notes_what_ran(reference_device):
    model = small("llama", num_hidden_layers=1)
    liger.apply(model, **ONLY_THE_HEAD)
    assert noted(model) == ("no note", "no note")
    step(model)
    assert noted(model) == (None, "the fused head computed the loss")
    model(batch("cpu")["input_ids"])
    assert noted(model)[0] == "it was called without labels"

    model.lm_head.register_forward_hook(lambda module, args, output: output + 1)
    with pytest.warns(UserWarning, match="its head has a hook") as caught:
        step(model), step(model)
    assert (len(caught), noted(model)) == (1, ("its head has a hook, which needs the logits", None))


def test_after_apply_the_losss_keywords_are_ignored_as_the_stock_model_does(reference_device):
    stock, model = pair("llama", num_hidden_layers=1)
    liger.apply(model, **ONLY_THE_HEAD)
    inputs = {**batch("cpu"), "label_smoothing": 0.1}
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert model(inputs["input_ids"], shift_labels=inputs["labels"]).loss is None


@pytest.mark.long
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_graph_serves_every_length_and_its_logits_can_be_read(backend, triton_device):
    from torch._dynamo.testing import CompileCounterWithBackend

    stock, model = pair("llama", triton_device, num_hidden_layers=1)
    liger.apply(model, **ONLY_THE_HEAD)
    counter, counts = CompileCounterWithBackend(backend), set()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for length in (6, 7, 13):
        ids = batch(triton_device, length)["input_ids"]
        ours, theirs = (m(input_ids=ids, labels=ids.clone(), use_cache=False) for m in (compiled, stock))
        torch.testing.assert_close(
            (ours.loss, ours.logits[...]), (theirs.loss, theirs.logits), rtol=1e-4, atol=1e-4
        )
        counts.add(counter.frame_count)
    assert (len(counts), noted(model)[0]) == (1, None)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_head_and_its_loss_never_synchronise_with_the_host(triton_device):
    model = small("llama", triton_device, torch.bfloat16, num_hidden_layers=1)
    liger.apply(model)
    step(model)
    # From the decoder's end on: transformers itself looks at the mask and the positions.
    model.model.register_forward_hook(lambda *args: torch.cuda.set_sync_debug_mode("error"))
    inputs = batch(triton_device)
    try:
        step(model, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert noted(model)[0] is None


@pytest.mark.parametrize("labels", [False, True])
def test_another_thread_calls_the_model_during_a_step(labels, reference_device):
    stock, model = pair("llama")
    liger.apply(model, **ONLY_THE_HEAD)
    inputs, found = {name: t for name, t in batch("cpu").items() if labels or name != "labels"}, []

    def meanwhile(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as thread:
            found.append(thread.submit(model, **inputs).result().logits)

    hook = model.model.norm.register_forward_hook(meanwhile)
    assert_same_step(step(model), step(stock))
    assert noted(model)[0] is None
    assert type(found[0]) is torch.Tensor
    torch.testing.assert_close(found[0], stock(**inputs).logits)
