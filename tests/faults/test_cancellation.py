"""Every op over a softmax where its textbook gradient cancels: a dominant class, a close teacher, a tiny β.

Eager PyTorch loses these digits too, so the bound is not its error. It is 1e-4 of the row's largest entry.
The heads get the identity as `x`, so that no GEMM rounds a logit and `dweight` holds the logits' gradient.
"""

from functools import partial

import pytest
import torch

from liger import functional, nn
from support import formulas
from support.compare import in_float64, run
from support.table import OPS, every_dtype

TOKENS = 4


def pair(name, **options):
    return [partial(getattr(home, name), **options) for home in (functional, formulas)]


def through_head(logits, side=""):
    return {f"{side}x": torch.eye(TOKENS).to(logits), f"{side}weight": logits.T.contiguous()}


def distilled(student, teacher, target):
    return {**through_head(student), **through_head(teacher, "teacher_")}


def labelled(student, teacher, target):
    return {**through_head(student), "target": target}


def given_probabilities(x, weight, teacher_p):
    return nn.LigerFusedLinearKLDivLoss(reduction="sum", eps=0.0)(x, weight, teacher_p)


def given_probabilities_formula(x, weight, teacher_p):
    return formulas.kl_div((x @ weight.T).log_softmax(-1), teacher_p, reduction="sum")


def statistic(name):
    return [lambda f=f, **inputs: getattr(f(**inputs), name) for f in pair("token_stats", stats=(name,))]


def likeliest(student):
    return student.topk(3).indices.flip(1)


def with_top_k(student, teacher, target):
    ids = likeliest(teacher)
    return {**through_head(student), "ids": ids, "teacher_logp": teacher.log_softmax(-1).gather(1, ids)}


def with_labels(x, weight, teacher_x, teacher_weight, target):
    return nn.LigerFusedLinearJSDLoss()(x, weight, teacher_x, teacher_weight, target)


def with_labels_formula(target, **inputs):
    hard = formulas.linear_cross_entropy(inputs["x"], inputs["weight"], target)
    return (hard + formulas.linear_jsd(**inputs)) / 2


#: Ours, the formula, and their inputs from the student's logits, the teacher's and the labels.
DIVERGENCES = {
    "forward_kl": (*pair("linear_kl_div", reduction="none"), distilled),
    "reverse_kl": (*pair("linear_kl_div", reduction="none", reverse=True), distilled),
    "jsd": (*pair("linear_jsd", reduction="none", temperature=0.9, beta=0.3), distilled),
}
OVER_A_SOFTMAX = {
    **DIVERGENCES,
    "jsd_with_labels": (
        with_labels,
        with_labels_formula,
        lambda s, t, y: {**distilled(s, t, y), "target": y},
    ),
    "kl_from_probabilities": (
        given_probabilities,
        given_probabilities_formula,
        lambda s, t, y: {**through_head(s), "teacher_p": t.softmax(-1)},
    ),
    "softmax": (*pair("softmax"), lambda s, t, y: {"x": s}),
    "cross_entropy": (*pair("cross_entropy"), lambda s, t, y: {"logits": s, "target": y}),
    "cross_entropy_tvd": (
        *pair("cross_entropy_tvd"),
        lambda s, t, y: {"logits": s, "teacher_logits": t, "target": y},
    ),
    "head": (*pair("linear_cross_entropy"), labelled),
    "log_probs_at": (
        *[lambda f=f, **inputs: f(**inputs)[:, -1] for f in pair("log_probs_at")],
        lambda s, t, y: {**through_head(s), "ids": likeliest(s)},
    ),
    "top_k": (*pair("linear_topk_kl_div"), with_top_k),
    "top_k_with_tail": (*pair("linear_topk_kl_div", tail=True), with_top_k),
    "top_k_renormalized": (*pair("linear_topk_kl_div", renormalize=True), with_top_k),
    "logp": (*statistic("logp"), labelled),
    "entropy": (*statistic("entropy"), labelled),
}


def assert_precise(case, student, teacher, target=None, bound=1e-4):
    """Returns our results and float64's."""
    ours, formula, make = case
    inputs = make(student, teacher, target)
    results, truth = run(ours, inputs), run(formula, in_float64(inputs))
    name = next(name for name in ("dweight", "dlogits", "dx", "dlog_student") if name in truth)
    found, expected = (each[name].T if name == "dweight" else each[name] for each in (results, truth))
    errors = (found - expected).abs().amax(1) / expected.abs().amax(1)
    assert errors.max() < bound, errors
    return results, truth


def dominated(device, width, lead):
    """Two sides' logits and the labels. The student's dominant class is the teacher's in the first two rows,
    and the label in the even ones. In the last row the teacher has none.
    """
    student, teacher = torch.randn(2, TOKENS, width, device=device)
    rows, classes = torch.arange(TOKENS), torch.tensor([width - 1, 0, 5, 9])
    student[rows, classes] = student.amax(1) + lead
    teacher[rows[:3], [width - 1, 0, 6]] = teacher.amax(1)[:3] + lead - 1
    return student, teacher, (classes + rows % 2).to(device)


@pytest.mark.parametrize("op", OVER_A_SOFTMAX.values(), ids=OVER_A_SOFTMAX)
@pytest.mark.parametrize(("lead", "width"), [(12, 40), (17, 40), (17, 8300)])
@pytest.mark.every_case
def test_one_logit_far_above_the_rest(op, lead, width, device):
    assert_precise(op, *dominated(device, width, lead))


@pytest.mark.parametrize("op", DIVERGENCES.values(), ids=DIVERGENCES)
@pytest.mark.parametrize(("lead", "width"), [(0, 40), (12, 40), (0, 8300)])
@pytest.mark.every_case
def test_a_student_within_1e_4_of_its_teacher(op, lead, width, device):
    student = dominated(device, width, lead)[0]
    results, truth = assert_precise(op, student, student + 1e-4 * torch.randn_like(student))
    assert (results["output 0"] >= 0).all()
    torch.testing.assert_close(results["output 0"].double(), truth["output 0"], rtol=1e-2, atol=1e-15)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@every_dtype
@pytest.mark.every_case
def test_no_divergence_is_negative(beta, dtype, device):
    x, weight = torch.randn(12, 16), torch.randn(40, 16)
    shaken = weight * (1 + torch.finfo(dtype).eps * torch.randn_like(weight))
    heads = [t.to(device, dtype) for t in (1e-2 * x, weight, 1e-2 * x, shaken)]
    assert (functional.linear_jsd(*heads, beta=beta, reduction="none") >= 0).all()


@every_dtype
@pytest.mark.every_case
def test_no_term_of_a_jsd_is_negative(dtype, device):
    student = -1e-2 * torch.rand(4, 200)
    sides = (t.to(device, dtype) for t in (student, student + 1e-4 * torch.randn_like(student)))
    assert (functional.jsd(*sides, reduction="none") >= 0).all()


@pytest.mark.parametrize("name", ["jsd", "linear_jsd"])
@pytest.mark.parametrize("beta", [1e-6, 1 - 1e-6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.every_case
def test_a_jsd_whose_beta_is_near_an_end(name, beta, dtype, device):
    def as_distributions(student, teacher, target):
        return {"log_student": student.log_softmax(-1), "log_teacher": teacher.log_softmax(-1)}

    case = (*pair(name, beta=beta), as_distributions if name == "jsd" else distilled)
    sides = (2 * torch.randn(2, TOKENS, 300)).to(device, dtype)
    results, truth = assert_precise(case, *sides, bound=1e-5 if dtype == torch.float32 else 2**-7)
    torch.testing.assert_close(results["output 0"].double(), truth["output 0"], rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "name",
    ["head", "head_smoothed", "head_adapted", "token_stats", "log_probs_at", "linear_kl_div", "topk_kl_div"],
)
def test_a_bias_in_fp32_keeps_the_digits_that_bf16_lacks(name, device):
    op = OPS[name]._replace(options={**OPS[name].options, "softcap": None})
    inputs = op.inputs(device)
    inputs["bias"] = inputs["bias"].float() + 300
    found, truth = run(op.ours, inputs), run(op.formula, in_float64(inputs))
    assert found["dbias"].dtype == torch.float32
    for gradient in ("dx", "dweight", "dbias"):
        assert (found[gradient] - truth[gradient]).norm() < 0.03 * truth[gradient].norm(), gradient


@pytest.mark.parametrize("op", ["softmax", "cross_entropy_tvd", "kl_head"])
def test_one_logit_far_above_the_rest_in_bf16(op, device):
    """Up to the rounding of the gradient, as in liger-kernel."""
    noise, target = torch.randn(2, TOKENS, 64, device=device), torch.arange(TOKENS, device=device)
    lead = torch.tensor([[8.0], [12.0], [20.0], [28.0]], device=device) * torch.eye(TOKENS, 64, device=device)
    student, teacher = (noise[0] + lead).bfloat16(), (noise[1] + 1.1 * lead).double().softmax(-1).float()
    upstream, eye = noise[1].bfloat16(), torch.eye(64, device=device, dtype=torch.bfloat16)
    ours, formula = {
        "softmax": (lambda z: functional.softmax(z) * upstream, lambda z: z.softmax(-1) * upstream),
        "cross_entropy_tvd": (
            lambda z: functional.cross_entropy_tvd(z, upstream, target)[0],
            lambda z: torch.nn.functional.cross_entropy(z, target, reduction="none"),
        ),
        "kl_head": (
            lambda z: given_probabilities(z, eye, teacher),
            lambda z: given_probabilities_formula(z, eye.double(), teacher.double()),
        ),
    }[op]
    z, wide = student.clone().requires_grad_(), student.double().requires_grad_()
    found, expected = ours(z), formula(wide)
    (found.sum() + expected.sum()).backward()
    largest = wide.grad.abs().amax(-1, keepdim=True)
    torch.testing.assert_close(z.grad / largest, wide.grad / largest, rtol=0, atol=0.02)
    if op == "cross_entropy_tvd":
        torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=0)
