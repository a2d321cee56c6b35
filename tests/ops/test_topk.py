"""`log_probs_at` and `linear_topk_kl_div`."""

import math
from functools import partial

import pytest
import torch

from liger import functional
from liger.functional import linear_topk_kl_div, log_probs_at
from support import formulas
from support.budget import LiveLogits, budget
from support.compare import assert_identical, assert_right, run
from support.heads import both_routes, spike, with_logits
from support.table import OPS, ids_inputs, to, topk_inputs, with_low_rank

RESTS = {"plain": {}, "renormalize": {"renormalize": True}, "tail": {"tail": True}}
every_rest = pytest.mark.parametrize("rest", RESTS.values(), ids=RESTS)
both_functions = pytest.mark.parametrize("op", [OPS["log_probs_at"], OPS["topk_kl_div"]], ids=["at", "kl"])


def make(device, dtype=torch.float32, tokens=9, vocabulary=300):
    return to(topk_inputs((tokens,), 32, vocabulary), device, dtype)


def check(inputs, function="linear_topk_kl_div", **options):
    ours, formula = (partial(getattr(home, function), **options) for home in (functional, formulas))
    return assert_right(ours, formula, inputs, factors={"dweight": 2.5})


@every_rest
@both_routes
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum", "none"])
@pytest.mark.parametrize("skip", [False, True], ids=["dense", "skipping"])
def test_each_option_in_several_chunks(rest, reduction, skip, dtype, device):
    inputs = make(device, dtype)
    transform = {"logit_scale": -0.6, "softcap": 3.0, "temperature": 1.3}
    check(
        inputs, **rest, **transform, reduction=reduction, skip_ignored=skip, scratch_bytes=budget(inputs, 5)
    )


def test_the_default_is_the_sum_over_log_probs_at(device):
    inputs = make(device)
    del inputs["labels"]

    def by_hand(teacher_logp, ids, **head):
        terms = teacher_logp.exp() * (teacher_logp - log_probs_at(ids=ids, **head))
        return terms.masked_fill(ids == -100, 0).sum() / (ids != -100).any(1).sum()

    torch.testing.assert_close(run(linear_topk_kl_div, inputs), run(by_hand, inputs))


@every_rest
def test_with_every_class_it_is_the_whole_divergence(rest, device):
    x, weight, bias = list(make(device, vocabulary=40).values())[:3]
    teacher = torch.randn_like(weight) / 3
    teacher_logp, ids = (x @ teacher.T).log_softmax(1).topk(40)
    inputs = {"x": x, "weight": weight, "bias": bias}
    torch.testing.assert_close(
        run(partial(linear_topk_kl_div, ids=ids, teacher_logp=teacher_logp, **rest), inputs),
        run(partial(formulas.linear_kl_div, teacher_x=x, teacher_weight=teacher), inputs),
    )


@pytest.mark.parametrize("rest", ["renormalize", "tail"])
def test_under_an_option_a_repeated_id_counts_once(rest, device):
    inputs, function = make(device), partial(linear_topk_kl_div, **RESTS[rest])
    once = {**inputs, "ids": inputs["ids"].clone()}
    once["ids"][:, 3] = torch.where(once["ids"][:, 1] == once["ids"][:, 3], -100, once["ids"][:, 3])
    torch.testing.assert_close(run(function, inputs), run(function, once))


@both_routes
@pytest.mark.parametrize("lead", [25.0, 200.0, 1e4])
def test_a_tail_that_is_tiny_under_the_student(lead, dtype, device):
    """As one minus the others it would be 0, and the loss infinite."""
    bias = spike(lead)
    bias[5] = lead
    inputs = with_logits(bias, [0, 0], device, dtype)
    del inputs["target"]
    inputs["ids"] = torch.tensor([[299, 5, -100], [5, 7, 299]], device=device)
    inputs["teacher_logp"] = torch.tensor([[0.5, 0.3, 0.1]] * 2, device=device).log().to(dtype)
    assert check(inputs, tail=True)["output 0"] > lead / 10


@every_rest
@both_routes
def test_padding_and_ignored_tokens_may_hold_anything(rest, dtype, device):
    inputs, function = make(device, dtype), partial(linear_topk_kl_div, **rest)
    clean = run(function, inputs)
    ignored = (inputs["labels"] == -100) | (inputs["ids"] == -100).all(1)
    inputs["teacher_logp"][(inputs["ids"] == -100) | ignored[:, None]] = math.nan
    inputs["x"][ignored] = math.nan
    inputs["ids"][inputs["labels"] == -100] = 12345
    assert not clean["dx"][ignored].any()
    assert_identical(run(function, inputs), clean)


@every_rest
def test_a_probability_of_0_and_a_teacher_whose_sum_rounds_above_1(rest, device):
    inputs = make(device)
    inputs["teacher_logp"] = inputs["teacher_logp"].log_softmax(1) + 0.5
    inputs["teacher_logp"][:, 2] = -math.inf
    found = run(partial(linear_topk_kl_div, **rest), inputs)
    inputs["teacher_logp"][:, 2] = -1e4
    torch.testing.assert_close(found, run(partial(formulas.linear_topk_kl_div, **rest), inputs))


@both_functions
def test_nothing_but_padding_gives_zeros(op, device):
    inputs = op.inputs(device)
    inputs["ids"].fill_(-100)
    assert not any(t.any() for t in run(op.ours, inputs).values())


@both_functions
@pytest.mark.parametrize("ignore_index", [0, -1, 300])
def test_another_ignore_index(op, ignore_index, device):
    inputs = op.inputs(device, leading=(9,))
    for name in {"ids", "labels"} & inputs.keys():
        inputs[name] = inputs[name].masked_fill(inputs[name] == -100, ignore_index).int()
    check(inputs, op.function, ignore_index=ignore_index)


@both_functions
@pytest.mark.no_launch
@pytest.mark.parametrize("stray", [300, -1])
@pytest.mark.parametrize("column", [0, 5])
def test_an_id_out_of_range_never_trains(op, stray, column, device):
    inputs = op.inputs(device)
    inputs["ids"][0, 0, column] = stray
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"ids holds {stray}, expected a class from 0 to 299"):
            run(op.ours, inputs)
    else:
        assert all(result.isnan().any() for result in run(op.ours, inputs).values())


@both_functions
@both_routes
def test_with_a_low_rank_term(op, dtype, device):
    def adapted(function):
        return lambda low_x, low_weight, **rest: function(**rest, low_rank=(low_x, low_weight))

    inputs = to(with_low_rank(op.make((9,), 32, 304), 5), device, dtype)
    assert_right(adapted(op.ours), adapted(op.formula), inputs, frozen=["weight"])


def test_a_confident_id_keeps_its_log_probability_in_any_column(device):
    inputs = with_logits(spike(30.0), [0, 0], device, torch.float32)
    del inputs["target"]
    ids = torch.tensor([[299, 4, -100], [3, 299, 299]], device=device)
    found = log_probs_at(**inputs, ids=ids)[ids == 299]
    assert found.tolist() == pytest.approx([-299 * math.exp(-30)] * 3, rel=0.3, abs=0)


@both_functions
def test_the_logits_stay_within_the_budget(op, device):
    inputs = to(op.make((30,), 32, 500), device, torch.bfloat16)
    with LiveLogits(inputs) as logits:
        run(partial(op.ours, scratch_bytes=25_000), inputs)
    assert 25_000 / 5 < logits.peak <= 25_000


@pytest.mark.every_case
def test_the_divergence_computes_the_logits_once(triton_device, launches):
    run(partial(linear_topk_kl_div, tail=True), make(triton_device, torch.bfloat16))
    assert launches["cross_entropy._statistics"] == launches["cross_entropy._gradient"] == 1


@pytest.mark.gpu
@every_rest
def test_a_real_head_with_a_real_teacher(rest):
    inputs = to(ids_inputs((2000,), 1024, 50257), "cuda", torch.bfloat16)
    logits = formulas.logits_of(inputs["x"], inputs["weight"]) + torch.randn(2000, 50257, device="cuda")
    inputs["teacher_logp"], inputs["ids"] = logits.log_softmax(1).topk(64)
    inputs["labels"] = torch.where(torch.rand(2000, device="cuda") < 0.4, -100, 0)
    ours, formula = (partial(f, **rest) for f in (linear_topk_kl_div, formulas.linear_topk_kl_div))
    assert_right(partial(ours, scratch_bytes=budget(inputs, 512)), formula, inputs, factors={"dweight": 2.5})


def test_a_teacher_that_lists_every_class_and_lacks_some_mass_can_give_a_negative_loss(device):
    x, weight = torch.zeros(1, 8, device=device), torch.zeros(2, 8, device=device)
    teacher = torch.tensor([[0, 1]], device=device), torch.full((1, 2), 0.25, device=device).log()
    loss = functional.linear_topk_kl_div(x.requires_grad_(), weight, *teacher, tail=True)
    assert loss.item() == pytest.approx(0.5 * math.log(0.5))
