"""Experts and the smaller modules inside models."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

import liger
from support import formulas
from support.models import assert_same_step, pair, small, step

MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1}


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_apply_reaches_the_kernels(family, triton_device, launches):
    stock, model = pair(family, triton_device, **MIXTURE, swiglu_limit=0.7, layer_types=["full_attention"])
    assert liger.apply(model).left == ()
    assert_same_step(step(model), step(stock))
    assert (launches["gemm._grouped_gemm"], launches["experts._activation"]) == (4, 2)


def test_by_the_name_of_a_back_end(tmp_path, triton_device, launches):
    liger.register_experts()
    stock = small("mixtral", triton_device, **MIXTURE)
    stock.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="liger")
    assert_same_step(step(model.to(triton_device).train()), step(stock))
    assert launches["experts._activation"] == 2
    model.save_pretrained(tmp_path)
    assert "liger" not in (tmp_path / "config.json").read_text()


def test_one_graph(reference_device):
    stock, model = pair("mixtral", **MIXTURE)
    liger.apply(model)
    assert_same_step(step(model, call=torch.compile(model, fullgraph=True, backend="aot_eager")), step(stock))


@pytest.mark.parametrize("order", ["before", "after"])
def test_an_adapter_on_the_experts_weights_is_trained(order, triton_device, launches):
    config = LoraConfig(
        target_modules=[], target_parameters=["experts.gate_up_proj"], init_lora_weights=False
    )
    stock, model = pair("mixtral", triton_device, **MIXTURE)
    if order == "before":
        liger.apply(model)
    stock, model = (get_peft_model(m, copy.deepcopy(config)) for m in (stock, model))
    model.load_state_dict(stock.state_dict())
    if order == "after":
        liger.apply(model)
    assert_same_step(step(model), step(stock))
    assert launches["experts._activation"] == 2


def test_a_hook_on_the_activation_gets_the_call_with_a_warning(reference_device):
    stock, model = pair("mixtral", **MIXTURE)
    liger.apply(model)
    for m in (stock, model):
        m.model.layers[0].mlp.experts.act_fn.register_forward_hook(
            lambda module, inputs, output: output.sin()
        )
    with pytest.warns(UserWarning, match="its act_fn has a hook"):
        assert_same_step(step(model), step(stock))


class PolyNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias, self.eps = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(1)), 1e-4

    def forward(self, x):
        return formulas.poly_norm(x, self.weight, self.bias, self.eps)


class DynamicTanh(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha, self.weight, self.bias = (nn.Parameter(torch.randn(n)) for n in (1, 8, 8))

    def forward(self, x):
        return formulas.dyt(x, self.alpha, self.weight, self.bias)


class ReversedPolyNorm(PolyNorm):
    def forward(self, x):
        return formulas.poly_norm(x, self.weight.flip(0), self.bias, self.eps)


MODULES = {
    "group_norm": lambda: nn.GroupNorm(2, 6),
    "poly_norm": PolyNorm,
    "dyt": DynamicTanh,
    "relu_squared": lambda: transformers.activations.ACT2FN["relu2"],
}


@pytest.mark.parametrize("switch", MODULES)
def test_a_smaller_module_is_swapped(switch, triton_device, launches):
    stock, x = (
        MODULES[switch]().to(triton_device),
        torch.randn(3, 6, 8, device=triton_device, requires_grad=True),
    )
    module = copy.deepcopy(stock)
    assert [entry.op for entry in liger.apply(module, **{switch: False}).left] == [switch]
    assert [entry.op for entry in liger.apply(module).swapped] == [switch]
    outputs = [(m(x), m) for m in (module, stock)]
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y.sin().sum(), (x, *m.parameters()))) for y, m in outputs)
    )
    assert sum(count for name, count in launches.items() if name.endswith("ward")) == 2


def test_another_formula_under_such_a_name_is_left():
    assert liger.apply(ReversedPolyNorm()).left[0].reason == "it computes something else too (flip)"


class VideoGroupNorm(nn.GroupNorm):
    def forward(self, x):
        return (
            torch.stack([nn.GroupNorm.forward(self, f) for f in x.unbind(2)], 2)
            if x.dim() == 5
            else super().forward(x)
        )


def test_a_group_norm_with_a_forward_of_its_own_is_left():
    assert "not PyTorch's" in liger.apply(VideoGroupNorm(2, 4)).left[0].reason


def test_a_group_norm_keeps_channels_last_and_takes_a_keyword(reference_device):
    stock, x = nn.GroupNorm(2, 8), torch.randn(2, 8, 4, 4).contiguous(memory_format=torch.channels_last)
    liger.apply(module := copy.deepcopy(stock))
    torch.testing.assert_close(module(input=x), stock(x), check_stride=True)


def doubled_by_a_subclass(experts):
    base = type(experts)
    experts.__class__ = type("Own", (base,), {"forward": lambda self, *args: 2 * base.forward(self, *args)})


def doubled_by_a_back_end(experts):
    moe = transformers.integrations.moe
    moe.ExpertsInterface.register("doubled", lambda *args: 2 * moe.grouped_mm_experts_forward(*args))
    experts.config._experts_implementation = "doubled"


OWN = {
    "subclass": doubled_by_a_subclass,
    "back end": doubled_by_a_back_end,
    "activation": lambda experts: setattr(experts.act_fn, "forward", torch.tanh),
    "gate": lambda experts: setattr(experts, "_apply_gate", lambda x: torch.mul(*x.chunk(2, -1))),
}


@pytest.mark.filterwarnings("ignore:liger leaves this call")
@pytest.mark.parametrize(
    ("name", "order"), [*((name, "before") for name in OWN), *((name, "after") for name in list(OWN)[1:])]
)
def test_the_users_own_experts_are_never_bypassed(name, order, reference_device):
    stock, model = pair("mixtral", **MIXTURE)
    if order == "after":
        liger.apply(model)
    for m in (stock, model):
        OWN[name](m.model.layers[0].mlp.experts)
    if order == "before":
        liger.apply(model)
    assert_same_step(step(model), step(stock))


def test_experts_take_the_keywords_of_their_class(reference_device):
    experts = small("gpt_oss", **MIXTURE, layer_types=["full_attention"]).model.layers[0].mlp.experts
    x, index, weights = torch.randn(3, 32), torch.tensor([[0, 1]] * 3), torch.rand(3, 2)
    expected = experts(x, index, weights)
    liger.apply(experts)
    torch.testing.assert_close(experts(x, routing_weights=weights, router_indices=index), expected)
