"""`apply` on the hyper-connections of transformers' models, and on their look-alikes."""

import copy

import pytest
import torch
import transformers
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextHyperConnection
from transformers.models.hy_v4.modeling_hy_v4 import HYV4HyperConnection

import liger
from support import sweep
from support.models import reason_left

OP = "hyper_connections"


def built(kind=DeepseekV4HyperConnection, **changes):
    sizes = {"hidden_size": 16, "hc_mult": 4, "hc_sinkhorn_iters": 5, "hc_eps": 1e-6, "rms_norm_eps": 1e-5}
    module = kind(transformers.PreTrainedConfig(**{**sizes, "hc_magnitude": 2.0, **changes}))
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return module


def results(module, x, autocast=False):
    with torch.autocast(x.device.type, torch.bfloat16, autocast):
        outputs = module(x := x.clone().requires_grad_())
    return outputs, torch.autograd.grad(
        sum(y.float().sin().sum() for y in outputs), (x, *module.parameters())
    )


def assert_same(module, stock, dtype=torch.float32, tolerance=1e-4, **options):
    x = torch.randn(2, 5, stock.hc_mult, 16).to(stock.fn.device, dtype)
    found, expected = results(module, x, **options), results(stock, x, **options)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (DeepseekV4HyperConnection, {"hc_sinkhorn_iters": 20}),
        (Glm5NextTextHyperConnection, {"hc_mult": 2, "hc_eps": 1e-3}),
    ],
)
def test_it_runs_on_our_op(kind, changes, device):
    liger.apply(module := copy.deepcopy(stock := built(kind, **changes).to(device)))
    assert_same(module, stock)
    assert_same(module, stock, torch.bfloat16, 5e-2)
    assert reason_left(module, OP) is None


def test_a_single_stream(reference_device):
    liger.apply(module := copy.deepcopy(stock := built(hc_mult=1)))
    assert_same(module, stock)
    assert reason_left(module, OP) is None


def test_a_changed_setting_and_a_hook_are_heeded(reference_device):
    liger.apply(module := copy.deepcopy(stock := built()))
    for m in (module, stock):
        m.hc_sinkhorn_iters, m.hc_eps = 1, 0.01
    assert_same(module, stock)
    assert reason_left(module, OP) is None
    for m in (module, stock):
        m.input_norm.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_same(module, stock)
    assert "has a hook" in reason_left(module, OP)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast_the_dtypes_are_the_stock_modules(dtype, reference_device):
    liger.apply(module := copy.deepcopy(stock := built().to(dtype)))
    assert_same(module, stock, torch.bfloat16, 0.2, autocast=True)
    assert (reason_left(module, OP) is None) == (dtype == torch.float32)


def test_a_whole_model(reference_device):
    model, inputs, expected = sweep.stock_run("text", "deepseek_v4", reference_device)
    finding = sweep.compare(liger, copy.deepcopy(model), inputs, expected)
    assert finding.mismatches == []
    assert OP in {entry.op for entry in finding.report.swapped}
    loss = model(**inputs).loss
    liger.kernelize(model)
    torch.testing.assert_close(model(**inputs).loss, loss)
    assert OP in {entry.op for entry in liger.report(model).swapped}


class TransposedHyperConnection(DeepseekV4HyperConnection):
    def forward(self, hidden_streams):
        post, residual, collapsed = super().forward(hidden_streams)
        return post, residual.transpose(-1, -2), collapsed


class ClampedHyperConnection(DeepseekV4HyperConnection):
    def forward(self, hidden_streams):
        return super().forward(hidden_streams.clamp(-1e6, 1e6))


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (HYV4HyperConnection, "other parameters"),
        (TransposedHyperConnection, "something other"),
        (ClampedHyperConnection, "clamp"),
    ],
)
def test_a_look_alike_is_left(kind, reason, reference_device):
    liger.apply(module := built(kind))
    assert reason in reason_left(module, OP)
