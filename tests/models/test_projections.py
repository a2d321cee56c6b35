"""A module is described as a projection only while calling it would do nothing else."""

import functools

import bitsandbytes as bnb
import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from liger.integrations.projections import describe, tensors_of
from support.projections import Case, assert_right

LORA = Case((48,), dtype=torch.float32, lora={"lora_dropout": 0.25})
QLORA = LORA._replace(quantized={})
both = pytest.mark.parametrize("case", [LORA, QLORA], ids=["LoRA", "QLoRA"])


@both
@pytest.mark.filterwarnings("ignore:.*(already|Already|rounding errors)")
def test_adapters_are_followed_between_steps(case, reference_device):
    model, inputs = case.model("cpu"), case.inputs("cpu")
    layer = model["p0"]
    steps = [
        (lambda: None, (16, 0.25)),
        (lambda: case.add_adapter(model, "other", r=4, lora_dropout=0.5), (4, 0.5)),
        (lambda: layer.set_adapter("default"), (16, 0.25)),
        (layer.lora_dropout.eval, (16, 0)),
        (lambda: layer.set_scale("default", 0.5), (16, 0)),
        (lambda: layer.enable_adapters(False), None),
        (lambda: layer.enable_adapters(True), (16, 0.25)),  # PEFT gives the dropout its layer's mode again
        (layer.eval, (16, 0)),
        (layer.merge, None),
        (layer.unmerge, (16, 0)),
        (lambda: layer.set_adapter("on another layer"), None),
    ]
    for change, expected in steps:
        change()
        described = describe(layer)
        adapter = described.adapter
        assert (adapter and (adapter.rank, adapter.dropout)) == expected
        assert len(tensors_of(layer, described)) == described.tensor_count
        assert_right(model, inputs)


@both
def test_like_layers_have_one_description(case):
    assert len({describe(layer) for layer in case._replace(widths=(48, 48)).model("cpu").values()}) == 1


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


CALLED = ["", "base_layer", "lora_A.default", "lora_B.default", "lora_dropout.default"]


@both
@pytest.mark.parametrize("path", CALLED)
def test_a_hook_or_a_patch_on_any_module_that_is_called(case, path, monkeypatch):
    layer = case.model("cpu")["p0"]
    inner = layer.get_submodule(path)
    for register in (inner.register_forward_pre_hook, inner.register_full_backward_hook):
        with register(lambda *_: None):
            assert "has a hook" in describe(layer)
    with monkeypatch.context() as patch:
        patch.setattr(type(inner), "forward", wrapped(type(inner).forward))
        assert "another forward" in describe(layer)
    assert describe(layer).adapter
    inner.forward = inner.forward
    assert "a forward of its own" in describe(layer)


@pytest.mark.parametrize(("owner", "name"), [(F, "linear"), (F, "dropout"), (bnb, "matmul_4bit")])
def test_a_patched_function(owner, name, monkeypatch):
    layer = QLORA.model("cpu")["p0"]
    monkeypatch.setattr(owner, name, wrapped(getattr(owner, name)))
    assert name in describe(layer)


@pytest.mark.parametrize("library", [peft, bnb])
def test_an_unknown_release(library, monkeypatch):
    layer = QLORA.model("cpu")["p0"]
    monkeypatch.setattr(library, "__version__", "9.0.0")
    assert f"{library.__name__} 9.0.0" in describe(layer)


class Subclass(torch.Tensor):
    pass


def two_adapters(model):
    LORA.add_adapter(model, "other")
    model["p0"].set_adapter(["default", "other"])


def merged_and_disabled(model):
    model["p0"].merge()
    model["p0"].enable_adapters(False)


def subclassed(model):
    base = model["p0"].base_layer
    base.weight = nn.Parameter(base.weight.data.as_subclass(Subclass))


CHANGES = {
    "several active adapters": two_adapters,
    "unmerges": merged_and_disabled,
    "Subclass": subclassed,
    "Dora": lambda model: LORA.add_adapter(model, "other", use_dora=True),
    "not a parameter": lambda model: nn.utils.parametrizations.weight_norm(model["p0"].lora_A["default"]),
    "Linear8bitLt": lambda model: setattr(model["p0"], "base_layer", bnb.nn.Linear8bitLt(80, 48)),
    "not quantised yet": lambda model: setattr(model["p0"], "base_layer", bnb.nn.Linear4bit(80, 48)),
    "another kind": lambda model: setattr(model["p0"], "fan_in_fan_out", True),
    "does not cast": lambda model: setattr(model["p0"], "cast_input_dtype_enabled", False),
    "AlphaDropout": lambda model: model["p0"].lora_dropout.update({"default": nn.AlphaDropout()}),
    "do not fit": lambda model: model["p0"].lora_B.half(),
}


@pytest.mark.parametrize("reason", CHANGES)
@pytest.mark.filterwarnings("ignore:Already found")
def test_anything_else_is_called_as_it_is(reason):
    model = LORA.model("cpu")
    CHANGES[reason](model)
    assert reason in describe(model["p0"])


def test_a_batch_that_mixes_adapters():
    model = peft.get_peft_model(nn.Sequential(nn.Linear(8, 8)), peft.LoraConfig(target_modules=["0"])).eval()
    inner, answers = model.base_model.model, []
    inner.forward = lambda x: answers.append(describe(inner[0]))
    model(torch.zeros(2, 8), adapter_names=["default", "__base__"])
    assert answers == ["has a hook"]


def test_4_bits_are_left_out_of_compiled_code():
    assert "compiler" in describe(QLORA.model("cpu")["p0"], compiling=True)
    assert describe(LORA.model("cpu")["p0"], compiling=True).adapter
