"""Patches and hooks around the head and its loss, before and after `apply`, against the stock model."""

import functools
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from transformers import LlamaForCausalLM
from transformers.loss import loss_utils

import liger
from liger.core import activity
from support.models import assert_same_step, batch, pair, step

FUSED = "fused_linear_cross_entropy"
ONLY_THE_HEAD = {"rms_norm": False, "rope": False, "swiglu": False}
may_not_fuse = pytest.mark.filterwarnings("ignore:liger cannot fuse")


@pytest.fixture
def stock_and_model(reference_device):
    return pair("llama", num_hidden_layers=1)


def reason_noted(model, op=FUSED):
    return activity.outcomes_of(model)[op].reason


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


def with_a_doubled_loss(forward):
    def patched(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.loss = 2 * output.loss
        return output

    return patched


def rounded(self, input):
    return F.linear(input, self.weight + ((4 * self.weight).round() / 4 - self.weight).detach(), self.bias)


def fixed_cross_entropy(source, target, num_items_in_batch=None, ignore_index=-100, **kwargs):
    return nn.functional.cross_entropy(source, target, label_smoothing=0.1)


def wrap(owner, name):
    return lambda patch: patch.setattr(owner, name, doubled(getattr(owner, name)))


SMOOTHED = (*F.cross_entropy.__defaults__[:-1], 0.1)

#: A patch, and what the report says of the head under it.
PATCHES = {
    "the class's forward": (
        lambda patch: patch.setattr(
            LlamaForCausalLM, "forward", with_a_doubled_loss(LlamaForCausalLM.forward)
        ),
        "computes the loss itself",
    ),
    "the table of losses": (
        lambda patch: patch.setitem(
            loss_utils.LOSS_MAPPING, "ForCausalLM", doubled(loss_utils.ForCausalLMLoss)
        ),
        "not the stock causal one",
    ),
    "the class's loss": (
        lambda patch: patch.setattr(
            LlamaForCausalLM,
            "_loss_function",
            staticmethod(doubled(loss_utils.ForCausalLMLoss)),
            raising=False,
        ),
        "not the stock causal one",
    ),
    "fixed_cross_entropy": (
        lambda patch: patch.setattr(loss_utils, "fixed_cross_entropy", fixed_cross_entropy),
        "fixed_cross_entropy has been replaced",
    ),
    "its code, as autoreload does": (
        lambda patch: patch.setattr(loss_utils.fixed_cross_entropy, "__code__", fixed_cross_entropy.__code__),
        "code of its loss has changed|something other than",
    ),
    "F.cross_entropy": (wrap(F, "cross_entropy"), "functional.cross_entropy has been replaced"),
    "its defaults": (
        lambda patch: patch.setattr(F.cross_entropy, "__defaults__", SMOOTHED),
        "defaults of torch.nn.functional.cross_entropy have been changed",
    ),
    "Linear.forward": (
        lambda patch: patch.setattr(nn.Linear, "forward", functools.wraps(nn.Linear.forward)(rounded)),
        "Linear.forward has been replaced",
    ),
    "F.linear": (wrap(F, "linear"), "functional.linear has been replaced"),
}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(("patch", "reason"), PATCHES.values(), ids=PATCHES)
def test_a_patch_is_never_bypassed(patch, reason, order, stock_and_model):
    stock, model = stock_and_model
    unpatched = step(stock)
    if order == "after":
        liger.apply(model, **ONLY_THE_HEAD)
    with pytest.MonkeyPatch.context() as patcher:
        patch(patcher)
        expected = step(stock)
        assert expected["loss"] != unpatched["loss"]
        if order == "before":
            left = {entry.op: entry.reason for entry in liger.apply(model, **ONLY_THE_HEAD).left}
            assert any(part in left[FUSED] for part in reason.split("|"))
            assert_same_step(step(model), expected)
        else:
            with pytest.warns(UserWarning, match=f"liger cannot fuse .*({reason})"):
                assert_same_step(step(model), expected)
            assert reason_noted(model) is not None
    assert_same_step(step(model), unpatched)
    assert order == "before" or reason_noted(model) is None


@pytest.mark.parametrize(
    "name",
    [
        "fixed_cross_entropy",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("the class's forward", "Linear.forward")),
    ],
)
@may_not_fuse
def test_compiled_code_follows_a_patch(name, stock_and_model, monkeypatch):
    stock, model = stock_and_model
    liger.apply(model, **ONLY_THE_HEAD)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_same_step(step(model, call=compiled), step(stock))
    assert reason_noted(model) is None
    PATCHES[name][0](monkeypatch)
    assert_same_step(step(model, call=compiled), step(stock))
    assert reason_noted(model) is not None


def test_a_wrapper_on_the_class_runs_and_the_head_stays_fused(stock_and_model, monkeypatch, built_logits):
    stock, model = stock_and_model
    liger.apply(model, **ONLY_THE_HEAD)
    forward = LlamaForCausalLM.forward
    monkeypatch.setattr(LlamaForCausalLM, "forward", functools.wraps(forward)(with_a_doubled_loss(forward)))
    assert_same_step(step(model), step(stock))
    assert (reason_noted(model), built_logits) == (None, [])


@pytest.mark.parametrize("bound", [False, True], ids=["function", "method"])
def test_a_wrapper_around_our_forward_outlasts_apply_and_revert(bound, stock_and_model):
    stock, model = stock_and_model
    liger.apply(model, **ONLY_THE_HEAD)
    for m in (stock, model):
        inner = m.forward.__func__ if bound else m.forward
        wrapper = functools.wraps(inner)(with_a_doubled_loss(inner))
        m.forward = MethodType(wrapper, m) if bound else wrapper
    for change, fused in ((liger.apply, True), (liger.revert, False), (liger.apply, True)):
        change(model)
        assert_same_step(step(model), step(stock))
        assert (type(model(**batch("cpu")).logits) is not torch.Tensor) == fused


def test_wrappers_around_our_loss_and_our_head_outlast_revert(stock_and_model):
    stock, model = stock_and_model
    liger.apply(model, **ONLY_THE_HEAD)
    for m in (stock, model):
        m.loss_function, m.lm_head.forward = doubled(m.loss_function), doubled(m.lm_head.forward)
    liger.revert(model)
    assert_same_step(step(model), step(stock))


def test_a_parametrized_head_is_called(stock_and_model):
    results = []
    liger.apply(stock_and_model[1], **ONLY_THE_HEAD)
    for model in stock_and_model:
        parametrize.register_parametrization(model.lm_head, "weight", nn.Dropout(0.5))
    with pytest.warns(UserWarning, match="computes its weight or its bias anew"):
        results = [(torch.manual_seed(1), step(model))[1] for model in stock_and_model]
    assert_same_step(*results)


# Hooks


class Counter:
    def __init__(self, seen):
        self.seen = seen

    def __call__(self, module, args, output):
        self.seen.append(args[0].detach().sum().item())


def halve_for_the_call(head):
    def before(module, args):
        module.weight.data.mul_(0.5)

    def after(module, args, output):
        module.weight.data.mul_(2)

    head.register_forward_pre_hook(before)
    head.register_forward_hook(after)


WATCHERS = {
    "a pair that ignores its arguments": lambda head, seen: (
        head.register_forward_pre_hook(lambda *args: seen.append("before")),
        head.register_forward_hook(lambda *args: seen.append("after"), always_call=True),
    ),
    "one that reads the input": lambda head, seen: head.register_forward_hook(Counter(seen)),
    "one that changes the input": lambda head, seen: head.register_forward_pre_hook(
        lambda module, args: seen.append(1) or args[0].sin()
    ),
    "one with keywords": lambda head, seen: head.register_forward_hook(
        lambda module, args, kwargs, output: seen.append(kwargs), with_kwargs=True
    ),
}


@pytest.mark.parametrize("watch", WATCHERS.values(), ids=WATCHERS)
def test_a_hook_that_ignores_the_logits_runs_once_and_the_head_is_fused(watch, stock_and_model, built_logits):
    stock, model = stock_and_model
    theirs, ours = [], []
    watch(stock.lm_head, theirs)
    watch(model.lm_head, ours)
    assert FUSED in [entry.op for entry in liger.apply(model, **ONLY_THE_HEAD).swapped]
    assert_same_step(step(model), step(stock))
    assert not built_logits
    torch.testing.assert_close(model(**batch("cpu")).logits, stock(**batch("cpu")).logits)
    assert ours == theirs != []


@pytest.mark.long
@may_not_fuse
def test_a_watched_head_compiles_into_one_graph(stock_and_model):
    stock, model = stock_and_model
    seen = []
    WATCHERS["a pair that ignores its arguments"](model.lm_head, seen)
    for m in (stock, model):
        halve_for_the_call(m.lm_head)
    liger.apply(model, **ONLY_THE_HEAD)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(**batch("cpu")).loss, stock(**batch("cpu")).loss)
    assert seen == ["before", "after"]
    assert "needs the logits in compiled code" in reason_noted(model)


def test_the_loss_sees_the_weight_that_the_hooks_leave_for_the_call(stock_and_model):
    stock, model = stock_and_model
    liger.apply(model, **ONLY_THE_HEAD)
    for m in (stock, model):
        halve_for_the_call(m.lm_head)
    output = model(**batch("cpu"))
    torch.testing.assert_close(output.loss, stock(**batch("cpu")).loss)
    with pytest.raises(RuntimeError, match="the head's weight has changed since"):
        output.logits.argmax(-1)


def peeking(module, args, output):
    return 2 * locals()["output"]


OTHER_LOGITS = torch.linspace(-3, 3, 2 * 6 * 96).view(2, 6, 96).requires_grad_()
NEED_THE_LOGITS = {
    "by name": lambda module, args, output: 2 * output,
    "among *args": lambda *args: 2 * args[-1],
    "in a closure": lambda module, args, output: (lambda: 2 * output)(),
    "through locals": peeking,
    "behind a partial": functools.partial(lambda scale, module, args, output: scale * output, 2),
    "by replacing them": lambda *args: OTHER_LOGITS,
}


@pytest.mark.parametrize("hook", NEED_THE_LOGITS.values(), ids=NEED_THE_LOGITS)
def test_a_hook_that_reaches_the_logits_gets_real_ones(hook, stock_and_model):
    stock, model = stock_and_model
    liger.apply(model, **ONLY_THE_HEAD)
    for m in (stock, model):
        m.lm_head.register_forward_hook(hook)
    with pytest.warns(UserWarning, match="needs the logits"):
        assert_same_step(step(model), step(stock))


def test_a_hook_for_all_modules_gets_real_logits(stock_and_model):
    def hook(module, args, output):
        return output.clamp(max=1) if isinstance(output, torch.Tensor) else None

    stock, model = stock_and_model
    liger.apply(model, **ONLY_THE_HEAD)
    with nn.modules.module.register_module_forward_hook(hook):
        with pytest.warns(UserWarning, match="a hook is registered for all modules"):
            assert_same_step(step(model), step(stock))
