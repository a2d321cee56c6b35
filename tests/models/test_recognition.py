"""What merely looks like one of our ops is left alone, with the reason."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import liger
from liger.recognition import norm, rope
from support.models import assert_same_step, pair, small, step


class Norm(nn.Module):
    def __init__(self, function, weight=True):
        super().__init__()
        self.function, self.eps = function, 1e-5
        self.weight = nn.Parameter(torch.ones(24)) if weight else None

    def forward(self, x):
        return self.function(x, self.weight, self.eps)


def unit(x, eps):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


NORMS = {
    "llama": (Norm(lambda x, w, eps: w * unit(x, eps).to(x.dtype)), (0, False, "llama", False)),
    "gemma": (
        Norm(lambda x, w, eps: ((1 + w.float()) * unit(x, eps)).to(x.dtype)),
        (1, False, "gemma", False),
    ),
    "olmo": (Norm(lambda x, w, eps: (w * unit(x, eps)).to(x.dtype)), (0, False, "gemma", False)),
    "no weight": (Norm(lambda x, w, eps: unit(x, eps).to(x.dtype), weight=False), (0, False, "llama", False)),
    "LayerNorm": (nn.LayerNorm(24), (0, True, "gemma", True)),
    "LayerNorm without a bias": (nn.LayerNorm(24, bias=False), (0, True, "gemma", True)),
    "LayerNorm without a weight": (nn.LayerNorm(24, elementwise_affine=False), (0, True, "llama", True)),
    "LayerNorm in fp32, cast back": (
        Norm(lambda x, w, eps: F.layer_norm(x.float(), (24,), 1 + w.float(), None, eps).to(x.dtype)),
        (1, True, "gemma", False),
    ),
    "pytorch": (nn.RMSNorm(24, eps=1e-6), (0, False, "gemma", False)),
}


@pytest.mark.parametrize(("module", "expected"), NORMS.values(), ids=NORMS)
def test_a_norms_offset_and_casting_mode(module, expected):
    assert norm.recognise(module) == norm.Recipe("eps", *expected[:3], follows_autocast=expected[3])


class MLP(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(4, 6), nn.Linear(4, 6), nn.Linear(6, 4)
        self.function, self.extras = function, nn.Sequential(*children.values())

    def forward(self, x):
        return self.down_proj(self.extras(self.function(self.gate_proj(x), self.up_proj(x))))


def swiglu(gate, up):
    return F.silu(gate) * up


def patched(module):
    module.forward = lambda x: x
    return module


def detached_statistics(x, w, eps):
    return w * (x.float() * torch.rsqrt(x.detach().float().square().mean(-1, keepdim=True) + eps)).to(x.dtype)


LEFT = {
    "an InstanceNorm": (nn.InstanceNorm2d(2), "something other than an RMSNorm"),
    "a LayerNorm over two dimensions": (
        nn.LayerNorm((2, 3), elementwise_affine=False),
        "over the shape (2, 3)",
    ),
    "eps outside the root": (
        Norm(lambda x, w, eps: w * x / (x.square().mean(-1, keepdim=True).sqrt() + eps)),
        "something other than an RMSNorm",
    ),
    "another gradient": (Norm(detached_statistics), "something other than an RMSNorm"),
    "a result in fp32": (Norm(lambda x, w, eps: w * unit(x, eps)), "rounds in an order"),
    "a forward that raises": (Norm(lambda x, w, eps: x.view(7, -1)), "could not be run on a small input"),
    "a clamp": (MLP(lambda gate, up: swiglu(gate.clamp(max=100), up)), "something other than SwiGLU"),
    "gate and up exchanged": (MLP(lambda gate, up: swiglu(up, gate)), "something other than SwiGLU"),
    "dropout, in eval mode": (MLP(swiglu, drop=nn.Dropout(0.05)).eval(), "something other than SwiGLU"),
    "an inner norm": (MLP(swiglu, inner=nn.PReLU(init=1.0)), "it holds extras.0.weight"),
    "someone else's forward": (patched(MLP(swiglu)), "its forward has been replaced"),
}


@pytest.mark.parametrize(("module", "reason"), LEFT.values(), ids=LEFT)
def test_lookalikes_are_left(module, reason):
    report = liger.apply(module)
    assert report.swapped == ()
    assert reason in report.left[0].reason


def test_layers_that_are_alike_are_probed_once_and_the_others_apart(monkeypatch):
    probed, recognise = [], norm.recognise
    monkeypatch.setattr(norm, "recognise", lambda module: probed.append(module) or recognise(module))
    model = nn.Sequential(
        *(nn.RMSNorm(8, 1e-5) for _ in range(3)), nn.RMSNorm(16, 1e-5), Norm(lambda x, w, eps: x)
    )
    assert [entry.name for entry in liger.apply(model).left] == ["4"]
    assert probed == [model[0], model[3], model[4]]


HEADS_FIRST, TOKENS_FIRST = (2, 3, 5, 16), (2, 5, 3, 16)

#: family.function -> the shape of its inputs, that of its tables, and the recipe after its `call`.
ROTARY = {
    "llama.apply_rotary_pos_emb": (HEADS_FIRST, (2, 5, 16), ("feature", "halves", False, False, False)),
    "gpt_neox.apply_rotary_pos_emb": (HEADS_FIRST, (1, 5, 8), ("feature", "halves", False, False, False)),
    "olmo.apply_rotary_pos_emb": (HEADS_FIRST, (1, 5, 16), ("feature", "halves", False, False, True)),
    "cohere.apply_rotary_pos_emb": (HEADS_FIRST, (1, 5, 16), ("feature", "neighbours", False, True, True)),
    "glm.apply_rotary_pos_emb": (HEADS_FIRST, (1, 5, 8), ("first half", "neighbours", False, False, False)),
    "gpt_oss.apply_rotary_pos_emb": (HEADS_FIRST, (1, 5, 8), ("pair", "halves", False, False, False)),
    "nanochat.apply_rotary_pos_emb": (HEADS_FIRST, (1, 5, 16), ("feature", "halves", True, False, False)),
    "gptj.apply_rotary_pos_emb": (TOKENS_FIRST, (2, 5, 8), ("pair", "neighbours", False, False, False)),
    "openai_privacy_filter.apply_rotary_pos_emb": (
        HEADS_FIRST, (1, 5, 8), ("pair", "neighbours", False, False, False),
    ),
    "deepseek_v3.apply_rotary_pos_emb_interleave": (
        HEADS_FIRST, (1, 5, 16), ("first half", "neighbours to halves", False, False, False),
    ),
    "qwen2_vl.apply_rotary_pos_emb_vision": ((5, 3, 16), (5, 16), ("feature", "halves", False, True, True)),
    "llama4.apply_rotary_emb": (TOKENS_FIRST, (2, 5, 8), ("pair", "neighbours", False, False, True)),
    "llama4.vision_apply_rotary_emb": (TOKENS_FIRST, (5, 1, 8), ("pair", "neighbours", False, False, True)),
}  # fmt: skip


def rotary_function(name):
    family, function = name.split(".")
    return getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), function)


@pytest.mark.parametrize("name", ROTARY)
def test_each_rotation_is_told_apart_and_compiles_to_the_same_bits(name, triton_device, launches):
    function, (shape, table, expected) = rotary_function(name), ROTARY[name]
    recipe = rope.recognise(function)
    assert recipe[1:] == expected

    given = {input: torch.randn(shape, device=triton_device).bfloat16() for input in recipe.call.inputs}
    cos, sin = torch.randn(2, *table, device=triton_device)
    complex_table = recipe.call.table
    given |= (
        {complex_table: torch.complex(cos, sin)}
        if complex_table
        else {"cos": cos.bfloat16(), "sin": sin.bfloat16()}
    )
    assert recipe.serves(**given)
    ours = torch.compile(lambda given: recipe.run(**given), fullgraph=True, backend="aot_eager")(given)
    torch.testing.assert_close(ours, function(**given), rtol=2**-7 if complex_table else 0, atol=0)
    assert launches["rope._rope"]


def test_a_call_without_k_is_left_to_the_function():
    recipe, q = rope.recognise(rotary_function("qwen4.apply_rotary_pos_emb")), torch.ones(1, 1, 1, 2)
    assert recipe.serves(q, q, cos=q[0], sin=q[0])
    assert not recipe.serves(q, cos=q[0], sin=q[0])


def test_a_rotation_of_the_last_features_is_left():
    assert "do not have" in rope.recognise(rotary_function("deepseek_v4.apply_rotary_pos_emb"))


def test_an_activation_with_a_forward_of_its_own_is_still_called(reference_device):
    stock, model = pair("llama", num_hidden_layers=1)
    for m in (stock, model):
        m.model.layers[0].mlp.act_fn.forward = torch.relu
    assert [entry.reason for entry in liger.apply(model).left] == [
        "the forward of its act_fn has been replaced"
    ]
    assert_same_step(step(model), step(stock))


def test_a_dropout_that_is_switched_on_later_is_not_skipped(reference_device):
    stock, model = pair("seed_oss", residual_dropout=0.0, attention_dropout=0.0)
    assert liger.apply(model).left == ()
    steps = []
    for m in (model, stock):
        m.model.layers[0].mlp.residual_dropout = 0.5
        torch.manual_seed(0)
        steps.append(step(m))
    assert_same_step(*steps)


def test_probes_stay_on_the_cpu_when_new_tensors_are_sent_elsewhere(monkeypatch):
    """As DeepSpeed's `zero.Init` does, by replacing torch's functions."""
    from liger.integrations import rotary

    def elsewhere(factory):
        def make(*args, **kwargs):
            tensor = factory(*args, **{"device": "meta", **kwargs})
            return tensor.bfloat16() if tensor.is_floating_point() else tensor

        return make

    model = small("llama")
    monkeypatch.setattr(rotary, "stand_in", rotary.stand_in.__wrapped__)  # past its cache
    for name in ("randn", "tensor", "arange", "empty", "zeros", "ones", "full", "eye"):
        monkeypatch.setattr(torch, name, elsewhere(getattr(torch, name)))
    assert liger.apply(model).left == ()
