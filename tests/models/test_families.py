"""A sample of `make sweep` with each mechanism in it, and exactly what `apply` has to reach there."""

import copy

import pytest
import torch

import liger
from liger.recognition import probe
from support import families, sweep
from support.compare import assert_close

HEAD = {"fused_linear_cross_entropy", "cross_entropy"}
USUAL = {*HEAD, "rms_norm", "rope", "swiglu"}
UNGATED, MIXTURE = USUAL - {"swiglu"}, {*USUAL, "experts"}
CENTRED = {*HEAD, "layer_norm", "rope"}

SAMPLE = {
    "text olmo": {*CENTRED, "swiglu"},  # a norm with its eps in its code; tables in fp32
    "text olmo2": USUAL,  # the weight before the cast
    "text nemotron": {*CENTRED, "relu_squared"},  # a zero-centred LayerNorm
    "text cohere": {*CENTRED, "swiglu"},  # interleaved rotary in fp32; a logit scale
    "text phi": CENTRED,  # a head with a bias
    "text phi3": USUAL,  # a packed MLP; partial rotary
    "text glm4": USUAL,  # the tables' first half, interleaved
    "text granite": USUAL,  # logits divided by a constant
    "text lfm2": USUAL,  # w1, w2 and w3
    "text gptj": CENTRED,  # rotary of one tensor, with sin before cos
    "text nanochat": {*UNGATED, "relu_squared"},  # rotary the other way round; norms without a weight
    "text gpt_oss": {*UNGATED, "experts"},  # half-width tables; a router's loss
    "text deepseek_v2": MIXTURE,  # complex rotary, heads first
    "text deepseek_v3": MIXTURE,  # pairs that come in as neighbours and leave as halves
    "text qwen3_next": MIXTURE,  # zero-centred norms; a norm before its gate
    "text inkling2_text": {*HEAD, "rms_norm", "experts"},  # experts with a gate of their own
    "text bamba": USUAL,  # a norm after its gate, in groups
    "text falcon_h1": USUAL,  # factors in the MLP
    "text gemma4_text": {*USUAL, "geglu"} - {"swiglu"},  # rotary with tokens first
    "image qwen2_vl": {*USUAL, "layer_norm"},  # multimodal rotary, and the tower's
    "image llama4": {*MIXTURE, "layer_norm"},  # complex rotary; a model with a head inside another
    "image gemma3": {*USUAL, "layer_norm", "geglu"} - {"swiglu"},
}


@pytest.fixture
def where(monkeypatch, triton_device):
    """The GPU if there is one, and otherwise the PyTorch path."""
    monkeypatch.setattr("liger.core.dispatch._INTERPRET", False)
    return triton_device


@pytest.mark.parametrize("name", SAMPLE)
def test_the_step_is_stocks_by_apply_and_by_kernelize(name, where):
    model, inputs, expected = sweep.stock_run(*name.split(), where)
    finding = sweep.compare(liger, model, inputs, expected)
    assert finding.mismatches == []
    assert {entry.op for entry in finding.report.left} <= {"fusions", "experts"}
    assert {entry.op for entry in finding.report.swapped} - {"fusions"} == SAMPLE[name]
    assert finding.fused
    assert finding.image == name.startswith("image")


def swapped_modules(name, op, device):
    model = families.tiny(*name.split()).to(device)
    stock = copy.deepcopy(model)
    names = [entry.name for entry in liger.apply(model).swapped if entry.op == op]
    return [(model.get_submodule(name), stock.get_submodule(name)) for name in names]


@pytest.mark.parametrize("name", ["text qwen3_next", "text bamba", "text mamba2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16 weight", "fp32 weight"])
def test_a_gated_norm_in_bf16(name, dtype, triton_device, launches):
    norm, stock = next(
        p for p in swapped_modules(name, "rms_norm", triton_device) if "Gated" in type(p[0]).__name__
    )
    x, gate = torch.randn(2, 32, len(norm.weight), device=triton_device).bfloat16()

    def results(module, x, gate):
        leaves = (x.requires_grad_(), gate.requires_grad_(), module.weight)
        y = module(x, gate)
        return y, *torch.autograd.grad(y, leaves, torch.arange(y.numel()).view_as(y).sin().bfloat16().to(y))

    ours, eager = (results(module.to(dtype), x, gate) for module in (norm, stock))
    for label, *tensors in zip(
        "y dx dgate dweight".split(), ours, eager, results(stock.double(), x.double(), gate.double())
    ):
        assert_close(label, *tensors, 2**-7)
    assert (launches["norm._forward"], launches["norm._backward"], launches["glu._glu"]) == (1, 1, 2)


@pytest.mark.parametrize(
    "name", ["text deepseek_v3", "text gptj", "text phi3", "image llama4", "image qwen2_vl"]
)
def test_each_layout_reaches_the_kernels(name, triton_device, launches):
    model, inputs, expected = sweep.stock_run(*name.split(), triton_device)
    liger.apply(model, rms_norm=False, layer_norm=False)
    assert sweep.mismatches(sweep.step(model, inputs), expected) == []
    assert launches["rope._rope"] >= 4


@pytest.mark.parametrize(
    ("name", "op", "shapes"),
    [
        ("text phi3", "swiglu", [(2, 3, 64)]),
        ("text falcon_h1", "swiglu", [(2, 3, 64)]),
        ("text mamba2", "rms_norm", [(2, 3, 128)] * 2),
    ],
)
def test_a_swapped_module_compiles_whole(name, op, shapes, where):
    inputs = [torch.randn(shape, device=where) for shape in shapes]
    ours, stock = next(p for p in swapped_modules(name, op, where) if probe.input_count(p[1]) == len(inputs))
    torch.testing.assert_close(
        torch.compile(ours, fullgraph=True, backend="aot_eager")(*inputs), stock(*inputs)
    )


def test_revert_restores_a_head_that_two_models_share(where):
    model, inputs, expected = sweep.stock_run("image", "llama4", where)
    attributes = [set(vars(module)) for module in model.modules()]
    liger.apply(model)
    liger.revert(model)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert sweep.mismatches(sweep.step(model, inputs), expected) == []
