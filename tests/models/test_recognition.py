"""What merely looks like one of our ops is left alone, with the reason."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import liger
from liger.recognition import norm, rope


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
    assert norm.recognise(module) == ("eps", *expected)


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
    "a GroupNorm": (nn.GroupNorm(1, 3), "something other than an RMSNorm"),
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


ROTARY = {
    "llama": rope.Recipe(interleaved=False, half_width=False, first_half=False, casts_back=False),
    "gpt_neox": rope.Recipe(interleaved=False, half_width=False, first_half=False, casts_back=False),
    "cohere": rope.Recipe(interleaved=True, half_width=False, first_half=False, casts_back=True),
    "glm": rope.Recipe(interleaved=True, half_width=True, first_half=True, casts_back=False),
    "gpt_oss": rope.Recipe(interleaved=False, half_width=True, first_half=False, casts_back=False),
    "openai_privacy_filter": rope.Recipe(
        interleaved=True, half_width=True, first_half=False, casts_back=False
    ),
}


@pytest.mark.parametrize("family", ROTARY)
def test_one_function_name_many_rotations(family):
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    assert rope.recognise(modeling.apply_rotary_pos_emb) == ROTARY[family]
