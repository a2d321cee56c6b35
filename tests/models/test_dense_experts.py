"""Blocks that send every token to every expert, as Llama 4's does, and their look-alikes."""

import copy

import pytest
import torch
import transformers
from transformers.models.llama4.modeling_llama4 import Llama4Router, Llama4TextExperts, Llama4TextMoe

import liger
from support.models import assert_same_step, batch, pair, reason_left, step

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_local_experts": 4, "num_experts_per_tok": 2}


def block(**changes):
    module = Llama4TextMoe(transformers.Llama4TextConfig(**{**SIZES, **changes}))
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


def results(module, x):
    outputs = module(x := x.clone().requires_grad_())
    return outputs, torch.autograd.grad(sum(y.sin().sum() for y in outputs), (x, *module.parameters()))


def assert_same(module, stock, shape=(2, 5, 32)):
    x = torch.randn(shape)
    torch.testing.assert_close(results(module, x), results(stock, x), rtol=1e-4, atol=1e-4)


def test_experts_that_are_stored_in_8_bits_are_left(reference_device):
    stock = block()
    stock.experts.requires_grad_(False).to(torch.float8_e4m3fn)
    liger.apply(module := copy.deepcopy(stock), swiglu=False)
    x = torch.randn(5, 32)
    with torch.autocast("cpu", torch.bfloat16), pytest.warns(UserWarning, match="is in torch.float8_e4m3fn"):
        torch.testing.assert_close(module(x), stock(x))


def test_llama4_reaches_the_kernels(triton_device, launches):
    sizes = {**SIZES, "num_experts_per_tok": 1, "num_hidden_layers": 1}
    stock, model = pair("llama4_text", triton_device, **sizes)
    report = liger.apply(model, rms_norm=False, rope=False, swiglu=False, fused_linear_cross_entropy=False)
    assert [e.kind for e in report.swapped + report.left if e.op == "experts"] == ["Llama4TextMoe"]
    inputs = {**batch(triton_device), "output_router_logits": True}
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert launches["experts._activation"] == 2
    assert reason_left(model, "experts") is None


@pytest.mark.parametrize(
    "changes",
    [{}, {"num_local_experts": 2}, {"intermediate_size": 16, "hidden_act": "gelu"}],
    ids=["top 2", "all chosen", "square GeGLU"],
)
def test_only_the_chosen_pairs_run(changes, reference_device, monkeypatch):
    from liger.recognition import experts

    rows, mixture = [], experts.mixture
    monkeypatch.setattr(experts, "mixture", lambda x, *rest: rows.append(len(x)) or mixture(x, *rest))
    liger.apply(module := copy.deepcopy(stock := block(**changes)))
    assert_same(module, stock)
    for m in (module, stock):
        m.router.top_k = 1
    assert_same(module, stock, (7, 32))
    assert rows == [10 * 2, 7]


def test_scores_that_underflow(reference_device):
    stock = block()
    stock.router.weight.data *= 1e3
    liger.apply(module := copy.deepcopy(stock))
    assert_same(module, stock, (64, 32))
    assert reason_left(module, "experts") is None


def changed(module, forward):
    module.__class__ = type("Changed", (type(module),), {"forward": forward})


def leaking(self, x):
    scores, logits = Llama4Router.forward(self, x)
    return scores + 1e-3, logits


def dense_when_unsure(self, x):
    scores, logits = Llama4Router.forward(self, x)
    return logits.sigmoid() if logits.abs().max() < 1e-3 else scores, logits


def filled_through_a_view(self, x):
    scores, logits = Llama4Router.forward(self, x)
    (scores := scores.clone()).view(-1).add_(0.1)
    return scores, logits


def scaling_the_outputs(self, x):
    x = x.reshape(-1, self.hidden_dim)
    scores, logits = self.router(x)
    routed = self.experts(x.repeat(self.num_experts, 1)) * scores.T.reshape(-1, 1)
    return self.shared_expert(x) + routed.view(self.num_experts, -1, self.hidden_dim).sum(0), logits


def keeping_the_logits(self, x):
    y, self.logits = Llama4TextMoe.forward(self, x)
    return y, self.logits


def capped(self, x):
    y = Llama4TextExperts.forward(self, x)
    return y / 2 if x.shape[0] > 4096 else y


def hooked(module):
    module.register_forward_hook(lambda _, inputs, y: (y[0] + 1, y[1]) if type(y) is tuple else y + 1)


LOOK_ALIKES = {
    "other than zero": lambda m: changed(m.router, leaking),
    "single values": lambda m: changed(m.router, dense_when_unsure),
    "in place": lambda m: changed(m.router, filled_through_a_view),
    "on scaled tokens": lambda m: changed(m, scaling_the_outputs),
    "keeps a value|writes its attribute": lambda m: changed(m, keeping_the_logits),
    "other than SwiGLU": lambda m: changed(m.experts, lambda s, x: Llama4TextExperts.forward(s, x) + 0.1),
    "number of tokens": lambda m: changed(m.experts, capped),
    "router has a hook": lambda m: hooked(m.router),
    "Experts has a hook": lambda m: hooked(m.experts),
    "Activation has a hook": lambda m: hooked(m.experts.act_fn),
}


@pytest.mark.parametrize("reason", LOOK_ALIKES)
def test_a_block_that_changes_runs_its_own_code(reason, reference_device):
    liger.apply(module := copy.deepcopy(stock := block()))
    for m in (module, stock):
        LOOK_ALIKES[reason](m)
    with pytest.warns(UserWarning, match=reason):
        assert_same(module, stock)
    assert reason_left(module, "experts") is not None


def test_llama4_scout_is_recognised_at_its_own_size_on_the_meta_device():
    with torch.device("meta"):
        module = Llama4TextMoe(transformers.Llama4TextConfig()).bfloat16()
    assert "experts" in {entry.op for entry in liger.apply(module).swapped}
