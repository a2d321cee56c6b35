"""The `Function`s and losses that exist under `liger_kernel` only, against formulas and our own modules."""

import importlib
import inspect
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from liger_kernel import chunked_loss as original_losses
from liger_kernel import ops as original_ops
from torch.utils._pytree import tree_leaves

from liger import nn
from liger.integrations.stand_in import table
from support.replacement import replaced

OPS = table.PATHS["ops"]
r = torch.randn


@pytest.fixture(autouse=True)
def _on_the_pytorch_path(request):
    if "device" not in request.fixturenames:
        request.getfixturevalue("reference_device")


def labels(*shape):
    return torch.randint(11, shape).index_fill(-1, torch.tensor([1]), -100)


def assert_same(ours, formula, *inputs):
    """The results, and the gradients of each floating-point input that the formula's depend on."""

    def results(function):
        leaves = [t.clone().requires_grad_(t.is_floating_point()) for t in inputs]
        outputs = [y for y in tree_leaves(function(*leaves)) if y is not None]
        torch.manual_seed(1)
        sum((y * torch.randn(y.shape)).sum() for y in outputs if y.requires_grad).backward()
        return outputs, [leaf.grad for leaf in leaves]

    torch.testing.assert_close(results(ours), results(formula), rtol=1e-4, atol=1e-5)


def turned(x, cos, sin):
    first, second, rest = x.split([cos.shape[-1]] * 2 + [x.shape[-1] - 2 * cos.shape[-1]], -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), -1)


def scaled(x, w, y, ids):
    logp = (x @ w.T / 0.7).log_softmax(-1)
    counted = (y != -100)[:, None]
    return (
        F.nll_loss(logp, y, reduction="none"),
        -(logp.exp() * logp * counted).sum(-1),
        logp[:, ids] * counted,
    )


COS, SIN, P = r(3, 2), r(3, 2), r(4, 11).softmax(-1)

#: A `Function` -> its arguments from the inputs, a formula of the inputs, and the inputs' shapes or values.
CALLS = {
    "CrossEntropy": (
        lambda z, y: (z, y, None, -100, 0.0, 0.1, "sum", None, False, False, False, None, True),
        lambda z, y: F.cross_entropy(z, y, reduction="sum", label_smoothing=0.1),
        lambda: (r(4, 11), labels(4)),
    ),
    "FusedLinearCrossEntropy": (
        lambda x, w, y, b: (x, w, y, b, None, -100, 0.0, 0.1, "sum", *[None] * 8, 4),
        lambda x, w, y, b: F.cross_entropy(F.linear(x, w, b), y, reduction="sum", label_smoothing=0.1),
        lambda: (r(4, 8), r(11, 8), labels(4), r(11)),
    ),
    "FusedLinearScaledCrossEntropy": (
        lambda x, w, y, ids: (x, w, y, 0.7, -100, 1, True, ids),
        scaled,
        lambda: (r(4, 8), r(11, 8), labels(4), torch.tensor([3, 3, 0])),
    ),
    "VocabParallelCE": (
        lambda z, y: (z, y, None, -100, 0.1, "pytorch", "global"),
        lambda z, y: F.cross_entropy(z, y, reduction="none", label_smoothing=0.1),
        lambda: (r(4, 11), labels(4)),
    ),
    "KLDivLoss": (lambda q: (q, P), lambda q: F.kl_div(q, P, reduction="batchmean"), lambda: (r(4, 11),)),
    "TVDLoss": (lambda q: (q, P), lambda q: (q - P).abs().sum() / 8, lambda: (r(4, 11),)),
    "JSD": (
        lambda q: (q, P.log(), None, 0.0, -100, None, None),
        lambda q: F.kl_div(q, P, reduction="batchmean"),
        lambda: (r(4, 11),),
    ),
    "FusedLinearJSD": (
        lambda x, w: (x, w, torch.eye(4), P.log().T, None, 0.0, -100, 1.0, None, None, None),
        lambda x, w: F.kl_div((x @ w.T).log_softmax(-1), P, reduction="batchmean"),
        lambda: (r(4, 8), r(11, 8)),
    ),
    "RMSNorm": (
        lambda x, w: (x, w, 1e-3, 1.0, "gemma", True, None),
        lambda x, w: F.rms_norm(x, (8,), 1 + w, 1e-3),
        lambda: (r(4, 8), r(8)),
    ),
    "SiLUMul": (
        lambda a, b: (a, b, 0.5, 3.0),
        lambda a, b: F.silu(a / 2) * b * 3,
        lambda: (r(4, 8), r(4, 8)),
    ),
    "FusedGateUpSiLUMul": (lambda y: (y, True), lambda y: F.silu(y[:, :4]) * y[:, 4:], lambda: (r(4, 8),)),
    "MLP": (
        lambda *given: (*given, 0.5, 3.0),
        lambda x, gate, up, down: (F.silu(x @ gate.T / 2) * (x @ up.T)) @ down.T * 3,
        lambda: (r(4, 8), r(6, 8), r(6, 8), r(8, 6)),
    ),
    "TiledMLP": (
        lambda x: (lambda m, x: m(x) * x, torch.nn.Tanh(), x, 2, []),
        lambda x: x.tanh() * x,
        lambda: (r(4, 8),),
    ),
    "FusedMoE": (
        lambda x, up, down, weights: (x, up, down, torch.ones(4, 1, dtype=torch.int32), weights),
        lambda x, up, down, weights: (F.silu(x @ up[1, :6].T) * (x @ up[1, 6:].T)) @ down[1].T * weights,
        lambda: (r(4, 8), r(2, 12, 8), r(2, 8, 6), r(4, 1)),
    ),
    "StridedRope": (
        lambda q, k: (q, k, COS, SIN),
        lambda q, k: [turned(x, COS[:, None, None], SIN[:, None, None]) for x in (q, k)],
        lambda: (r(3, 2, 4, 8), r(3, 2, 1, 8)),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_function_computes_its_formula(name):
    arguments, formula, make = CALLS[name]
    assert_same(lambda *given: OPS[f"Liger{name}Function"].apply(*arguments(*given)), formula, *make())


def arguments_of(function):
    found = inspect.signature(getattr(function, "forward", function.apply)).parameters
    return {name: p.default for name, p in found.items() if name != "ctx"}


@pytest.mark.parametrize("name", [name for name in OPS if name.endswith("Function")])
def test_a_function_takes_the_originals_arguments(name):
    """By position, as `apply` does. A default that the original has is ours too."""
    theirs = list(arguments_of(getattr(original_ops, name)).values())
    signature = inspect.signature(OPS[name].apply)
    signature.bind(*theirs)
    for ours, default in zip(signature.parameters.values(), theirs):
        if ours.kind is ours.VAR_POSITIONAL:
            break
        assert default is ours.empty or ours.default == default or ours.name == "in_place", ours


def test_the_fused_loss_in_two_halves():
    x, weight, y = r(4, 8, requires_grad=True), r(11, 8, requires_grad=True), labels(4)
    loss, _, _, _, *gradients = OPS["fused_linear_cross_entropy_forward"](x, weight, y)
    found = OPS["fused_linear_cross_entropy_backward"](torch.tensor(3.0), *gradients)
    expected = F.cross_entropy(x @ weight.T, y)
    torch.testing.assert_close(
        (loss, *found), (expected, *torch.autograd.grad(3 * expected, (x, weight)), None)
    )


def inputs_of_chunked_losses():
    x, weight = r(4, 3, 8), r(11, 8)
    student = {
        "student_input": x[0],
        "student_weight": weight,
        "student_bias": r(11),
        "true_labels": labels(3),
    }
    teacher = {"teacher_input": r(3, 8), "teacher_weight": r(11, 8), "teacher_bias": r(11)}
    sampled = {
        "selected_token_ids": torch.randint(11, (4, 3)),
        "attention_mask": torch.ones(4, 3),
        "advantages": r(4),
    }
    head = {
        "_input": x,
        "weight": weight,
        "target": labels(4, 3),
        "ref_input": r(4, 3, 8),
        "ref_weight": r(11, 8),
    }
    return {
        **student,
        **teacher,
        **sampled,
        **head,
        "preference_labels": torch.tensor([1, 0, 0, 1]).bool(),
        "beta": 0.3,
        "compiled": False,
    }


@pytest.mark.parametrize("name", table.PATHS["chunked_loss.functional"])
def test_a_chunked_function_is_the_original(name):
    """The originals are plain PyTorch. Each gets all its arguments, and then only as many as it must."""
    theirs = getattr(importlib.import_module(f"{original_losses.__name__}.functional"), name)
    inputs, defaults = inputs_of_chunked_losses(), arguments_of(theirs.__self__)
    arguments = [inputs.get(argument, default) for argument, default in defaults.items()]
    ours = table.PATHS["chunked_loss.functional"][name]
    expected = tree_leaves(
        theirs(
            *(a.clone().requires_grad_(i == 0) if torch.is_tensor(a) else a for i, a in enumerate(arguments))
        )
    )
    needed = 1 + max(i for i, argument in enumerate(defaults) if argument in inputs.keys() - {"compiled"})
    for given in (arguments, arguments[:needed]):
        torch.testing.assert_close(tree_leaves(ours(*given)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("loss_type", "level"), [("dapo", "token"), ("grpo", "sequence"), ("cispo", "token"), ("vespo", "token")]
)
def test_grpo_on_logits_is_grpo_through_the_head(loss_type, level, device):
    with replaced():
        from liger_kernel.ops import GrpoLossFunction, fused_selective_log_softmax
        from liger_kernel.transformers.grpo_loss import triton_grpo_loss

    weight, ids, advantages = (
        r(11, 8, device=device),
        torch.randint(11, (2, 3), device=device),
        r(2, device=device),
    )
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]], device=device)
    x = r(2, 4, 8, device=device, requires_grad=True)
    logp = fused_selective_log_softmax(x @ weight.T, F.pad(ids, (2, 0)), 0.9, F.pad(mask, (2, 0)))
    expected = (x[:, :-1] @ weight.T / 0.9).log_softmax(-1).gather(-1, ids[..., None])[..., 0] * mask
    torch.testing.assert_close(logp, expected)
    old, ref = (logp + 0.3 * torch.randn_like(logp) for _ in range(2))
    options = {"loss_type": loss_type, "importance_sampling_level": level}
    module = nn.LigerFusedLinearGRPOLoss(epsilon_high=0.4, temperature=0.9, **options)
    loss, metrics = module(x[:, :-1], weight, ids, mask, advantages, None, ref, old)

    given = (x @ weight.T, old, ref, ids, advantages, mask)
    found = triton_grpo_loss(*given, reduce=True, **options)
    torch.testing.assert_close(found, (loss, list(metrics)))
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (found[0], loss)))
    reduced = GrpoLossFunction.apply(*given, 0.9, 0.04, 0.2, 0.4, True, loss_type, None, True, level)
    torch.testing.assert_close(reduced, (loss, *metrics))
    losses, kl, clipped = triton_grpo_loss(*given, **options)
    mean = (losses.sum(1) / mask.sum(1)).mean() if loss_type == "grpo" else losses.sum() / 5
    torch.testing.assert_close((mean, kl.sum() / 5, clipped.sum() / 5), (loss, *metrics))


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("LigerRMSNormForGemma", "gemma.GemmaRMSNorm"),
        ("LigerRMSNormForGemma3", "gemma3.Gemma3RMSNorm"),
        ("LigerRMSNormForGemma4", "gemma4.Gemma4RMSNorm"),
        ("LigerRMSNormForGlm4", "glm4.Glm4RMSNorm"),
        ("LigerGEGLUMLPForGemma4", "gemma4.Gemma4TextMLP"),
    ],
)
def test_a_familys_module_takes_the_place_of_the_stock_one(name, path):
    family, kind = path.split(".")
    config = SimpleNamespace(
        hidden_size=8, intermediate_size=6, hidden_activation="gelu_pytorch_tanh",
        num_hidden_layers=3, num_kv_shared_layers=1, use_double_wide_mlp=True,
        kv_sharing_modes=[None, "store", "reuse"],
    )  # fmt: skip
    arguments = (config, 2) if "MLP" in name else (8,)
    stock = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), kind)(
        *arguments
    )
    ours = table.PATHS["transformers"][name](*arguments)
    if "MLP" in name:
        ours.load_state_dict(stock.state_dict())
    assert_same(ours, stock, r(4, 8))


def test_the_rotations_of_single_families():
    names, cos, sin = table.PATHS["transformers.rope"], r(3, 4), r(3, 4)
    assert_same(
        lambda q, k: names["liger_rotary_pos_emb_gpt_oss"](q, k, cos[None], sin[None]),
        lambda q, k: [turned(x, cos, sin) for x in (q, k)],
        r(1, 2, 3, 8), r(1, 1, 3, 8),
    )  # fmt: skip
    assert_same(
        lambda q, k: names["liger_rotary_pos_emb_vision"](q, k, cos.repeat(1, 2), sin.repeat(1, 2)),
        lambda q, k: [turned(x, cos[:, None], sin[:, None]) for x in (q, k)],
        r(3, 2, 8), r(3, 2, 8),
    )  # fmt: skip


def test_the_kl_keeps_its_digits_near_the_reference():
    gap = torch.tensor([[1.0, -0.06, 0.04, 1e-3, -1e-4, 1e-6]])
    logits, ids = torch.zeros(1, 7, 1, requires_grad=True), torch.zeros(1, 6, dtype=torch.long)
    kl = table.PATHS["transformers"]["triton_grpo_loss"](logits, None, gap, ids, torch.ones(1))[1]
    torch.testing.assert_close(kl.double(), gap.double().expm1() - gap.double(), rtol=1e-5, atol=0)
