"""Planned layers: what they launch, what they keep, and what must never be missed."""

import gc
import weakref
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import liger
from liger.blocks import recompute
from support.compare import assert_identical
from support.models import assert_planned, assert_same_step, batch, pair, small, step


@pytest.fixture(autouse=True)
def _recompute_at_any_size(monkeypatch):
    monkeypatch.setattr(recompute, "_MIN_BYTES", 0)


class Ops(TorchDispatchMode):
    """Counts the ops whose result has the shape of the hidden states."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if getattr(result, "shape", None) == (2, 6, 32):
            self.counts[function.__name__.split(".")[0].rstrip("_")] += 1
        return result


def test_a_layer_launches_no_more_than_it_must(triton_device, launches):
    stock, model = pair("qwen3", triton_device)
    liger.apply(model, fused_linear_cross_entropy=False, cross_entropy=False)
    with Ops() as ops:
        results = step(model)
    assert_same_step(results, step(stock))
    assert ops.counts["add"] == 0  # a layer's last one is in its last GEMM
    assert launches == {
        "norm._forward": 5,
        "norm._backward": 5,
        "rope._rope": 2 * (2 if triton_device.type == "cpu" else 1),  # see the next test
        "norm_rope._backward": 2,
        "tiles._sum_rows": 5 + 2,
        "glu._glu": 2 * 2,
    }


def test_attention_gets_its_q_and_k_again(triton_device, launches):
    """The rotated q and k are recomputed, not saved. In fp32, a GPU's attention saves copies of its own."""
    model = small("qwen3", triton_device, torch.bfloat16, head_dim=64)
    liger.apply(model)
    ids = batch(triton_device)["input_ids"]
    step(model, {"input_ids": ids, "labels": ids})
    assert launches["rope._rope"] == 2 * 2


def test_layers_that_are_compiled_one_by_one_share_a_graph(reference_device):
    from torch._dynamo.testing import CompileCounterWithBackend

    stock, model = pair("qwen3", num_hidden_layers=3)
    liger.apply(model)
    counter = CompileCounterWithBackend("aot_eager")
    for layer in model.model.layers:
        layer.compile(backend=counter, fullgraph=True)
    assert_same_step(step(model), step(stock))
    assert counter.frame_count == 1
    targets = [node.target for node in counter.graphs[0].graph.nodes]
    assert torch.nn.functional.linear not in targets
    assert_planned(model)


def held_bytes(model):
    """The bytes of the tensors that forward allocates and that outlive it."""
    made = {}

    class Made(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            for t in () if function.is_view else torch.utils._pytree.tree_leaves(result):
                if isinstance(t, torch.Tensor):
                    made[id(t.untyped_storage())] = weakref.ref(t.untyped_storage())
            return result

    ids = batch("cpu", 16)["input_ids"]
    with Made():
        output = model.model(ids, use_cache=False).last_hidden_state
    gc.collect()
    assert output.requires_grad
    return sum(storage().nbytes() for storage in made.values() if storage() is not None)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_what_a_layer_keeps_for_each_token(family, reference_device):
    """The residual stream twice; q, k, v and attention's output, with its 4 statistics; gate and up."""
    sizes = []
    for layers in (1, 2):
        model = small(family, num_hidden_layers=layers)
        liger.apply(model)
        sizes.append(held_bytes(model))
    assert sizes[1] - sizes[0] == (2 * 32 + 96 + 4 + 2 * 48) * 4 * 32


CHILDREN = [
    "",
    "input_layernorm",
    "self_attn",
    "self_attn.k_proj",
    "self_attn.q_norm",
    "post_attention_layernorm",
    "mlp",
    "mlp.gate_proj",
    "mlp.down_proj",
]


def first(value):
    return value[0] if isinstance(value, tuple) else value


def watch(module, kind, seen):
    def change_input(module, args, kwargs):
        seen.append((args[0] if args else kwargs["hidden_states"]).detach().clone())
        return (
            ((args[0].sin(), *args[1:]), kwargs)
            if args
            else (args, {**kwargs, "hidden_states": kwargs["hidden_states"].sin()})
        )

    def change_output(module, args, kwargs, output):
        x = args[0] if args else kwargs["hidden_states"]
        seen.extend((x.detach().clone(), first(output).detach().clone()))
        x.register_hook(seen.append)
        return (output[0].sin(), *output[1:]) if isinstance(output, tuple) else output.sin()

    if kind == "before":
        module.register_forward_pre_hook(change_input, with_kwargs=True)
    elif kind == "after":
        module.register_forward_hook(change_output, with_kwargs=True)
    else:
        module.register_full_backward_pre_hook(lambda module, gradients: seen.append(gradients[0]))


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("kind", ["before", "after", "backward"])
@pytest.mark.parametrize("child", CHILDREN)
def test_a_hook_sees_and_changes_what_it_does_in_the_stock_model(child, kind, reference_device):
    stock, model = pair("qwen3")
    liger.apply(model)
    seen = [], []
    for m, values in zip((model, stock), seen):
        watch(m.model.layers[1].get_submodule(child), kind, values)
    assert_same_step(step(model), step(stock))
    assert seen[1]
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("child", ["self_attn.k_proj", "mlp.up_proj", "mlp.down_proj"])
def test_a_projection_with_a_forward_of_its_own_is_called(child, reference_device):
    stock, model = pair("qwen3")
    liger.apply(model)
    for m in (stock, model):
        projection = m.model.layers[1].get_submodule(child)
        projection.forward = lambda x, linear=projection.forward: linear(x).sin()
    assert_same_step(step(model), step(stock))


def test_a_hook_for_all_modules_sees_every_norm_and_projection(reference_device):
    stock, model = pair("qwen3")
    liger.apply(model)
    calls = Counter()
    with torch.nn.modules.module.register_module_forward_hook(lambda m, *_: calls.update([m])):
        assert_same_step(step(model), step(stock))
    assert all(calls[m] == 1 for m in model.model.layers.modules() if hasattr(m, "weight"))


def test_hidden_states_and_their_gradients(triton_device, launches):
    stock, model = pair("qwen3", triton_device)
    liger.apply(model)
    found = []
    for m in (model, stock):
        output = m(**batch(triton_device), output_hidden_states=True)
        found.append((output.hidden_states, torch.autograd.grad(output.loss, output.hidden_states)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert launches["norm_rope._backward"] == 2


@pytest.mark.parametrize(
    "frozen", ["norm", "proj", "q_", "k_proj", "embed", "gate_proj", "down_proj", "bias"]
)
def test_with_biases_and_frozen_parts(frozen, reference_device):
    stock, model = pair("llama" if "_proj" in frozen else "qwen3", attention_bias=True, mlp_bias=True)
    liger.apply(model)
    for m in (stock, model):
        for name, parameter in m.named_parameters():
            parameter.requires_grad_(frozen not in name)
    assert_same_step(step(model), step(stock))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_second_backward_with_a_cache_and_without_a_mask(attention, device):
    stock, model = pair("gemma3_text", device)
    liger.apply(model)
    ids, found = batch(device)["input_ids"], []
    for m in (model, stock):
        m.set_attn_implementation(attention)
        loss = m(ids, labels=ids, use_cache=True).loss
        found += [torch.autograd.grad(loss, list(m.parameters()), retain_graph=True) for _ in range(2)]
    assert_identical(*found[:2])
    assert_same_step(*(dict(enumerate(gradients)) for gradients in found[1:3]))


def test_forward_has_the_same_bits_with_and_without_gradients(device):
    model = small("qwen3", device, torch.bfloat16, attention_bias=True)
    liger.apply(model)
    ids = batch(device)["input_ids"]
    with torch.no_grad():
        expected = model(ids).logits
    assert_identical(model(ids).logits, expected)


def test_a_tensor_that_changes_after_it_was_saved_is_noticed():
    x = torch.ones(3, requires_grad=True)
    q, other = 2 * x, 3 * x
    with recompute.recomputing_hooks([q], lambda node: [torch.full((3,), 2.0)]):
        unchanged = q[1:].square()
        changed, spoiled = q.add_(1).square(), other.square()
    other.add_(1)
    assert torch.autograd.grad(unchanged.sum() + changed.sum(), x, retain_graph=True)[0].tolist() == [
        12,
        20,
        20,
    ]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spoiled.sum().backward()


def test_accelerates_hook_gets_a_tensor(reference_device):
    from accelerate.hooks import ModelHook, add_hook_to_module

    class Doubling(ModelHook):
        def pre_forward(self, module, x):
            return (2 * x,), {}

    stock, model = pair("llama")
    liger.apply(model)
    for m in (stock, model):
        add_hook_to_module(m.model.layers[0].mlp, Doubling())
    assert_same_step(step(model), step(stock))


def test_generating_takes_the_plan_for_the_prompt_and_not_for_single_tokens(reference_device):
    stock, model = (m.eval() for m in pair("qwen3"))
    liger.apply(model)
    ids = batch("cpu")["input_ids"]
    with torch.no_grad():
        outputs = [m(ids, use_cache=True) for m in (model, stock)]
        assert_planned(model)
        caches = [next(v for v in output.values() if hasattr(v, "get_seq_length")) for output in outputs]
        logits = [m(ids[:, :1], past_key_values=cache).logits for m, cache in zip((model, stock), caches)]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-5)
    assert any("single token" in entry.reason for entry in liger.report(model).left)


def test_attention_weights_are_collected_when_they_are_asked_for(reference_device):
    stock, model = pair("llama")
    liger.apply(model)
    for m in (stock, model):
        m.set_attn_implementation("eager")
    ours, theirs = (m(**batch("cpu"), output_attentions=True).attentions for m in (model, stock))
    torch.testing.assert_close(ours, theirs)
    assert_same_step(step(model), step(stock))  # the hooks that collected them are still there
    assert_planned(model)


def test_an_attention_function_that_is_registered_later_is_called(monkeypatch, reference_device):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    stock, model = pair("llama")
    liger.apply(model)
    step(model)
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(
        ALL_ATTENTION_FUNCTIONS, "sdpa", lambda m, q, *rest, **kw: sdpa(m, q.sin(), *rest, **kw)
    )
    assert_same_step(step(model), step(stock))
    assert_planned(model)


@pytest.mark.parametrize("shape", [(1, 2), (3, 2), (1, 7), (5, 7)], ids=str)
def test_one_plan_serves_every_number_of_tokens(shape, device):
    stock, model = pair("qwen3", device, num_hidden_layers=1)
    liger.apply(model)
    step(model)
    ids = torch.randint(3, 96, shape, device=device)
    inputs = {"input_ids": ids, "labels": ids, "shift_labels": ids}
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert_planned(model)


def test_a_second_derivative_is_refused(reference_device):
    model = small("llama")
    liger.apply(model, fused_linear_cross_entropy=False, cross_entropy=False)
    hidden = model(**batch("cpu"), output_hidden_states=True).hidden_states[1]
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(hidden.sum(), model.model.layers[0].mlp.up_proj.weight, create_graph=True)


def test_a_weight_that_changes_before_backward_is_noticed(reference_device):
    model = small("llama")
    liger.apply(model)
    loss = model(**batch("cpu")).loss
    with torch.no_grad():
        model.model.layers[1].mlp.down_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
