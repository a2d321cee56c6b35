"""`unpad` heeds a patch in mid-run. On sharded ranks it does so without calling a layer a second time."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import liger
from support.models import assert_same_step, padded_batch, pair, reason_left, small, step, with_lora


@pytest.fixture
def several_ranks(monkeypatch):
    monkeypatch.setattr("liger.integrations.unpad.decoder._ranks_run_in_step", lambda: True)


def centred(x):
    return x - x.mean(1, keepdim=True)


class Mixer(nn.Module):
    mixes = False

    def forward(self, x):
        return centred(x) if self.mixes else x.tanh()


class MixesInEvaluation(nn.Module):
    def forward(self, x):
        return x.tanh() if self.training else centred(x)


def switch_on(layer, monkeypatch):
    monkeypatch.setattr(layer.mlp, "mixes", True)


def patch_class(layer, monkeypatch):
    monkeypatch.setattr(type(layer.mlp), "forward", lambda self, x: centred(x))


def patch_instance(layer, monkeypatch):
    monkeypatch.setitem(vars(layer.mlp), "forward", centred)


def patch_norm(layer, monkeypatch):
    monkeypatch.setitem(vars(layer.post_attention_layernorm), "forward", centred)


def replace_child(layer, monkeypatch):
    monkeypatch.setitem(layer._modules, "mlp", MixesInEvaluation().eval())


def evaluate_child(layer, monkeypatch):
    monkeypatch.setattr(layer.mlp, "training", False)


def evaluate_grandchild(layer, monkeypatch):
    monkeypatch.setattr(layer.mlp[0], "training", False)


def hide_activation(layer, monkeypatch):
    monkeypatch.setitem(vars(layer.mlp), "act_fn", centred)


@pytest.mark.parametrize(
    ("child", "patch"),
    [
        (Mixer, switch_on),
        (Mixer, patch_class),
        (Mixer, patch_instance),
        (MixesInEvaluation, evaluate_child),
        (lambda: nn.Sequential(MixesInEvaluation()), evaluate_grandchild),
        (None, patch_instance),
        (None, patch_norm),
        (None, replace_child),
        (None, hide_activation),
    ],
)
@pytest.mark.parametrize("sharded", [True, False], ids=["sharded", "alone"])
def test_a_patch_that_makes_the_padding_matter(child, patch, sharded, reference_device, request):
    if sharded:
        request.getfixturevalue("several_ranks")
    stock, model = pair("llama")
    if child is not None:
        stock.model.layers[1].mlp, model.model.layers[1].mlp = child(), child()
    liger.apply(model, unpad=True)
    calls, inputs = [], padded_batch("cpu")
    model.model.layers[0].register_forward_pre_hook(lambda *_: calls.append(None))  # as FSDP's all-gather

    def check_step():
        calls.clear()
        assert_same_step(step(model, inputs), step(stock, inputs))
        assert len(calls) == 1 or not sharded
        return reason_left(model, "unpad")

    check_step()
    assert check_step() is None
    with pytest.MonkeyPatch.context() as monkeypatch:
        for each in (stock, model):
            patch(each.model.layers[1], monkeypatch)
        for _ in range(2):
            assert "a layer needs the padding" in check_step()
    check_step()
    assert check_step() is None


def test_a_patch_during_a_call_on_sharded_ranks_is_an_error(reference_device, several_ranks):
    stock, model = pair("llama")
    stock.model.layers[1].mlp, model.model.layers[1].mlp = Mixer(), Mixer()
    liger.apply(model, unpad=True)
    layers, inputs, patches = model.model.layers, padded_batch("cpu"), iter([False, True, True])
    layers[0].register_forward_hook(lambda *_: setattr(layers[1].mlp, "mixes", next(patches)))
    step(model, inputs)
    with pytest.raises(RuntimeError, match="a layer that changed during the call needs it: its mlp"):
        step(model, inputs)
    stock.model.layers[1].mlp.mixes = True
    assert_same_step(step(model, inputs), step(stock, inputs))


@pytest.mark.parametrize("prepare", [lambda model: model, with_lora], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_training_under_fsdp_rehearses_only_once(family, prepare, reference_device, several_ranks, mesh):
    decoder = (model := small(family)).model
    liger.apply(model := prepare(model), unpad=True)
    model.gradient_checkpointing_enable()
    for module in (*decoder.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer, reasons = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(3):
        step(model.train(), padded_batch("cpu"))
        optimizer.step()
        reasons.append(reason_left(model, "unpad"))
    assert "only checks" in reasons[0]
    assert reasons[1:] == [None, None]


def test_a_copy_rehearses_for_itself(reference_device, several_ranks):
    liger.apply(model := small("llama"), unpad=True)
    step(model, padded_batch("cpu"))
    step(twin := copy.deepcopy(model), padded_batch("cpu"))
    assert "only checks" in reason_left(twin, "unpad")
