"""liger-kernel's ways in."""

import inspect

import pytest
import torch
import torch.nn.functional as F
import transformers
from liger_kernel.transformers import monkey_patch

import liger
from liger.integrations import entry_points
from support.models import SIZES, assert_same_step, batch, count_launches, pair, small, step


@pytest.fixture(autouse=True)
def _nothing_stays_awaited(monkeypatch):
    monkeypatch.setattr(entry_points, "_awaited", {})


def test_each_of_its_functions_is_here_with_its_keywords():
    functions = set(monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN.values())
    assert len(functions) == 45
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.kind != p.VAR_KEYWORD}
        assert getattr(liger, function.__name__)(**defaults) is None
    for model_type, function in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN.items():
        assert function.__name__.removeprefix("apply_liger_kernel_to_") in entry_points._family_names(
            model_type
        )


def test_on_a_model(triton_device, launches):
    from liger import apply_liger_kernel_to_gemma

    stock, model = pair("gemma", triton_device)
    report = apply_liger_kernel_to_gemma(rope=False, geglu=True, model=model)
    assert {entry.op for entry in report.left} == {"rope"}
    assert count_launches(model, launches) == (5, 0, 2, 1)
    assert count_launches(small("gemma", triton_device), launches) == (0,) * 4
    assert_same_step(step(model), step(stock))


def test_before_a_model_is_loaded(pretrained, triton_device, launches):
    stock = pretrained().train()
    liger.apply_liger_kernel_to_llama(swiglu=False)
    for model in (pretrained(), pretrained(device_map=triton_device.type)):
        assert count_launches(model.train(), launches) == (5, 2, 0, 1)
        assert_same_step(step(model), step(stock))
    assert count_launches(small("llama", triton_device), launches) == (5, 2, 0, 1)
    for other in (stock, small("mistral", triton_device)):
        assert count_launches(other, launches) == (0,) * 4


def test_the_auto_class(pretrained, tmp_path, triton_device, launches):
    loaded = liger.AutoLigerKernelForCausalLM.from_pretrained(
        tmp_path, rope=False, attn_implementation="eager"
    )
    assert (type(loaded), loaded.config._attn_implementation) == (transformers.LlamaForCausalLM, "eager")
    assert count_launches(loaded.to(triton_device).train(), launches) == (5, 0, 2, 1)
    assert_same_step(step(loaded), step(pretrained().train()))

    built = liger.AutoLigerKernelForCausalLM.from_config(transformers.Qwen2Config(**SIZES), rms_norm=False)
    assert count_launches(built.to(triton_device), launches) == (0, 2, 2, 1)


def test_misuse_leaves_nothing_behind():
    with pytest.raises(ValueError, match="no model type 'lama'"):
        liger.apply_liger_kernel_to_lama()
    with pytest.raises(TypeError, match="rmsnorm"):
        liger.apply_liger_kernel_to_llama(rmsnorm=False)
    with pytest.raises(TypeError, match="model is a str"):
        liger.apply_liger_kernel_to_llama(model="meta-llama/Llama-3.2-1B")
    with pytest.raises(TypeError, match="positional"):
        liger.apply_liger_kernel_to_llama(small("llama"))
    with pytest.raises(ValueError, match="rope is 'no'"):
        liger.AutoLigerKernelForCausalLM.from_pretrained("never/fetched", rope="no")
    assert not hasattr(liger, "apply_to_llama")
    assert entry_points._awaited == {}


def by_the_formula(
    logits, shifted, label_smoothing=0.0, lse_square_scale=0.0, use_token_scaling=False, ce_weight=None
):
    logits, shifted = logits[shifted != -100], shifted[shifted != -100]
    losses = F.cross_entropy(logits, shifted, ce_weight, reduction="none", label_smoothing=label_smoothing)
    losses = losses + lse_square_scale * logits.logsumexp(-1).square()
    if use_token_scaling:
        losses = losses * logits.softmax(-1).gather(1, shifted[:, None])[:, 0].detach()
    return losses.mean() if ce_weight is None else losses.sum() / ce_weight[shifted].sum()


KEYWORDS = {
    "label_smoothing": {"label_smoothing": 0.1},
    "lse_square_scale": {"lse_square_scale": 0.01},
    "use_token_scaling": {"use_token_scaling": True},
    "ce_weight": {"ce_weight": torch.linspace(0.5, 2, 96)},
    "shift_labels alone": {},
}


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "on logits"])
@pytest.mark.parametrize("keywords", KEYWORDS.values(), ids=KEYWORDS)
def test_a_call_carries_options_for_the_loss(keywords, fused, reference_device, built_logits):
    stock, model = pair("llama", num_hidden_layers=1)
    liger.apply_liger_kernel_to_llama(model=model, cross_entropy=False, fused_linear_cross_entropy=fused)
    inputs = batch("cpu")
    labels = inputs.pop("labels")
    shifted = F.pad(labels[:, 1:], (0, 1), value=-100)
    expected = by_the_formula(stock(**inputs).logits, shifted, **keywords)
    expected.backward()
    ours = step(
        model, {**inputs, **keywords, **({"labels": labels} if keywords else {"shift_labels": shifted})}
    )
    assert_same_step(ours, {"loss": expected, **{name: p.grad for name, p in stock.named_parameters()}})
    assert not built_logits
    assert_same_step(step(model), step(stock))  # they were for that call only


def test_options_reach_a_loss_that_the_model_does_not_hand_them_to(reference_device):
    class Forgetful(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels=None, **kwargs):
            return super().forward(input_ids, labels=labels)

    stock, model = pair("llama", num_hidden_layers=1)
    model.__class__ = Forgetful
    liger.apply_liger_kernel_to_llama(model=model)
    ids = batch("cpu")["input_ids"]
    expected = by_the_formula(stock(ids).logits, ids, label_smoothing=0.1)
    torch.testing.assert_close(model(ids, shift_labels=ids, label_smoothing=0.1).loss, expected)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids, shift_labels=ids, label_smoothing=0.1).loss, expected)


def test_an_option_that_is_not_served_is_refused(reference_device):
    model = liger.AutoLigerKernelForCausalLM.from_config(transformers.Qwen2Config(**SIZES))
    with pytest.raises(ValueError, match="does not serve return_z_loss"):
        model(**batch("cpu"), return_z_loss=True)
