"""`liger.kernelize` and `liger.kernel_config`: all that `apply` reaches, under layer names."""

import copy
import io
import json
import pickle
import sys
from collections import Counter

import kernels
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from torch import nn

import liger
from liger.integrations.hub.layer_names import mapping_to
from liger.integrations.loader_private import function_layers
from support.models import (
    TRAINING,
    assert_planned,
    assert_same_step,
    pair,
    reason_left,
    small,
    step,
    tokenizer,
    with_lora,
)
from support.trl_runs import DATA, train

FUSED = "fused_linear_cross_entropy"
pytestmark = pytest.mark.usefixtures("reference_device")


@pytest.fixture
def load(tmp_path):
    """A small Llama from `from_pretrained`, on the CPU."""
    small("llama").save_pretrained(tmp_path)
    return lambda **options: transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)


def bound(model):
    """By the loader's own account."""
    return Counter(layer.repo.layer_name for layer in kernels.get_kernelized_layers(model).layers.values())


def ran(model):
    step(model)
    return {(entry.op, entry.name) for entry in liger.report(model).swapped}


def state(model):
    flags = {"_use_kernels", "_kernels_mode"}
    layers = [layer for m in model.modules() for layer in (m, *function_layers(m))]
    return [(type(m), sorted(vars(m).keys() - flags), vars(m).get("kernel_config")) for m in layers]


@pytest.mark.parametrize(
    ("family", "head", "layers"),
    [
        ("gemma2", True, {"LigerRMSNorm": 9, "LigerGEGLUMLP": 2}),
        ("mixtral", False, {"LigerRMSNorm": 5, "LigerExperts": 2}),
        ("nemotron", False, {"LigerLayerNorm": 5, "LigerReLUSquared": 2}),
    ],
)
def test_it_runs_what_apply_does_and_leaves_other_models_alone(family, head, layers):
    stock, model = pair(family)
    applied, before = copy.deepcopy(stock), state(stock)
    classes = {type(m): dict(vars(type(m))) for m in stock.modules()}
    liger.kernelize(model, head=head)
    assert {cls: dict(vars(cls)) for cls in classes} == classes
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))
    assert bound(model) == {"LigerPlannedLayer": 2, "LigerRotaryAttention": 2, **layers}
    liger.apply(applied, fused_linear_cross_entropy=head, cross_entropy=head)
    assert ran(model) == ran(applied)
    assert ("fusions", "model.layers.1") in ran(model)
    assert reason_left(model, FUSED) == (None if head else "switched off")
    assert_same_step(step(model), step(stock))
    assert (state(stock), ran(stock)) == (before, set())
    assert model.state_dict().keys() == stock.state_dict().keys()


def test_a_gated_norm_and_a_group_norm_in_a_plain_module():
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

    stock = nn.ModuleList([Qwen3NextRMSNormGated(8), nn.GroupNorm(2, 8)])
    model, x = liger.kernelize(copy.deepcopy(stock)), torch.randn(3, 8)
    assert bound(model) == {"LigerRMSNormGated": 1, "LigerGroupNorm": 1}
    torch.testing.assert_close(model[1](input=model[0](x, gate=x)), stock[1](stock[0](x, gate=x)))
    assert {entry.op for entry in liger.report(model).swapped} == {"rms_norm", "group_norm"}


def test_other_experts_under_our_name_keep_their_own_forward():
    @kernels.use_kernel_forward_from_hub("GroupedExperts")
    class Scaled(nn.Module):
        def forward(self, x, chosen, weights):
            return x * weights

    model = liger.kernelize(Scaled())
    with pytest.warns(UserWarning, match="leaves Scaled as it is: .*ExpertsInterface"):
        assert model(torch.tensor(2), None, torch.tensor(3)) == 6


def test_another_signature_under_our_name_is_left(load):
    @kernels.use_kernel_forward_from_hub("RMSNorm")
    class WithResidual(nn.RMSNorm):
        def forward(self, x, residual):
            return super().forward(x + residual)

    model, x = load(), torch.randn(2, 4)
    model.extra = WithResidual(4)
    expected = model.extra(x, x)
    with pytest.warns(UserWarning, match="leaves WithResidual as it is"):
        liger.kernelize(model)
    torch.testing.assert_close(model.train().extra(x, x), expected)


class WithoutLiger(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("liger")
        return super().find_class(module, name)


@pytest.mark.parametrize("while_loading", [False, True])
def test_a_pickle_is_the_stock_model(while_loading, load):
    model = load(kernel_config=liger.kernel_config(True)) if while_loading else liger.kernelize(load(), True)
    expected = ran(model)
    with pytest.warns(UserWarning, match="call liger.apply or liger.kernelize again"):
        loaded = WithoutLiger(io.BytesIO(pickle.dumps(model))).load()
    assert not ran(loaded.train())
    assert ran(liger.kernelize(loaded, head=True)) == expected
    assert_same_step(step(loaded), step(load()))


def python_calls(model):
    """Of a step, with the `train()` that a trainer begins it with."""
    calls = Counter()
    for profile in (*[None] * 13, lambda frame, event, _: calls.update([frame.f_code] * (event == "call"))):
        model.train()
        sys.setprofile(profile)
        try:
            step(model)
        finally:
            sys.setprofile(None)
    return calls


def test_a_step_makes_the_same_python_calls_as_after_apply(load):
    liger.apply(applied := load())
    assert python_calls(liger.kernelize(load(), head=True)) == python_calls(applied)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_survives_with_adapters(reentrant):
    stock = with_lora(small("llama")).train()
    model, kept = liger.kernelize(copy.deepcopy(stock), head=True), []
    for checkpoints in (False, True):
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        kept.append(saved := [])
        with torch.autograd.graph.saved_tensors_hooks(lambda t, to=saved: to.append(t) or t, lambda t: t):
            model(torch.tensor([[3, 4, 5]]), use_cache=False)
    assert 2 * len(kept[1]) < len(kept[0])
    assert_same_step(step(model), step(stock))
    assert_planned(model)


WAYS_IN = {
    "kernelize": lambda load: liger.kernelize(load(), head=True),
    "twice, from no kernels": lambda load: liger.kernelize(liger.kernelize(load(use_kernels=False)), True),
    "kernel_config": lambda load: load(kernel_config=liger.kernel_config(head=True)),
    "a deep copy": lambda load: copy.deepcopy(liger.kernelize(load(), head=True)),
}


@pytest.mark.parametrize("way_in", WAYS_IN.values(), ids=WAYS_IN)
def test_it_outlasts_each_mode_until_use_kernels_is_off(way_in, load):
    model, stock = way_in(load), load(use_kernels=False)
    liger.apply(applied := load())
    expected = ran(applied)
    assert ran(model) == expected
    for mode in (True, False, True):
        assert ran(model.train(mode)) == expected
    assert_same_step(step(model), step(stock))
    model.use_kernels = False
    assert (ran(model.eval().train()), liger.report(model).left) == (set(), ())
    assert state(model) == state(stock)
    assert kernels.get_kernelized_layers(model) == kernels.get_kernelized_layers(stock)


def test_set_use_kernels_undoes_it_too(load):
    model = liger.kernelize(load(), head=True)
    model.set_use_kernels(False)
    assert (state(model), ran(model)) == (state(load()), set())


@pytest.mark.parametrize("order", [(liger.apply, liger.kernelize), (liger.kernelize, liger.apply)])
def test_applys_swaps_outlast_its_undoing(order, load):
    model = load()
    for way_in in order:
        way_in(model)
    expected = ran(model)
    assert (FUSED, "") in expected
    model.use_kernels = False
    assert ran(model.train()) == expected
    liger.revert(model)
    assert state(model) == state(load())


@pytest.mark.parametrize("way_in", ["kernelize", "kernel_config", "after apply"])
def test_applys_switches_hold_until_revert(way_in, load):
    model = WAYS_IN[way_in](load) if way_in in WAYS_IN else load()
    liger.apply(model, rms_norm=False, rope=False)
    if way_in not in WAYS_IN:
        liger.kernelize(model)
    for mode in (False, True):
        assert {op for op, _ in ran(model.train(mode))} == {FUSED, "fusions", "swiglu"}
    liger.revert(model)
    assert ("rms_norm", "model.norm") in ran(model.eval())
    assert_planned(model)


def test_a_later_config_stays_and_leaves_our_layers(load):
    model, config = load(kernel_config=liger.kernel_config()), transformers.KernelConfig()
    model.set_use_kernels(True, config)
    assert ("rms_norm", "model.norm") in ran(model)
    model.use_kernels = False
    assert model.kernel_config is config


def test_norms_that_another_pass_has_reset_come_back(load):
    model = liger.kernelize(load())
    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING)
    assert ("rms_norm", "model.norm") in ran(model.train())


def test_a_request_for_a_part_is_undone_with_the_whole(load):
    model = liger.kernelize(load())
    liger.kernelize(model.model)
    model.use_kernels = False
    assert (ran(model.train()), state(model)) == (set(), state(load()))


def test_a_module_around_a_model_has_its_own_parts_reached(load):
    model = nn.ModuleDict({"language": load(), "projector": nn.Sequential(nn.LayerNorm(4))})
    before = state(model)
    assert bound(liger.kernelize(model))["LigerLayerNorm"] == 1
    liger.apply(model)
    liger.revert(model)
    assert bound(model)["LigerLayerNorm"] == 1
    model.set_use_kernels(False)
    assert state(model) == before


def test_a_mere_wrapper_keeps_nothing(load):
    model = with_lora(load())
    before = state(model)
    liger.kernelize(model, head=True).get_base_model().use_kernels = False
    assert state(model) == before


def test_a_plain_module_keeps_the_kernels_that_we_lack():
    class Doubled(nn.Module):
        def forward(self, input):
            return 2 * input

    model = nn.Sequential(nn.LayerNorm(4), transformers.activations.SiLUActivation())
    with kernels.use_kernel_mapping(mapping_to({"SiLU": Doubled}), inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING)
    assert liger.kernelize(model)[1](torch.tensor(3)) == 6


def test_offloaded_layers_keep_their_hooks(load, tmp_path):
    places = {"model.embed_tokens": "cpu", "model.rotary_emb": "cpu", "model.layers": "disk"}
    options = {"device_map": {**places, "model.norm": "disk", "lm_head": "cpu"}}
    options["offload_folder"] = tmp_path / "offloaded"
    ids = torch.tensor([[3, 4, 5]])
    expected = load()(ids).logits
    for model in (liger.kernelize(load(**options)), load(**options, kernel_config=liger.kernel_config())):
        torch.testing.assert_close(model.train().eval()(ids).logits, expected)
        assert "model.norm" in {entry.name for entry in liger.report(model).swapped}
        model.use_kernels = False
        torch.testing.assert_close(model(ids).logits, expected)
        assert not liger.report(model).swapped


def test_the_loader_decides(load, monkeypatch):
    """As under DISABLE_KERNEL_MAPPING=1, which it reads once."""
    monkeypatch.setattr(sys.modules[kernels.use_kernelized_func.__module__], "_DISABLE_KERNEL_MAPPING", True)
    model = liger.kernelize(load())
    assert ran(model) == set()
    assert reason_left(model, "fusions") == "the loader has bound none of our layers to it"


def test_a_failure_leaves_the_model_as_it_was(load, monkeypatch):
    model = load()
    before = state(model)
    with pytest.raises(ValueError, match="head is 'yes'"):
        liger.kernelize(model, head="yes")
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # which only transformers' own pass heeds
    with pytest.raises(ValueError, match="USE_HUB_KERNELS"):
        liger.kernelize(model, head=True)
    assert state(model) == before
    monkeypatch.setattr(kernels, "kernelize", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        liger.kernelize(model, head=True)
    assert state(model) == before


def test_trl_loads_a_model_with_our_kernel_config(load, tmp_path, request):
    def run(**model_init_kwargs):
        options = {**TRAINING, "max_steps": 2, "use_cpu": True, "bf16": False}
        args = trl.SFTConfig(str(tmp_path / "out"), model_init_kwargs=model_init_kwargs, **options)
        data = Dataset.from_list(DATA["SFT"])
        trainer = trl.SFTTrainer(str(tmp_path), args, train_dataset=data, processing_class=tokenizer())
        return trainer, train(trainer)

    _, expected = run()
    liger.apply_to_trl()
    request.addfinalizer(liger.revert_trl)
    ours, logged = run(use_kernels=True, kernel_config=liger.kernel_config(head=True))
    assert reason_left(ours, FUSED) is None
    assert logged == [pytest.approx(entry, rel=2e-4) for entry in expected]
    assert_planned(ours)
    ours.save_model()
    logged_arguments = json.loads(ours.args.to_json_string())  # as for TensorBoard
    assert logged_arguments["model_init_kwargs"]["kernel_config"] == "liger.kernel_config(head=True)"
    assert type(pickle.loads(pickle.dumps(ours.args)).model_init_kwargs["kernel_config"]) is type(
        liger.kernel_config()
    )
