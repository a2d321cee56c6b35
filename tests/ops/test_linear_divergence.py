import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger import functional, nn
from liger.functional import linear_jsd, linear_kl_div
from support import formulas
from support.budget import LiveLogits, budget
from support.compare import assert_close, assert_identical, assert_right, in_float64, run
from support.table import distillation_inputs, every_dtype, linear_inputs, to

every_beta = pytest.mark.parametrize("beta", [0, 0.5, 1], ids=["forward", "jsd", "reverse"])


def make(device, dtype=torch.float32, tokens=9, vocabulary=300):
    return to(distillation_inputs((tokens,), 32, vocabulary), device, dtype)


def check(inputs, factors=None, **options):
    ours, formula = (partial(f, **options) for f in (linear_jsd, formulas.linear_jsd))
    return assert_right(ours, formula, inputs, factors=factors)


OPTIONS = {
    "temperature": 0.7,
    "logit_scale": -0.6,
    "softcap": 3.0,
    "teacher_logit_scale": 1.3,
    "teacher_softcap": 2.0,
}


@every_beta
@pytest.mark.parametrize("names", [*itertools.combinations(OPTIONS, 2), tuple(OPTIONS)], ids="+".join)
def test_options_together(names, beta, device):
    check(make(device), beta=beta, **{name: OPTIONS[name] for name in names})


@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum", "none"])
@pytest.mark.parametrize("reverse", [False, True])
def test_kl_in_each_direction_without_labels_or_biases(reverse, reduction, device):
    inputs = {name: t for name, t in make(device).items() if name != "labels" and "bias" not in name}
    ours, formula = (
        partial(f, reverse=reverse, reduction=reduction) for f in (linear_kl_div, formulas.linear_kl_div)
    )
    assert_right(ours, formula, inputs)


@every_beta
@pytest.mark.parametrize("vocabulary", [7, 50257, pytest.param(262144, marks=pytest.mark.gpu)])
def test_any_vocabulary(vocabulary, beta, device):
    check(make(device, torch.bfloat16, tokens=1, vocabulary=vocabulary), beta=beta)


@every_beta
@every_dtype
@pytest.mark.parametrize("ignored", [[], [0, 1, 2, 3], [8], [0, 5, 6]], ids=str)
def test_a_mask_that_differs_from_chunk_to_chunk_even_with_nan(ignored, beta, dtype, device):
    inputs = make(device, dtype)
    inputs["labels"] = torch.ones(9, dtype=torch.long, device=device)
    inputs["labels"][ignored] = 0
    options = {"beta": beta, "ignore_index": 0, "scratch_bytes": budget(inputs, 4)}
    clean = check(inputs, {"dweight": 2.5}, **options)
    assert not clean["dx"][ignored].any()
    inputs["x"][ignored] = inputs["teacher_x"][ignored] = float("nan")
    assert_identical(run(partial(linear_jsd, **options), inputs), clean)


@every_beta
def test_all_tokens_ignored_gives_zeros(beta, device):
    inputs = make(device)
    inputs["labels"].fill_(-100)
    for result in run(partial(linear_jsd, beta=beta), inputs).values():
        assert_identical(result, torch.zeros_like(result))


@every_beta
@pytest.mark.parametrize("gap", [120.0, 1e4])
def test_a_whole_block_far_below_the_rest(gap, beta, device):
    inputs = make(device, tokens=2, vocabulary=9000)
    inputs["bias"][:4200] -= gap
    inputs["teacher_bias"][:8200] -= gap
    check(inputs, beta=beta)


@every_beta
def test_classes_that_both_heads_mask_with_minus_inf_add_nothing(beta, device):
    inputs = make(device, tokens=2)
    inputs["bias"][200:] = inputs["teacher_bias"][200:] = -float("inf")
    cut = {name: t[:200] if len(t) == 300 else t for name, t in inputs.items()}
    masked, expected = (run(partial(linear_jsd, beta=beta), each) for each in (inputs, cut))
    assert not masked["dweight"][200:].any()
    torch.testing.assert_close({name: t[:200] if t.dim() else t for name, t in masked.items()}, expected)


def test_a_teacher_in_another_dtype(device):
    inputs = make(device)
    check({name: t.bfloat16() if name.startswith("teacher") else t for name, t in inputs.items()})


@every_beta
@every_dtype
@pytest.mark.parametrize("fp32_logits", [False, True])
def test_the_logits_stay_within_the_budget(beta, fp32_logits, dtype, device):
    inputs = make(device, dtype, tokens=40, vocabulary=500)
    with LiveLogits(inputs) as logits:
        options = {"softcap": 5.0, "teacher_softcap": 5.0, "fp32_logits": fp32_logits}
        run(partial(linear_jsd, beta=beta, scratch_bytes=60_000, **options), inputs)
    assert 30_000 < logits.peak <= 60_000


@every_beta
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_fp32_logits_see_a_teacher_that_is_close(beta, dtype, device):
    """The two sides' logits differ by about as much as 16 bits round them."""
    inputs = {name: t for name, t in make(device, dtype, vocabulary=5003).items() if "bias" not in name}
    eps = torch.finfo(dtype).eps
    inputs.update(
        teacher_x=inputs["x"] * (1 + 2 * eps * torch.randn_like(inputs["x"])), teacher_weight=inputs["weight"]
    )
    truth = run(partial(formulas.linear_jsd, beta=beta), in_float64(inputs))["dweight"] * 1024

    def error(**options):
        scaled = run(
            partial(linear_jsd, beta=beta, **options),
            inputs,
            upstream=lambda _: [torch.tensor(1024.0, device=device)],
        )
        return (scaled["dweight"] - truth).norm() / truth.norm()

    assert error(fp32_logits=True, scratch_bytes=1 << 20) < 2.5 * eps
    assert error() > 0.05


def test_flash_linear_attentions_interface(device):
    x, weight, _, target_x, target_weight, _, _ = make(device).values()
    expected = formulas.linear_kl_div(x, weight, target_x, target_weight)
    for loss in (functional.fused_kl_div_loss, nn.FusedKLDivLoss("batchmean", False)):
        torch.testing.assert_close(loss(x, target_x, weight, target_weight), expected)
        with pytest.raises(RuntimeError, match="detach it"):
            loss(x=x, target_x=target_x.clone().requires_grad_(), weight=weight, target_weight=target_weight)


def hard_and_soft(soft_loss):
    def formula(x, weight, bias, teacher_x, teacher_weight, teacher_bias, labels):
        student, teacher = (
            formulas.logits_of(x, weight, bias),
            formulas.logits_of(teacher_x, teacher_weight, teacher_bias),
        )
        padded = F.pad(student, (0, teacher.shape[-1] - student.shape[-1]))
        soft, hard = soft_loss(padded / 2, teacher / 2, labels), F.cross_entropy(student, labels)
        return 0.2 * hard + 0.7 * soft, soft.detach(), hard.detach()

    return formula


def mixing(module):
    def ours(x, weight, bias, teacher_x, teacher_weight, teacher_bias, labels):
        loss = module(0.2, 0.7, beta=0.3, temperature=2.0, return_soft_hard_loss=True, scratch_bytes=70_000)
        trainable = (t.detach().requires_grad_() for t in (teacher_x, teacher_weight))
        return loss(x, weight, *trainable, labels, bias, teacher_bias)

    return ours


def soft_jsd(student, teacher, labels):
    return formulas.jsd(student.log_softmax(-1), teacher.log_softmax(-1), labels=labels, beta=0.3)


def soft_cosine(student, teacher, labels):
    return 0.3 * (1 - F.cosine_similarity(student, teacher))[labels != -100].mean()


def probabilities(teacher_x, teacher_weight):
    """With exact zeros and a sum under 1, as cached top-k probabilities have."""
    full = (teacher_x.float() @ teacher_weight.float().T).softmax(-1)
    return full * (full > 1e-3)


def given_target(x, weight, teacher_x, teacher_weight, labels, **_):
    with torch.autocast(x.device.type, enabled=False):
        target = probabilities(teacher_x, teacher_weight)
    return nn.LigerFusedLinearKLDivLoss(temperature=2.0)(x, weight, target.requires_grad_(), labels)


def given_target_formula(x, weight, teacher_x, teacher_weight, labels, **_):
    with torch.autocast(x.device.type, enabled=False):
        target = probabilities(teacher_x, teacher_weight)
    log_q = (formulas.logits_of(x, weight) / 2).log_softmax(-1)
    return formulas.kl_div(log_q[labels != -100], target[labels != -100])


def fused_jsd(x, weight, teacher_x, teacher_weight, labels, **_):
    return nn.LigerFusedLinearJSD(0.3, temperature=2.0)(
        x, weight, teacher_x.clone().requires_grad_(), teacher_weight, labels
    )


def fused_jsd_formula(bias, teacher_bias, **inputs):
    return formulas.linear_jsd(**inputs, beta=0.3, temperature=2.0)


MODULES = {
    "LigerFusedLinearJSDLoss": (mixing(nn.LigerFusedLinearJSDLoss), hard_and_soft(soft_jsd), []),
    "LigerFusedLinearCosineSimilarityLoss": (
        mixing(nn.LigerFusedLinearCosineSimilarityLoss),
        hard_and_soft(soft_cosine),
        [],
    ),
    "LigerFusedLinearKLDivLoss": (given_target, given_target_formula, ["bias"]),
    "LigerFusedLinearJSD": (fused_jsd, fused_jsd_formula, ["bias"]),
}
every_module = pytest.mark.parametrize(("ours", "formula", "frozen"), MODULES.values(), ids=MODULES)


@every_module
@every_dtype
def test_the_modules_detach_the_teacher_and_follow_their_formulas(ours, formula, frozen, dtype, device):
    assert_right(ours, formula, make(device, dtype), frozen=frozen, factors={"dweight": 2.5})


@every_module
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_modules_with_fp32_weights_under_autocast(ours, formula, frozen, dtype, device):
    inputs = make(device)
    results, eager = (run(torch.autocast(device.type, dtype)(f), inputs, frozen) for f in (ours, formula))
    for name, truth in run(formula, in_float64(inputs), frozen).items():
        assert_close(name, results[name], eager[name], truth, torch.finfo(dtype).eps)


@pytest.mark.parametrize("name", list(MODULES)[:2])
def test_the_mixing_modules_take_a_larger_teacher_vocabulary(name, device):
    inputs = {**make(device), **to(linear_inputs((9,), 24, 333, "teacher_"), device, torch.float32)}
    assert_right(*MODULES[name][:2], inputs)


@pytest.mark.parametrize("name", list(MODULES)[:2])
def test_the_mixing_modules_compile_and_agree_with_liger_kernel(name, device):
    from liger_kernel import chunked_loss

    def calling(module):
        return lambda bias, teacher_bias, **rest: module(*rest.values(), bias, teacher_bias)

    options = {"weight_hard_loss": 0.2, "beta": 0.3, "temperature": 2.0, "compiled": False}
    ours = torch.compile(getattr(nn, name)(**options), fullgraph=True, backend="aot_eager")
    inputs = make(device)
    torch.testing.assert_close(
        *(run(calling(m), inputs) for m in (ours, getattr(chunked_loss, name)(**options)))
    )
