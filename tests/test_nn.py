"""`liger.nn`: liger-kernel's names and signatures, on our ops."""

import dataclasses
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger import nn
from support import formulas
from support.compare import assert_identical, assert_right
from support.table import head_inputs, norm_inputs, rope_inputs, to


@pytest.mark.parametrize("affine", [True, False])
def test_rms_norm(affine, device):
    module = nn.LigerRMSNorm(24, 1e-3, 1.0, "gemma", "zeros", elementwise_affine=affine).to(device)
    assert_identical(dict(module.state_dict()), {"weight": torch.zeros(24, device=device)} if affine else {})
    x = to(norm_inputs((3,), 24), device, torch.float32)["x"]
    torch.testing.assert_close(module(x), formulas.rms_norm(x, None, 1e-3))


def test_layer_norm(device):
    module, x = nn.LigerLayerNorm(24, 1e-3, bias=True).to(device), torch.randn(3, 24, device=device)
    assert list(module.state_dict()) == ["weight", "bias"]
    torch.testing.assert_close(module(x), F.layer_norm(x, (24,), module.weight, module.bias, 1e-3))


@dataclasses.dataclass
class Config:
    hidden_act: str
    hidden_size: int = 16
    intermediate_size: int = 24


@pytest.mark.parametrize(
    ("module", "activation", "formula"),
    [
        (nn.LigerSwiGLUMLP, "silu", formulas.swiglu),
        (nn.LigerGEGLUMLP, "gelu_pytorch_tanh", formulas.geglu),
        (nn.LigerGEGLUMLP, "gelu", partial(formulas.geglu, approximate="none")),
    ],
)
def test_mlps_eager_and_compiled(module, activation, formula, device):
    mlp, x = module(Config(activation)).to(device), 3 * torch.randn(5, 16, device=device)
    assert list(mlp.state_dict()) == ["gate_proj.weight", "up_proj.weight", "down_proj.weight"]
    expected = mlp.down_proj(formula(mlp.gate_proj(x), mlp.up_proj(x)))
    torch.testing.assert_close(mlp(x), expected)
    torch.testing.assert_close(torch.compile(mlp, fullgraph=True, backend="aot_eager")(x), expected)


@pytest.mark.long
def test_the_geglu_mlp_compiles_without_a_warning(triton_device, launches):
    mlp = nn.LigerGEGLUMLP(Config("gelu_pytorch_tanh", 768, 3072)).to(triton_device)
    x = torch.randn(1, 1024, 768, device=triton_device, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "TensorFloat32")  # Inductor's advice for any fp32 GEMM
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="torch.jit")
        y = torch.compile(mlp, fullgraph=True)(x)
        (dx,) = torch.autograd.grad(y.sum(), x)
    assert [str(warning.message) for warning in caught] == []
    assert launches == {"glu._glu": 2}
    expected = mlp.down_proj(formulas.geglu(mlp.gate_proj(x), mlp.up_proj(x)))
    torch.testing.assert_close((y, dx), (expected, *torch.autograd.grad(expected.sum(), x)))


def test_rotary_in_liger_kernels_forms(device):
    q, k, cos, sin = to(rope_inputs((1, 5), 16), device, torch.float32).values()
    expected = formulas.rope(q, k, cos, sin)
    for tables in ((cos, sin), (cos[0], sin[0]), (cos[:, None], sin[:, None])):
        torch.testing.assert_close(nn.liger_rotary_pos_emb(q, k, *tables), expected)
    partly = formulas.rope(q, k, cos[..., :4], sin[..., :4], half_width=True)
    torch.testing.assert_close(nn.liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=8), partly)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "on_logits"])
def test_cross_entropys_extra_returns(fused, reduction, compiled, device):
    x, weight, bias, target = to(head_inputs((8,), 16, 9000), device, torch.float32).values()
    logits = formulas.logits_of(x, weight, bias, softcap=20.0)
    target[:2] = logits[:2].argmax(-1)
    counted = target != -100
    module = (nn.LigerFusedLinearCrossEntropyLoss if fused else nn.LigerCrossEntropyLoss)(
        lse_square_scale=0.1, reduction=reduction, softcap=20.0,
        return_z_loss=True, return_token_accuracy=True, return_predicted_tokens=True,
    )  # fmt: skip
    if compiled:
        module = torch.compile(module, fullgraph=True, backend="aot_eager")
    x.requires_grad_()
    output = module(weight, x, target, bias) if fused else module(F.linear(x, weight, bias), target)

    options = {"bias": bias, "reduction": reduction, "softcap": 20.0}
    with_z, without = (
        formulas.linear_cross_entropy(x, weight, target, z_loss=z, **options) for z in (0.1, 0)
    )
    hits = (logits.argmax(-1) == target).float()
    torch.testing.assert_close(output.loss, with_z)
    torch.testing.assert_close(output.z_loss, with_z - without)
    torch.testing.assert_close(output.token_accuracy, hits if reduction == "none" else hits[counted].mean())
    assert_identical(output.predicted_tokens, torch.where(counted, logits.argmax(-1), -1))
    assert output.loss.requires_grad
    assert not output.z_loss.requires_grad


def test_of_equal_logits_the_first_is_predicted(device):
    logits = torch.zeros(4, 9000, device=device)
    logits[:, [11, 4100, 8999]] = 1
    module = nn.LigerCrossEntropyLoss(return_predicted_tokens=True)
    assert module(logits, torch.tensor([11, 4100, 0, 8999])).predicted_tokens.tolist() == [11] * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_token_scaling_and_class_weights(dtype, device):
    classes = torch.rand(300)
    module = nn.LigerFusedLinearCrossEntropyLoss(classes, lse_square_scale=0.01, use_token_scaling=True).to(
        device
    )

    def formula(x, weight, bias, target):
        probability = (-F.cross_entropy(formulas.logits_of(x, weight, bias), target, reduction="none")).exp()
        return formulas.linear_cross_entropy(
            x,
            weight,
            target,
            bias=bias,
            class_weight=classes.to(device),
            token_weight=probability.detach(),
            z_loss=0.01,
        )

    inputs = to(head_inputs((9,), 32), device, dtype)
    assert_right(lambda x, weight, bias, target: module(weight, x, target, bias), formula, inputs)
    assert not module.state_dict()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LigerRMSNorm(4, init_fn="randn"), "init_fn is 'randn'"),
        (lambda: nn.LigerRMSNorm(4, casting_mode="t5"), "casting_mode is 't5'"),
        (lambda: nn.LigerKLDIVLoss(reduction="max"), "reduction is 'max'"),
        (lambda: nn.LigerJSD(beta=2), "beta is 2"),
        (lambda: nn.LigerFusedLinearJSDLoss(beta=2), "beta is 2"),
        (lambda: nn.LigerFusedLinearJSD(temperature=0), "temperature is 0"),
        (lambda: nn.LigerSwiGLUMLP(Config("relu")), "config.hidden_act is 'relu'"),
        (lambda: nn.LigerFusedLinearCrossEntropyLoss(reduction="max"), "reduction is 'max'"),
        (lambda: nn.liger_rotary_pos_emb(**rope_inputs((1, 2), 8), rotary_dim=3), "rotary_dim is 3"),
    ],
)
def test_a_bad_option_is_refused_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_llama4s_tables_in_liger_kernels_forms(device):
    from transformers.models.llama4.modeling_llama4 import apply_rotary_emb

    q, k = torch.randn(2, 2, 3, 4, 16, device=device)
    table = torch.polar(torch.ones(5, 8), torch.randn(5, 8)).to(device)
    expected, reals = apply_rotary_emb(q, k, table[None, :3]), torch.view_as_real(table)
    for form in (table, table[None, :3], reals, reals.flatten(1)):
        torch.testing.assert_close(nn.liger_llama4_text_rotary_pos_emb(q, k, form), expected)
    torch.testing.assert_close(nn.liger_llama4_vision_rotary_pos_emb(q, k, table[:3, None]), expected)


@pytest.mark.parametrize("name", ["JSD", "JSDLoss", "KLDivLoss", "CosineSimilarityLoss"])
def test_distillation_does_not_round_its_logits(name, device):
    """The teacher differs from the student by about as much as 16 bits round a logit."""
    x, weight = torch.randn(6, 32).bfloat16(), torch.randn(203, 32).bfloat16()
    teacher_x, labels = x * (1 + torch.randn_like(x) / 64), torch.zeros(6, dtype=torch.long)
    options = {"weight_hard_loss": 0.0} if name in ("JSDLoss", "CosineSimilarityLoss") else {}

    def gradient(dtype, **more):
        student, head, teacher = (t.to(device, dtype).detach() for t in (x, weight, teacher_x))
        taught = (teacher, head)
        if name == "KLDivLoss":
            taught = ((teacher.float() @ head.float().T).softmax(-1),)
        module = getattr(nn, f"LigerFusedLinear{name}")(**options, **more)
        loss = module(student, head.requires_grad_(), *taught, labels.to(device))
        return torch.autograd.grad(loss, head)[0].float()

    truth = gradient(torch.float32)
    assert (gradient(torch.bfloat16) - truth).norm() < 0.01 * truth.norm()
    assert (gradient(torch.bfloat16, fp32_logits=False) - truth).norm() > 0.05 * truth.norm()
