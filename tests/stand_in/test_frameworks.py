"""The calls that frameworks make, replayed in their order, and then a step that is the stock model's."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import operator
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.utils.versions import require_version

import liger
from support.models import (
    SIZES,
    assert_planned,
    assert_same_step,
    batch,
    pair,
    reason_left,
    small,
    step,
    with_lora,
)
from support.replacement import replaced

FUSED = "fused_linear_cross_entropy"


def stock_and_later(family, patch):
    """A stock model, and one with its weights that is built after `patch()`."""
    stock = small(family, num_hidden_layers=1)
    patch()
    model = small(family, num_hidden_layers=1)
    model.load_state_dict(stock.state_dict())
    return stock, model


@pytest.mark.parametrize("needs_logits", [False, True], ids=["sft", "dpo"])
def test_llama_factory(needs_logits, stand_in):
    def patch():
        require_version("liger-kernel")
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3 as function

        assert FUSED in inspect.signature(function).parameters
        function(**({FUSED: False, "cross_entropy": True} if needs_logits else {}))

    stock, model = stock_and_later("qwen3", patch)
    stock, model = (torch.manual_seed(0) and with_lora(each).train() for each in (stock, model))
    assert_same_step(step(model), step(stock))
    assert_planned(model)
    assert reason_left(model, FUSED) == ("switched off" if needs_logits else None)


@pytest.mark.parametrize("listed", [None, ("rope", "rms_norm", "swiglu")], ids=["auto", "listed"])
def test_llama_factory_gives_a_value_to_each_parameter_that_it_sees(listed, stand_in):
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3 as function

    stock, model = pair("qwen3", num_hidden_layers=1)
    shown = inspect.signature(function).parameters
    switches = {name: name in listed if listed else shown[name].default for name in shown}
    function(**{**switches, "model": model})
    assert_same_step(step(model), step(stock))
    assert_planned(model)
    assert reason_left(model, FUSED) == ("switched off" if listed else None)


def axolotl(family, glu):
    """Its config has None for each setting that the user left out."""
    for path in "cross_entropy functional layer_norm rms_norm rope swiglu geglu".split():
        importlib.import_module(f"liger_kernel.transformers.{path}")
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    assert family in MODEL_TYPE_TO_APPLY_LIGER_FN
    function = MODEL_TYPE_TO_APPLY_LIGER_FN[family]
    shown = inspect.signature(function).parameters
    settings = {"rope": True, "cross_entropy": None, FUSED: True, "rms_norm": None, "layer_norm": None}
    assert settings.keys() <= shown.keys()
    function(**settings, **{"geglu" if "geglu" in shown else "swiglu": glu})


@pytest.mark.parametrize(
    ("family", "op", "glu"),
    [("llama", "swiglu", None), ("llama", "swiglu", False), ("gemma", "geglu", False)],
)
def test_axolotl(family, op, glu, stand_in):
    stock, model = stock_and_later(family, lambda: axolotl(family, glu))
    assert_same_step(step(model), step(stock))
    assert (reason_left(model, FUSED), reason_left(model, "rms_norm")) == (None, None)
    assert reason_left(model, op) == (None if glu is None else "switched off")


def test_axolotl_with_a_model_type_that_transformers_does_not_know(stand_in):
    class Config(transformers.LlamaConfig):
        model_type = "remote-llama"

    axolotl(Config.model_type, None)
    model = transformers.LlamaForCausalLM(Config(**SIZES))
    step(model)
    assert_planned(model)
    assert reason_left(model, FUSED) is None


def test_the_helpers_of_axolotls_own_kernels(reference_device):
    theirs = importlib.import_module("liger_kernel.ops.utils")
    with replaced():
        from liger_kernel.ops import utils
        from liger_kernel.utils import is_npu_available

    assert not is_npu_available()
    assert utils.torch_to_triton_dtype == theirs.torch_to_triton_dtype
    for n in (1, 96, 1024, 1025, 4096, 4097, 16384, 16385, 65536):
        assert utils.calculate_settings(n) == theirs.calculate_settings(n)
    with pytest.raises(RuntimeError, match="n is 65537"):
        utils.calculate_settings(65537)
    for package, target in [("triton", "3.0.0"), ("triton", "3.100"), ("not_installed", "1")]:
        question = (package, operator.ge, target)
        assert utils.compare_version(*question) == theirs.compare_version(*question)
    x = torch.randn(2, 3).T
    layouts = utils.ensure_contiguous(lambda ctx, a, n, b: (a.is_contiguous(), n, b.is_contiguous()))
    assert layouts(None, x, 2, b=x) == (True, 2, True)


def test_axolotls_distillation_takes_only_the_name_of_its_base_class(stand_in):
    from liger_kernel.chunked_loss.fused_linear_distillation import LigerFusedLinearDistillationBase

    class Double(LigerFusedLinearDistillationBase):
        forward = classmethod(lambda cls, ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, dy: 2 * dy)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(Double.apply(x), x) == (2,)
    with pytest.raises(ImportError, match=r"lacks .*Base.forward.*token_stats"):
        LigerFusedLinearDistillationBase.apply(x)


def test_axolotls_token_scaling_is_not_dropped(stand_in):
    """It wraps the function, which a `forward` of its own reaches and our fused head does not."""
    from liger_kernel.transformers import functional
    from liger_kernel.transformers.model.loss_utils import LigerForCausalLMLoss

    plain = functional.liger_fused_linear_cross_entropy
    functional.liger_fused_linear_cross_entropy = lambda *a, **k: plain(*a, **k, use_token_scaling=True)
    x, weight, labels = torch.randn(1, 4, 8), torch.randn(5, 8), torch.tensor([[0, 1, 2, 3]])
    losses = F.cross_entropy(x[0, :-1] @ weight.T, labels[0, 1:], reduction="none")
    torch.testing.assert_close(LigerForCausalLMLoss(x, weight, labels, 8), (losses * (-losses).exp()).mean())
    with pytest.raises(RuntimeError, match="liger_use_token_scaling"):
        axolotl("llama", None)


def test_ms_swift(stand_in, built_logits):
    assert importlib.util.find_spec("liger_kernel") is not None
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss, LigerFusedLinearJSDLoss  # noqa: F401
    from liger_kernel.transformers import _apply_liger_kernel_to_instance
    from liger_kernel.transformers.model import loss_utils

    inner = loss_utils.LigerForCausalLMLoss
    loss_utils.LigerForCausalLMLoss = lambda hidden_states, **rest: inner(hidden_states.contiguous(), **rest)
    stock, model = pair("qwen2", num_hidden_layers=1)
    _apply_liger_kernel_to_instance(model=model)  # by `Trainer`
    inputs = batch("cpu")
    inputs.update(labels=inputs["labels"][:, -4:], logits_to_keep=4, num_items_in_batch=torch.tensor(9))
    assert_same_step(step(model, inputs), step(stock, inputs))
    assert reason_left(model, FUSED) is None
    assert model(**inputs).logits is None  # or it would take their argmax in each step
    assert not built_logits

    hidden = stock.model(inputs["input_ids"], position_ids=inputs["position_ids"])[0][:, -4:]
    given = {name: inputs[name] for name in ("labels", "num_items_in_batch", "attention_mask")}
    loss = loss_utils.LigerForCausalLMLoss(
        hidden, lm_head_weight=stock.lm_head.weight, hidden_size=32, **given
    )
    torch.testing.assert_close(loss, stock(**inputs).loss)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "on logits"])
def test_the_sft_trainer_of_an_older_trl(fused, stand_in, built_logits):
    from accelerate.utils import convert_to_fp32
    from liger_kernel.transformers import _apply_liger_kernel_to_instance
    from torch.utils._pytree import tree_map

    stock, model = pair("llama", num_hidden_layers=1)
    _apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=fused)
    inputs = batch("cpu")
    predicted = stock(**inputs).logits.argmax(-1)
    inputs["labels"][1, 1:3] = predicted[1, :2]
    shifted = F.pad(inputs["labels"][:, 1:], (0, 1), value=-100)
    asked = {
        "skip_logits": True,
        "return_token_accuracy": True,
        "use_token_scaling": False,
        "use_cache": False,
    }
    output = model(**inputs, **asked, return_predicted_tokens=True)
    output = convert_to_fp32(tree_map(torch.clone, output))  # as DDP and accelerate rebuild it
    assert output.token_accuracy == (predicted == shifted).sum() / (shifted != -100).sum() > 0
    assert torch.equal(output.predicted_tokens, predicted.masked_fill(shifted == -100, -1).flatten())
    torch.testing.assert_close(output.loss, stock(**inputs).loss)
    assert not built_logits
    assert not hasattr(model(**inputs), "token_accuracy")
    with torch.no_grad():
        assert pickle.loads(pickle.dumps(model(**inputs, **asked))).token_accuracy == output.token_accuracy
    if fused:
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert compiled(**inputs, **asked).token_accuracy == output.token_accuracy


def test_verl(stand_in, monkeypatch):
    from liger_kernel.transformers.monkey_patch import _apply_liger_kernel_to_instance

    stock, model = pair("llama", num_hidden_layers=1)
    _apply_liger_kernel_to_instance(model=model)
    attention = type(model.model.layers[0].self_attn)
    forward = attention.forward
    monkeypatch.setattr(attention, "forward", lambda *a, **k: (2 * forward(*a, **k)[0], None))
    assert_same_step(step(model), step(stock))
    assert reason_left(model, FUSED) is None


def test_openrlhf(stand_in, tmp_path):
    from liger_kernel.transformers import AutoLigerKernelForCausalLM

    stock = small("llama", num_hidden_layers=1)
    stock.save_pretrained(tmp_path)
    model = AutoLigerKernelForCausalLM.from_pretrained(Path(tmp_path), trust_remote_code=False).train()
    assert_same_step(step(model), step(stock))
    assert_planned(model)


def test_a_function_that_a_framework_has_put_into_the_table_is_called(stand_in):
    from liger_kernel.transformers import monkey_patch

    table, calls, model = monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN, [], small("llama", num_hidden_layers=1)
    assert table.keys() == set(transformers.CONFIG_MAPPING)
    assert table["llama"] is monkey_patch.apply_liger_kernel_to_llama
    table["llama"] = lambda model=None, rope=True: calls.append((model, rope))
    monkey_patch._apply_liger_kernel_to_instance(model, rope=False, swiglu=False)
    monkey_patch._apply_liger_kernel("llama")
    assert calls == [(model, False), (None, True)]
    assert not liger.report(model).left
    monkey_patch._apply_liger_kernel(None)
    monkey_patch._apply_liger_kernel("of_remote_code")
    monkey_patch._apply_liger_kernel("qwen2", rms_norm=False)
    assert reason_left(small("qwen2", num_hidden_layers=1), "rms_norm") == "switched off"
