"""liger-kernel's ways in."""

import inspect

import pytest
import transformers
from liger_kernel.transformers import monkey_patch

import liger
from liger.integrations import entry_points
from support.models import SIZES, assert_same_step, count_launches, pair, small, step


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
        assert function.__name__.removeprefix("apply_liger_kernel_to_") in entry_points._family(model_type)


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
