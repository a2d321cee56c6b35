"""What merely looks like one of our ops is left alone, with the reason."""

import copy
import importlib
import random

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
    "pytorch's default eps": (nn.RMSNorm(24), (0, False, "gemma", False)),
}


@pytest.mark.parametrize(("module", "expected"), NORMS.values(), ids=NORMS)
def test_a_norms_offset_and_casting_mode(module, expected):
    assert norm.recognise(module) == norm.NormRecipe(module.eps, *expected[:3], follows_autocast=expected[3])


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


def clamps_in_fp16(gate, up):
    return swiglu(gate, up).clamp(-6e4, 6e4) if gate.dtype == torch.float16 else swiglu(gate, up)


VALUES = []


def appends(gate, up):
    VALUES.append(gate)
    return swiglu(gate, up)


def hooks_its_gate(gate, up):
    if gate.requires_grad:
        gate.register_hook(print)
    return swiglu(gate, up)


class DiffersInEvaluation(MLP):
    def forward(self, x):
        return super().forward(x) * (1.0 if self.training else 0.9)


class KeepsAStatistic(MLP):
    def forward(self, x):
        self.sparsity = (y := super().forward(x)).abs().mean()
        return y


class KeepsAValue(MLP):
    def forward(self, x):
        self.kept = super().forward(x)
        return self.kept


class Counts(MLP):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


LEFT = {
    "an InstanceNorm": (nn.InstanceNorm2d(2), "it "),
    "a LayerNorm over two dimensions": (
        nn.LayerNorm((2, 3), elementwise_affine=False),
        "over the shape (2, 3)",
    ),
    "eps outside the root": (
        Norm(lambda x, w, eps: w * x / (x.square().mean(-1, keepdim=True).sqrt() + eps)),
        "something other than an RMSNorm",
    ),
    "another gradient": (Norm(detached_statistics), "something else too (detach)"),
    "a result in fp32": (Norm(lambda x, w, eps: w * unit(x, eps)), "rounds in an order"),
    "a forward that raises": (
        Norm(lambda x, w, eps: x + x.mean(0).mean(0) + x.mean(-1)),
        "could not be run on a small input",
    ),
    "a clamp": (MLP(lambda gate, up: swiglu(gate.clamp(max=1e9), up)), "something else too (clamp)"),
    "gate and up exchanged": (MLP(lambda gate, up: swiglu(up, gate)), "something other than SwiGLU"),
    "dropout, in eval mode": (MLP(swiglu, drop=nn.Dropout(0.05)).eval(), "something else too (dropout)"),
    "a norm that clamps": (Norm(lambda x, w, eps: (w * unit(x, eps).to(x.dtype)).clamp(-20, 20)), "(clamp)"),
    "a clamp in fp16": (MLP(clamps_in_fp16), "(clamp)"),
    "a clamp on a GPU": (
        MLP(lambda gate, up: swiglu(gate.clamp(max=9) if gate.is_cuda else gate, up)),
        "(clamp)",
    ),
    "a branch on the length": (
        MLP(lambda gate, up: swiglu(gate, up) * (1 + (gate.shape[1] > 4096))),
        "number of tokens",
    ),
    "a branch on the values": (
        MLP(lambda gate, up: swiglu(gate, up) if gate.isfinite().all() else up),
        "(isfinite)",
    ),
    "a branch on the rank": (
        Norm(lambda x, w, eps: w * unit(x, eps).to(x.dtype) * (1 + (x.dim() == 4))),
        "other than",
    ),
    "a branch on the grad mode": (
        MLP(lambda gate, up: swiglu(gate, up) * (1 + torch.is_grad_enabled())),
        "without gradients",
    ),
    "a rare draw": (
        MLP(lambda gate, up: up if random.random() < 1e-9 else swiglu(gate, up)),
        "random numbers",
    ),
    "a rare draw of PyTorch's": (
        MLP(lambda gate, up: up if torch.rand(()) < 1e-9 else swiglu(gate, up)),
        "(rand)",
    ),
    "another result in evaluation": (DiffersInEvaluation(swiglu), "depends on the mode"),
    "an auxiliary loss": (KeepsAStatistic(swiglu), "(abs)"),
    "a value that it keeps": (KeepsAValue(swiglu), "it writes its attribute kept"),
    "a counter": (Counts(swiglu), "it writes its attribute calls"),
    "a list of values": (MLP(appends), "it writes to something outside itself"),
    "a hook on a value": (MLP(hooks_its_gate), "(register_hook)"),
    "an input that it changes": (Norm(lambda x, w, eps: w * x.mul_(2)), "in place"),
    "an inner norm": (MLP(swiglu, inner=nn.PReLU(init=1.0)), "it holds extras.0.weight"),
    "someone else's forward": (patched(MLP(swiglu)), "its forward has been replaced"),
}


@pytest.mark.parametrize(("module", "reason"), LEFT.values(), ids=LEFT)
def test_lookalikes_are_left(module, reason):
    report = liger.apply(module)
    assert report.swapped == ()
    assert reason in report.left[0].reason
    assert not VALUES
    assert not {"calls", "kept", "sparsity"} & vars(module).keys()


def test_layers_that_are_alike_are_probed_once_and_the_others_apart(monkeypatch):
    probed, recognise = [], norm.recognise
    monkeypatch.setattr(norm, "recognise", lambda module, _: probed.append(module) or recognise(module))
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
    assert recipe.rotation == expected

    given = {input: torch.randn(shape, device=triton_device).bfloat16() for input in recipe.signature.inputs}
    cos, sin = torch.randn(2, *table, device=triton_device)
    complex_table = recipe.signature.table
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
    reasons = {entry.op: entry.reason for entry in liger.apply(model).left}
    assert reasons["swiglu"] == "the forward of its SiLUActivation has been replaced"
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

    def elsewhere(factory):
        def make(*args, **kwargs):
            tensor = factory(*args, **{"device": "meta", **kwargs})
            return tensor.bfloat16() if tensor.is_floating_point() else tensor

        return make

    model = small("llama")
    for name in ("randn", "tensor", "arange", "empty", "zeros", "ones", "full", "eye"):
        monkeypatch.setattr(torch, name, elsewhere(getattr(torch, name)))
    assert liger.apply(model).left == ()


def t5_norm():
    from transformers.models.t5.modeling_t5 import T5LayerNorm

    return T5LayerNorm(32)


def modernbert_mlp():
    from transformers.models.modernbert.modeling_modernbert import ModernBertConfig, ModernBertMLP

    return ModernBertMLP(ModernBertConfig(hidden_size=32, intermediate_size=48, num_attention_heads=2))


class UnusualNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.value, self.switch = nn.Linear(48, 32), nn.Linear(32, 48), nn.Linear(32, 48)

    def forward(self, x):
        return self.out(self.value(x) * F.gelu(self.switch(x)))


@pytest.mark.parametrize("make", [t5_norm, lambda: nn.RMSNorm(32), modernbert_mlp, UnusualNames])
@pytest.mark.parametrize("dtypes", [(torch.float32,) * 2, (torch.bfloat16,) * 2], ids=["fp32", "bf16"])
def test_what_only_its_dataflow_tells_is_recognised(make, dtypes, triton_device, launches):
    stock = make().to(triton_device, dtypes[0])
    ours, x = copy.deepcopy(stock), (1e-3 * torch.randn(3, 32, device=triton_device)).to(dtypes[1])
    assert liger.apply(ours).left == ()
    torch.testing.assert_close(ours(x), stock(x))
    assert launches


@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str
)
def test_t5s_norm_rounds_to_its_weights_dtype(dtypes, reference_device):
    stock, x = t5_norm().to(dtypes[0]), torch.randn(3, 32).to(dtypes[1])
    liger.apply(ours := copy.deepcopy(stock))
    torch.testing.assert_close(ours(x), stock(x))
