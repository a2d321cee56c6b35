"""What users of `kernels-community/liger-kernels` write, with our repository's id."""

import copy
import os
import subprocess
import sys

import kernels
import pytest
import torch
import torch.nn.functional as F
from kernels import Mode
from torch import nn
from transformers import KernelConfig
from transformers.utils import kernel_config

import liger
from support import formulas
from support.models import assert_same_step, batch, count_launches, pair, step

COMPILED_TRAINING = Mode.TRAINING | Mode.TORCH_COMPILE


@pytest.fixture
def on_the_hub(built, monkeypatch):
    monkeypatch.setenv("LOCAL_KERNELS", f"org/liger={built}")
    # transformers takes a repository's name only for an accelerator.
    devices = [*kernel_config.KERNELS_SUPPORTED_DEVICE_TYPES, "cpu"]
    monkeypatch.setattr(kernel_config, "KERNELS_SUPPORTED_DEVICE_TYPES", devices)


@pytest.fixture
def name_layers(monkeypatch):
    """`replace_kernel_forward_from_hub`, for one test."""

    def name(module, layer_name):
        monkeypatch.setattr(type(module), "kernel_layer_name", layer_name, raising=False)

    return name


def kernelize(model, name, repository, device):
    with kernels.use_kernel_mapping({name: {device.type: repository}}, inherit_mapping=False):
        return kernels.kernelize(model, mode=COMPILED_TRAINING, device=device)


@pytest.mark.parametrize(
    ("family", "path", "layer", "launched"),
    [
        ("llama", "model.norm", "LigerRMSNorm", (5, 0, 0, 0)),
        ("llama", "lm_head", "LigerLinear", (0, 0, 0, 0)),
        ("llama", "model.layers.0.mlp", "LigerSwiGLUMLP", (0, 0, 2, 0)),
        ("llama", "model.layers.0.mlp", "LigerTiledSwiGLUMLP", (0, 0, 2, 0)),
        ("gemma", "model.layers.0.mlp", "LigerGEGLUMLP", (0, 0, 2, 0)),
        ("gemma", "model.layers.0.mlp", "LigerTiledGEGLUMLP", (0, 0, 2, 0)),
    ],
)
def test_a_layer_by_its_name(family, path, layer, launched, on_the_hub, name_layers, triton_device, launches):
    stock, model = pair(family, triton_device)
    name_layers(model.get_submodule(path), "Mine")
    repository = kernels.LayerRepository("org/liger", layer_name=layer, version=1)
    kernelize(model, "Mine", repository, triton_device)
    assert path in kernels.get_kernelized_layers(model).layers
    assert_same_step(step(model), step(stock))
    assert count_launches(model, launches) == launched


def test_a_linear_that_does_more_is_not_bypassed():
    class Shifted(nn.Linear):
        def forward(self, input):
            return super().forward(input) + 1

    module, x = Shifted(4, 4), torch.randn(2, 4)
    torch.testing.assert_close(liger.layers.LigerLinear.forward(module, x), module(x))


@pytest.mark.filterwarnings("ignore:.*FuncRepository")
def test_the_rotary_function_by_its_name(on_the_hub, triton_device, launches):
    repository = kernels.FuncRepository("org/liger", func_name="liger_rotary_pos_emb", version=1)
    stock, model = pair("llama", triton_device)
    kernelize(model, "rotary_pos_emb", repository, triton_device)
    assert_same_step(step(model), step(stock))
    assert count_launches(model, launches) == (0, 2, 0, 0)


def test_the_rotary_function_does_not_guess_what_a_narrow_table_means():
    q, cos = torch.ones(1, 2, 3, 8), torch.ones(1, 3, 4)
    with pytest.raises(ValueError, match=r"cos has 4 columns but q has 8.*liger_rotary_pos_emb_layer"):
        liger.liger_rotary_pos_emb(q, q, cos, cos)


@pytest.mark.parametrize("items", [None, 7])
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "on_logits"])
def test_the_losss_keywords(fused, items, device):
    labels, classes = batch(device)["labels"], torch.rand(96, device=device)
    x, weight = torch.randn(2, 6, 8, device=device), torch.randn(96, 8, device=device)
    logits = formulas.logits_of(x, weight, None, softcap=4.0)
    head = {"hidden_states": x, "lm_head_weight": weight, "hidden_size": 8, "final_logit_softcapping": 4.0}
    options = {"ce_weight": classes, "label_smoothing": 0.1, "lse_square_scale": 0.01, "use_cache": False}
    loss = liger.LigerForCausalLMLoss(None if fused else logits, labels, 96, items, **head, **options)
    expected = formulas.cross_entropy(
        logits, F.pad(labels[:, 1:], (0, 1), value=-100),
        class_weight=classes, label_smoothing=0.1, z_loss=0.01, reduction="sum" if items else "mean",
    )  # fmt: skip
    torch.testing.assert_close(loss, expected / (items or 1))
    with pytest.raises(ValueError, match="return_z_loss is True"):
        liger.LigerForCausalLMLoss(None, labels, 96, **head, return_z_loss=True)


def test_a_kernel_config_that_names_us(on_the_hub, pretrained, name_layers, triton_device, launches):
    stock = pretrained(use_kernels=False)
    name_layers(stock.model.layers[0].mlp, "SwiGLUMLP")
    release = {"version": 1, "trust_remote_code": True}
    layers = {
        "RMSNorm": "LigerRMSNorm",
        "rotary_pos_emb": "liger_rotary_pos_emb_layer",
        "SwiGLUMLP": "LigerTiledSwiGLUMLP",
    }
    config = KernelConfig({name: (f"org/liger:{layer}", release) for name, layer in layers.items()})
    model = pretrained(kernel_config=config, device_map=triton_device.type)
    assert count_launches(model, launches) == (5, 2, 2, 0)
    assert count_launches(copy.deepcopy(model).train(), launches) == (0,) * 4  # transformers undoes it

    liger.kernelize(model)
    for mode in (True, False, True):
        assert count_launches(model.train(mode), launches) == (5, 2, 2, 0)
    launches.clear()
    assert_same_step(step(model), step(stock))
    assert launches["glu._glu"] == 2 * 3  # still tiled: forward, again, and backward


@pytest.mark.long
def test_a_version_of_kernels_that_transformers_ignores(built, tmp_path):
    (tmp_path / "kernels-0.16.0.dist-info").mkdir()
    (tmp_path / "kernels-0.16.0.dist-info" / "METADATA").write_text("Name: kernels\nVersion: 0.16.0\n")
    script = """
import pathlib, sys, kernels, pytest
from support.models import *
liger = kernels.get_local_kernel(pathlib.Path(sys.argv[1]))
stock, model = pair("llama")
with pytest.raises(ImportError, match=r"ignores kernels 0.16.0.* Install 'kernels>=0.19.1,<0.20.0'"):
    liger.kernelize(model)
with pytest.warns(UserWarning, match="ignores kernels 0.16.0"):
    liger.kernel_mapping()
assert len(liger.apply(model).swapped) == 13
assert_same_step(step(model), step(stock))
"""
    path = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run([sys.executable, "-c", script, built], env={**os.environ, "PYTHONPATH": path}, check=True)
