"""The layers, through the real `kernels.kernelize`."""

import copy

import kernels
import pytest
import torch
import torch.nn.functional as F
from kernels import Mode
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

import liger
from support import formulas
from support.models import assert_planned, assert_same_step, batch, count_launches, pair, small, step

MODES = {
    "training": Mode.TRAINING,
    "inference": Mode.INFERENCE,
    "compile": Mode.TRAINING | Mode.TORCH_COMPILE,
}


def kernelize(model, mode=Mode.TRAINING, device=None):
    with kernels.use_kernel_mapping(liger.kernel_mapping(), inherit_mapping=False):
        return kernels.kernelize(model, mode=mode, device=device)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_by_layer_name_in_every_mode(mode, triton_device, launches):
    stock, model = pair("qwen3", triton_device, num_hidden_layers=1)
    kernelize(model, mode)
    call = torch.compile(model, fullgraph=True, backend="aot_eager") if Mode.TORCH_COMPILE in mode else model
    assert_same_step(step(model, call=call), step(stock))  # the compiler makes the very first call
    assert (launches["norm._backward"], launches["rope._rope"]) == (5, 2)


def test_the_first_call_may_be_inside_a_checkpoint(triton_device, launches):
    stock, model = pair("llama", triton_device)
    kernelize(model).gradient_checkpointing_enable()
    assert_same_step(step(model), step(stock))
    assert launches["norm._backward"] == 5


@pytest.mark.parametrize("options", [{}, {"use_kernels": False}], ids=["defaults", "use_kernels=False"])
def test_our_helper_holds_after_train_and_eval(options, pretrained, launches):
    model, other = pretrained(**options), pretrained(**options)
    assert liger.kernelize(model) is model
    for mode in (True, False, True):
        assert count_launches(model.train(mode), launches) == (5, 2, 2, 0)
    assert count_launches(other.train(), launches) == (0,) * 4
    assert_same_step(step(model), step(other))


def test_a_scoped_kernelize_is_undone_by_transformers(pretrained, launches):
    """The fact that the helper exists for."""
    assert count_launches(kernelize(pretrained()).train(), launches) == (0,) * 4


def test_apply_on_top_of_kernelize_and_back(pretrained, launches):
    model = liger.kernelize(pretrained())
    liger.apply(model)
    assert count_launches(model.train(), launches) == (5, 2, 2, 1)
    for _ in range(2):
        liger.revert(model)
        assert count_launches(model, launches) == (5, 2, 2, 0)
    assert_planned(model)


def test_a_model_without_layer_names_is_refused():
    with pytest.raises(ValueError, match="model has no layer named RMSNorm"):
        liger.kernelize(nn.Linear(2, 2))


def test_half_width_tables_under_the_same_name(triton_device, launches):
    stock, model = pair("gpt_oss", triton_device, num_local_experts=2, num_experts_per_tok=1)
    stock.set_experts_implementation("eager")
    model.set_experts_implementation("eager")
    assert_same_step(step(kernelize(model)), step(stock))
    assert launches["rope._rope"] == 4


def test_the_replaced_functions_own_default_holds(triton_device, launches):
    @kernels.use_kernel_forward_from_hub("rotary_pos_emb")
    def tokens_first(q, k, cos, sin, unsqueeze_dim=2):
        return formulas.rope(q, k, cos, sin, unsqueeze_dim=unsqueeze_dim)

    # As many heads as tokens, so that the wrong dimension would fit too.
    inputs = (
        *torch.randn(2, 1, 3, 3, 8, device=triton_device),
        *torch.randn(2, 1, 3, 8, device=triton_device),
    )
    ours = kernelize(copy.deepcopy(tokens_first), device=triton_device)
    torch.testing.assert_close(ours(*inputs), tokens_first(*inputs))
    assert launches == {"rope._rope": 2}


def test_a_tagged_layer_norm(triton_device, launches):
    stock = kernels.use_kernel_forward_from_hub("LayerNorm")(type("Tagged", (nn.LayerNorm,), {}))(8).to(
        triton_device
    )
    x = torch.randn(3, 8, device=triton_device)
    torch.testing.assert_close(liger.kernelize(copy.deepcopy(stock))(x), stock(x))
    assert launches == {"norm._forward": 1}


def gated(name, activation):
    @kernels.use_kernel_forward_from_hub(name)
    class MLP(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_proj, self.up_proj, self.down_proj = (
                nn.Linear(8, 12),
                nn.Linear(8, 12),
                nn.Linear(12, 8),
            )
            self.act = activation

        def forward(self, x):
            return self.down_proj(self.act(self.gate_proj(x)) * self.up_proj(x))

    return MLP()


@pytest.mark.parametrize(
    ("name", "activation"), [("SwiGLUMLP", nn.SiLU()), ("GeGLUMLP", nn.GELU()), ("GeGLUMLP", nn.GELU("tanh"))]
)
def test_tagged_mlps(name, activation, triton_device, launches):
    stock = gated(name, activation).to(triton_device)
    x = torch.randn(3, 8, device=triton_device)
    torch.testing.assert_close(liger.kernelize(copy.deepcopy(stock))(x), stock(x))
    assert launches == {"glu._glu": 1}


def tagged_loss(function):
    @kernels.use_kernel_forward_from_hub("ForCausalLMLoss")
    class Loss(nn.Module):
        def forward(
            self, logits, labels, vocab_size, num_items_in_batch=None, ignore_index=-100, shift_labels=None,
            hidden_states=None, lm_head_weight=None, lm_head_bias=None, **kwargs,
        ):  # fmt: skip
            logits = F.linear(hidden_states, lm_head_weight, lm_head_bias) if logits is None else logits
            return function(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)

    return Loss()


def test_a_tagged_loss(triton_device, launches):
    stock = tagged_loss(ForCausalLMLoss)
    ours = kernelize(copy.deepcopy(stock), device=triton_device)
    labels = batch(triton_device)["labels"]
    x, weight = torch.randn(2, 6, 8, device=triton_device), torch.randn(96, 8, device=triton_device)
    head = {"hidden_states": x, "lm_head_weight": weight}
    torch.testing.assert_close(ours(x @ weight.T, labels, 96, 5), stock(x @ weight.T, labels, 96, 5))
    torch.testing.assert_close(ours(None, labels, 96, 5, **head), stock(None, labels, 96, 5, **head))
    assert launches["cross_entropy._statistics"] == 2
    with pytest.raises(ValueError, match="logits is None"):
        ours(None, labels, 96)


@kernels.use_kernel_forward_from_hub("rotary_pos_emb")
def not_a_rotation(q, k, cos, sin, unsqueeze_dim=1):
    return q * cos.unsqueeze(unsqueeze_dim), k + sin.unsqueeze(unsqueeze_dim)


@kernels.use_kernelized_func(not_a_rotation)
class Attention(nn.Module):
    def forward(self, *args):
        return not_a_rotation(*args)


IMPOSTORS = {
    "rotary": (Attention, lambda: (*torch.randn(2, 1, 2, 3, 8), *torch.randn(2, 1, 3, 8))),
    "mlp": (lambda: gated("SwiGLUMLP", nn.ReLU()), lambda: (torch.randn(3, 8),)),
    "loss": (
        lambda: tagged_loss(lambda *args: 2 * ForCausalLMLoss(*args)),
        lambda: (torch.randn(2, 6, 96), batch("cpu")["labels"], 96),
    ),
}


@pytest.mark.parametrize(("make", "inputs"), IMPOSTORS.values(), ids=IMPOSTORS)
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_other_mathematics_under_our_name_keeps_its_own_forward(make, inputs, compiled, launches):
    stock, args = make(), inputs()
    ours = kernelize(copy.deepcopy(stock), device="cpu")
    if compiled:
        ours = torch.compile(ours, fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="liger leaves .* as it is: it computes"):
        torch.testing.assert_close(ours(*args), stock(*args))
    assert not launches


def test_a_forward_that_is_dropped_is_named(reference_device):
    model = small("llama")
    model.model.norm.forward = torch.relu
    with pytest.warns(UserWarning, match="drops the forward that a LlamaRMSNorm was given"):
        liger.kernelize(model)
    step(model)
    assert "model.norm" in {entry.name for entry in liger.report(model).swapped}
