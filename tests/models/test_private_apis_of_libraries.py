"""Each private API of transformers, accelerate and TRL that we rely on, against the installed library."""

import inspect
from importlib import import_module

import pytest
import torch

from liger.integrations import accelerate_private, loader_private, transformers_private, trl_private
from support.models import small

# transformers


def test_a_models_loss_is_its_attribute_or_else_the_default(monkeypatch):
    model = small("llama")
    assert model.loss_function is transformers_private.default_loss_function(model)
    model.loss_type = "ForMaskedLM"
    assert model.loss_function is transformers_private.default_loss_function(model)
    monkeypatch.setattr(type(model), transformers_private.LOSS_ATTRIBUTE, lambda self: 1, raising=False)
    assert model.loss_function == transformers_private.default_loss_function(model)
    vars(model)[transformers_private.LOSS_ATTRIBUTE] = print
    assert model.loss_function is print


def test_the_causal_loss_calls_no_function_but_those_that_are_checked():
    outer, inner, innermost = transformers_private.causal_loss_chain(small("llama").loss_function)
    assert innermost is torch.nn.functional.cross_entropy
    for function, called in ((outer, {inner}), (inner, set())):
        found = (function.__globals__.get(name) for name in function.__code__.co_names)
        assert set(filter(inspect.isfunction, found)) == called


def test_the_module_of_tensor_parallelism_exists():
    assert import_module(transformers_private.TENSOR_PARALLEL.rstrip("."))


# accelerate


def test_device_map_leaves_its_hook_on_a_module():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    module, hook = torch.nn.Linear(1, 1), AlignDevicesHook()
    assert accelerate_private.placement_hook(module) is None
    assert accelerate_private.placement_hook(add_hook_to_module(module, hook)) is hook


def test_accelerate_converts_outputs_in_one_module():
    from accelerate.utils import convert_to_fp32, send_to_device

    assert {convert_to_fp32.__module__, send_to_device.__module__} == {accelerate_private.CONVERTS_OUTPUTS}


# TRL


def test_trls_forward_asks_for_the_head_and_then_calls_the_seam():
    utils, model = pytest.importorskip(trl_private.LOG_PROBS.module), small("llama")
    utils.add_fused_lm_head(model)
    assert trl_private.is_fused_forward(model.forward.__func__)
    assert {"get_output_embeddings", trl_private.LOG_PROBS.name} <= set(model.forward.__code__.co_names)
    assert issubclass(getattr(utils, trl_private.LOG_PROBS.name), torch.autograd.Function)


def test_trls_distillation_asks_for_the_head_in_the_seams_module():
    module = pytest.importorskip(trl_private.DIVERGENCE.module)
    caller = inspect.unwrap(getattr(module.DistillationTrainer, trl_private.DIVERGENCE.caller))
    assert "get_output_embeddings" in caller.__code__.co_names
    assert issubclass(getattr(module, trl_private.DIVERGENCE.name), torch.autograd.Function)


def test_transformers_collects_outputs_through_hooks_that_stay():
    model, seen = small("llama"), []
    attention = model.model.layers[0].self_attn
    model.model.layers[0].register_forward_pre_hook(
        lambda *_: seen.append(
            (transformers_private.collected_outputs(), transformers_private.only_idle_output_hooks(attention))
        )
    )
    model.set_attn_implementation("eager")
    for asked in (True, False):
        model(torch.ones(1, 2, dtype=torch.long), output_attentions=asked)
    assert seen == [(("attentions",), False), ((), True)]
    assert attention._forward_hooks


def test_the_experts_back_end_is_in_the_config():
    model = small("mixtral")
    model.set_experts_implementation("eager")
    assert transformers_private.experts_back_end(model.model.layers[0].mlp.experts) == "eager"


# The loader


def test_a_tagged_function_is_a_layer_of_the_module_that_calls_it():
    (layer,) = loader_private.function_layers(small("llama").model.layers[0].self_attn)
    assert layer.kernel_layer_name == "rotary_pos_emb"
