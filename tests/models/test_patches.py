"""A swap holds only while what was checked is unchanged, whoever patches what, before or after `apply`."""

import contextlib
import copy
import functools
import os
import pickle
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import liger
from liger.recognition.verdict import forget_shared
from support.models import assert_planned, assert_same_step, batch, count_launches, pair, small, step


def changed(value):
    return (value[0].sin(), *value[1:]) if isinstance(value, tuple) else value.sin()


def wrapping(owner, name):
    def patch(monkeypatch, models):
        stock = getattr(owner, name)
        call = stock if isinstance(stock, nn.Module) else functools.partial(stock)

        @functools.wraps(stock, updated=())
        def wrapper(*args, **kwargs):
            return changed(call(*args, **kwargs))

        monkeypatch.setattr(owner, name, wrapper)

    return patch


def reloaded(monkeypatch, models):
    """IPython's autoreload keeps the function, and exchanges its code."""

    def forward(self, x):
        return self.down_proj(self.gate_proj(x).relu() * self.up_proj(x))

    monkeypatch.setattr(qwen3.Qwen3MLP.forward, "__code__", forward.__code__)


def setting(path, name, value):
    def patch(monkeypatch, models):
        for model in models:
            module = model.model.layers[1].get_submodule(path)
            module._modules.pop(name, None)
            setattr(module, name, copy.deepcopy(value))

    return patch


def fake_quantisation(monkeypatch, models):
    def forward(self, x):
        return F.linear(x, self.weight + ((8 * self.weight).round() / 8 - self.weight).detach(), self.bias)

    monkeypatch.setattr(nn.Linear, "forward", forward)


def another_class(monkeypatch, models):
    class Doubling(qwen3.Qwen3RMSNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    for model in models:
        model.model.layers[1].input_layernorm.__class__ = Doubling


def parametrised(monkeypatch, models):
    for model in models:
        for path in ("input_layernorm", "mlp.up_proj"):
            nn.utils.parametrize.register_parametrization(
                model.model.layers[1].get_submodule(path), "weight", nn.Tanh()
            )


def every_modules_call(monkeypatch, models):
    def call(module, *args, stock=nn.Module.__call__, **kwargs):
        result = stock(module, *args, **kwargs)
        return changed(result) if isinstance(module, nn.Linear) else result

    monkeypatch.setattr(nn.Module, "__call__", call)


PATCHES = {
    "the layer's class": wrapping(qwen3.Qwen3DecoderLayer, "forward"),
    "attention's class": wrapping(qwen3.Qwen3Attention, "forward"),
    "the MLP's class": wrapping(qwen3.Qwen3MLP, "forward"),
    "the norm's class": wrapping(qwen3.Qwen3RMSNorm, "forward"),
    "the rotary function": wrapping(qwen3, "apply_rotary_pos_emb"),
    "a function that the rotary calls": wrapping(qwen3, "rotate_half"),
    "a function of PyTorch's": wrapping(F, "silu"),
    "a class's __call__": wrapping(qwen3.Qwen3MLP, "__call__"),
    "every module's __call__": every_modules_call,
    "autoreload": reloaded,
    "fake quantisation": fake_quantisation,
    "a function for the activation": setting("mlp", "act_fn", F.relu),
    "another activation of ours": setting("mlp", "act_fn", nn.GELU()),
    "eps": setting("input_layernorm", "variance_epsilon", 0.5),
    "attention's scale": setting("self_attn", "scaling", 2.0),
    "another child": setting("self_attn", "q_norm", nn.Tanh()),
    "another class": another_class,
    "a parametrisation": parametrised,
}


@pytest.mark.filterwarnings("ignore:liger cannot fuse")
@pytest.mark.parametrize("patch", PATCHES)
@pytest.mark.parametrize("when", ["before", "after", "after, unplanned"])
def test_a_patch_is_heeded_and_so_is_its_removal(patch, when, reference_device):
    stock, model = pair("qwen3")
    unpatched = step(copy.deepcopy(stock))
    if when != "before":
        liger.apply(model, fusions=when == "after")
        step(model)
    with pytest.MonkeyPatch.context() as monkeypatch:
        PATCHES[patch](monkeypatch, (stock, model))
        if when == "before":
            liger.apply(model)
        expected = step(stock)
        assert expected["loss"] != unpatched["loss"]
        assert_same_step(step(model), expected)
    assert_same_step(step(model), step(stock))


@pytest.mark.parametrize("patch", ["the norm's class", "a function that the rotary calls", "eps"])
def test_compiled_code_heeds_a_patch_too(patch, monkeypatch, reference_device):
    stock, model = pair("qwen3")
    liger.apply(model)
    model.model.layers[1].compile(backend="eager", fullgraph=True)
    step(model)
    PATCHES[patch](monkeypatch, (stock, model))
    assert_same_step(step(model), step(stock))


@pytest.mark.filterwarnings("ignore:liger cannot fuse")
def test_a_function_mode_sees_every_linear(reference_device):
    class Changing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return changed(result) if function is F.linear else result

    stock, model = pair("qwen3")
    liger.apply(model)
    with Changing():
        assert_same_step(step(model), step(stock))
    with torch.device("cpu"):
        assert_same_step(step(model), step(stock))
    assert_planned(model)


def test_attention_functions_that_differ_only_in_a_tensor(monkeypatch, reference_device):
    def without(head, attend=qwen3.eager_attention_forward):
        kept = 1 - torch.eye(4)[head, :, None]
        return lambda *args, **kwargs: (kept * attend(*args, **kwargs)[0], None)

    stock, model = pair("qwen3", attn_implementation="eager")
    liger.apply(model)
    for head in range(2):
        monkeypatch.setattr(qwen3, "eager_attention_forward", without(head))
        assert_same_step(step(model), step(stock))
        assert_planned(model)


def test_a_setting_that_changes_with_every_call_ends_in_the_models_own_code(reference_device):
    norm, x = qwen3.Qwen3RMSNorm(8), torch.randn(2, 8)
    liger.apply(norm)
    with pytest.warns(UserWarning, match="keep changing"):  # noqa: PT031
        for i in range(70):
            norm.variance_epsilon = 0.01 * (i + 1)
            torch.testing.assert_close(norm(x), type(norm).forward(norm, x))


@pytest.mark.parametrize("path", ["", "input_layernorm", "self_attn", "mlp"])
@pytest.mark.parametrize("then", [liger.apply, liger.revert], ids=["apply", "revert"])
def test_a_wrapper_around_our_forward_stays(path, then, reference_device):
    stock, model = pair("qwen3")
    liger.apply(model)
    for m in (stock, model):
        module = m.model.layers[0].get_submodule(path)
        module.forward = functools.wraps(module.forward)(
            lambda *a, inner=module.forward, **k: changed(inner(*a, **k))
        )
    assert_same_step(step(model), step(stock))
    then(model)
    assert_same_step(step(model), step(stock))


def test_nothing_is_left_in_a_python_module_or_on_a_class(reference_device):
    def state():
        classes = [type(module) for module in model.modules()]
        return [
            set(vars(owner))
            for owner in (qwen3, qwen3.apply_rotary_pos_emb, *classes, *(c.forward for c in classes))
        ]

    model = small("qwen3")
    step(model)
    before = state()
    for fusions in (True, False):
        liger.apply(model, fusions=fusions)
        step(model)
    assert state() == before


def test_an_input_by_its_own_name(device):
    model, x = nn.Sequential(nn.LayerNorm(8)).to(device), torch.randn(2, 8, device=device)
    expected = model[0](input=x)
    liger.apply(model)
    torch.testing.assert_close(model[0](input=x), expected)


def test_a_project_with_a_module_named_kernels(monkeypatch, reference_device):
    stock, model = pair("llama")
    for m in (stock, model):
        m.model.norm.forward = torch.relu
    monkeypatch.setitem(sys.modules, "kernels", types.ModuleType("kernels"))
    liger.apply(model)
    assert_same_step(step(model), step(stock))


@pytest.mark.parametrize("library", ["pickle", "dill", "cloudpickle"])
def test_a_pickle_is_the_stock_model_and_needs_no_liger(library, reference_device):
    stock, model = pair("qwen3")
    liger.apply(model)
    step(model)
    with pytest.warns(UserWarning, match="swaps are not pickled"):
        data = pytest.importorskip(library).dumps(model)
    assert b"liger." not in data
    assert_same_step(step(pickle.loads(data)), step(stock))


WRAPPERS = {
    "PEFT": lambda m: get_peft_model(m, LoraConfig(modules_to_save=["lm_head", "input_layernorm"])),
    "compile": functools.partial(torch.compile, backend="eager"),
    "a checkpoint": checkpoint_wrapper,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_deep_copy_keeps_a_wrapper_that_passes_attributes_on(wrapper, reference_device):
    stock, model = pair("qwen3")
    liger.apply(model)
    stock, model = (copy.deepcopy(WRAPPERS[wrapper](m)) for m in (stock, model))
    assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]
    model.load_state_dict(stock.state_dict())
    with torch.compiler.set_stance("force_eager"):
        assert_same_step(step(model), step(stock))
    assert any(entry.op == "fusions" for entry in liger.report(model).swapped)


@pytest.mark.parametrize("path", ["self_attn", "input_layernorm", "mlp"])
def test_a_shallow_copy_runs_on_its_own_attributes(path, reference_device):
    stock, model = pair("qwen3")
    liger.apply(model)
    step(model)
    for m in (stock, model):
        with pytest.warns(UserWarning, match="copy.copy") if m is model else contextlib.nullcontext():
            twin = copy.copy(m.model.layers[0].get_submodule(path))
        vars(twin).update(scaling=3.0, variance_epsilon=0.5, act_fn=torch.tanh)
        setattr(m.model.layers[1], path, twin)
    assert_same_step(step(model), step(stock))


def test_switching_transformers_kernels_off_leaves_ours_on(pretrained, launches):
    """`Trainer` switches them off when it runs on several GPUs without `torchrun`."""
    model = pretrained()
    liger.apply(model)
    model.use_kernels = False
    assert count_launches(model.train(), launches) == (5, 2, 2, 1)
    assert_planned(model)


@pytest.mark.parametrize("tiled", [False, True], ids=["planned", "tiled"])
def test_functional_call(tiled, monkeypatch, reference_device):
    monkeypatch.setattr("liger.blocks.tiled._MIN_TILE_TOKENS", 4)
    stock, model = pair("llama")
    liger.apply(model, tiled_mlp=tiled)
    found = []
    for m in (model, stock):
        lent = {name: (1.5 * p.detach()).requires_grad_() for name, p in m.named_parameters()}
        loss = torch.func.functional_call(m, lent, kwargs=batch("cpu")).loss
        found.append(dict(zip(lent, torch.autograd.grad(loss, list(lent.values())))))
    assert_same_step(*found)


class FromTheThirdToken(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear = linear

    def forward(self, x):
        return self.linear(x) * (1 + (torch.arange(x.shape[1]) >= 2))[:, None]


@pytest.mark.parametrize("how", ["adapter", "hook"])
def test_what_depends_on_the_position_is_not_cut_into_tiles(how, monkeypatch, reference_device):
    monkeypatch.setattr("liger.blocks.tiled._MIN_TILE_TOKENS", 4)
    stock, model = pair("llama", num_hidden_layers=1)
    liger.apply(model, tiled_mlp=True)
    for mlp in (m.model.layers[0].mlp for m in (stock, model)):
        if how == "adapter":
            mlp.up_proj = FromTheThirdToken(mlp.up_proj)
        else:
            mlp.up_proj.register_forward_hook(lambda module, args, y: y.cumsum(1))
    assert_same_step(step(model), step(stock))
    assert [entry.op for entry in liger.report(model).left if "one tile" in entry.reason] == ["tiled_mlp"]


def test_a_second_apply_looks_again_at_what_no_guard_sees(monkeypatch, reference_device):
    class ScaledRMSNorm(nn.RMSNorm):
        def forward(self, x):
            return super().forward(x) * float(os.environ["NORM_SCALE"])

    monkeypatch.setattr(sys.modules["liger.integrations.apply"], "forget_shared", forget_shared)
    monkeypatch.setenv("NORM_SCALE", "1")
    assert liger.apply(norm := ScaledRMSNorm(8)).left == ()
    monkeypatch.setenv("NORM_SCALE", "2")
    assert liger.apply(norm).swapped == ()
