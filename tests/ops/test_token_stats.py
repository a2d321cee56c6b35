import itertools
import math
from functools import partial

import pytest
import torch

from liger.core.dispatch import backend
from liger.functional import TokenStats, token_stats
from liger.ops.cross_entropy.reference import TermOptions
from liger.ops.head import chunks
from liger.ops.head.token_stats import op
from support import formulas
from support.budget import LiveLogits
from support.compare import assert_identical, assert_right, in_float64, run, upstream_for
from support.heads import EXTREMES, both_routes, make, on_hopper, spike, with_logits
from support.table import every_dtype, floats_of, to, with_low_rank


def budget(inputs, tokens):
    weight = inputs["weight"]
    return (
        tokens
        * -(-len(weight) // 64)
        * 64
        * (weight.itemsize + backend("head.token_stats", weight).WORKING_BYTES)
    )


def check(inputs, frozen=(), only=slice(None), **options):
    """`only` picks the statistics that get a gradient."""

    def picked(function):
        return lambda **inputs: floats_of(function)(**inputs, **options)[only]

    formula = picked(formulas.token_stats)
    return assert_right(picked(token_stats), formula, inputs, frozen=frozen, factors={"dweight": 2.5})


@both_routes
@pytest.mark.parametrize("index", range(4), ids=TokenStats._fields[:4])
@pytest.mark.parametrize("frozen", [[], ["weight", "bias"]], ids=["trained", "frozen"])
def test_each_statistic_alone_has_its_gradient(index, frozen, dtype, device):
    check(make(device, dtype), frozen, slice(index, index + 1), logit_scale=-0.6, temperature=1.3)


@both_routes
@pytest.mark.parametrize("chunk", [1, 4])
@pytest.mark.parametrize("stats", [(), TokenStats._fields], ids=["logp", "all"])
def test_any_chunking(chunk, stats, dtype, device):
    inputs = make(device, dtype, tokens=7)
    check(inputs, stats=stats, scratch_bytes=budget(inputs, chunk), softcap=8.0)


@every_dtype
def test_logp_has_the_same_bits_whatever_else_is_asked(dtype, device):
    inputs = make(device, dtype)
    with torch.no_grad():
        alone = token_stats(**inputs, stats=(), temperature=0.8)
    assert alone[1:] == (None,) * 4
    for frozen, stats in itertools.product([[], ["weight", "bias"]], [(), "entropy", TokenStats._fields]):
        function = floats_of(partial(token_stats, stats=stats, temperature=0.8))
        assert_identical(run(function, inputs, frozen)["output 0"], alone.logp)


@both_routes
def test_the_top_1_flag(dtype, device):
    inputs = make(device, dtype, vocabulary=600)
    likeliest = formulas.logits_of(inputs["x"], inputs["weight"], inputs["bias"]).argmax(-1)
    inputs["target"][:2], inputs["target"][-1] = likeliest[:2], likeliest[-1]
    flags = token_stats(**inputs, stats="is_top1").is_top1
    assert_identical(flags, inputs["target"] == likeliest)
    assert flags.sum() == 3


@both_routes
@pytest.mark.parametrize(("bias", "target"), EXTREMES.values(), ids=EXTREMES)
def test_extreme_logits(bias, target, dtype, device):
    """An entropy is the difference of two terms as large as the token's loss, so its error is absolute."""
    inputs = with_logits(bias, target, device, dtype)

    def from_1(function):
        def call(**inputs):
            stats = function(**inputs, stats=("lse", "entropy"))
            return stats.logp, stats.lse, 1 + stats.entropy

        return call

    assert_right(from_1(token_stats), from_1(formulas.token_stats), inputs)
    entropy = token_stats(**inputs).entropy.double()
    assert (entropy >= 0).all()
    torch.testing.assert_close(
        entropy, formulas.token_stats(**in_float64(inputs)).entropy, rtol=1e-2, atol=1e-5
    )


@both_routes
def test_a_confident_token_keeps_its_log_probability(dtype, device):
    inputs = with_logits(spike(30.0), [299] * 2, device, dtype)
    logp = token_stats(**inputs).logp
    assert logp.tolist() == pytest.approx([-299 * torch.e**-30] * 2, rel=0.3, abs=0)


@every_dtype
def test_an_ignored_token_gives_zeros_even_with_nan(dtype, device):
    inputs, function = make(device, dtype), floats_of(token_stats)
    clean, ignored = run(function, inputs), inputs["target"] == -100
    assert not any(clean[name][ignored].any() for name in clean if name.startswith(("output", "dx")))
    inputs["x"][ignored] = float("nan")

    def upstream(outputs):
        return [g.masked_fill(ignored, float("nan")) for g in upstream_for(outputs)]

    assert_identical(run(function, inputs, upstream=upstream), clean)


@both_routes
@pytest.mark.no_launch
@pytest.mark.parametrize("label", [300, -1])
def test_a_label_out_of_range_never_trains(label, dtype, device):
    inputs, function = make(device, dtype), floats_of(partial(token_stats, stats=()))
    inputs["target"][3] = label
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"target holds {label}, expected a class from 0 to 299"):
            run(function, inputs)
    else:
        assert all(result.isnan().any() for result in run(function, inputs).values())


@both_routes
def test_the_scores_of_other_classes(dtype, device):
    """With padding, a class that repeats, and the label among them."""
    inputs = make(device, dtype)
    ids = torch.randint(300, (9, 5), device=device)
    ids[:, 0], ids[:, 2], ids[::2, 4] = inputs["target"].clamp(min=0), ids[:, 1], -1
    options = {"softcap": 8.0, "temperature": 0.9, "scratch_bytes": budget(inputs, 4)}

    def ours(**inputs):
        stats, scores = op.evaluate(
            **inputs, stats=["entropy"], differentiable=True, score_ids=ids, **options
        )
        return stats.logp, stats.entropy, scores

    def formula(target, **inputs):
        stats = formulas.token_stats(**inputs, target=target, **options)
        columns = torch.where((target[:, None] < 0) | (ids < 0), -100, ids).unbind(1)
        scores = [formulas.token_stats(**inputs, target=column, **options).logp for column in columns]
        return stats.logp, stats.entropy, torch.stack(scores, 1)

    assert_right(ours, formula, inputs, factors={"dweight": 2.5})


@pytest.mark.parametrize(
    "stats", [["entropy"], ["mean_logit", "is_top1"], ["lse", "mean_logit"]], ids="+".join
)
@pytest.mark.parametrize("differentiable", [True, False])
def test_the_compiler_keeps_each_gradient_among_absent_statistics(stats, differentiable, reference_device):
    inputs, ids = make(reference_device, torch.float32), torch.randint(300, (9, 3))

    def ours(**inputs):
        found, scores = op.evaluate(**inputs, stats=stats, differentiable=differentiable, score_ids=ids)
        return [y for y in (*found[:4], scores) if y is not None]

    assert_identical(run(torch.compile(ours, backend="aot_eager", fullgraph=True), inputs), run(ours, inputs))


@both_routes
@pytest.mark.parametrize(
    ("frozen", "chunk", "stats", "passes"),
    [([], 9, (), 1), ([], 5, (), 4), (["weight", "bias"], 5, (), 2), ([], 9, "entropy", 2)],
    ids=["kept", "over budget", "frozen head", "entropy"],
)
def test_logits_are_computed_again_only_when_they_must_be(
    frozen, chunk, stats, passes, dtype, triton_device, launches
):
    inputs = make(triton_device, dtype)
    run(floats_of(partial(token_stats, stats=stats, scratch_bytes=budget(inputs, chunk))), inputs, frozen)
    # A pass that finds the statistics launches the fused GEMM twice; one that knows them, once.
    fused = launches["gemm._logits_gemm"] - launches["linear_cross_entropy._finish"]
    assert launches["cross_entropy._statistics"] + fused == passes


#: Losses of a head that was told to expect the first.
LOSSES = {
    "uniform": lambda s: s.logp.sum() / -7,
    "zero": lambda s: 0 * s.logp.sum(),
    "weighted": lambda s: s.logp @ torch.linspace(-1, 2, len(s.logp)).to(s.logp),
    "the last differs": lambda s: s.logp.sum() + s.logp[-1],
    "the first is masked": lambda s: s.logp[1:].sum(),
    "with the entropy": lambda s: s.logp.sum() + s.entropy.sum(),
    "the entropy alone": lambda s: s.entropy.sum(),
}


def expecting_a_uniform_gradient(loss, inputs, chunk, **options):
    """Ours and the formula."""
    options = {"stats": ("entropy", "is_top1"), "scratch_bytes": budget(inputs, chunk), **options}

    def ours(low_x=None, low_weight=None, **inputs):
        low_rank = None if low_x is None else (low_x, low_weight)
        return loss(op.evaluate(**inputs, low_rank=low_rank, differentiable=True, uniform=True, **options)[0])

    formula = formulas.adapted_token_stats if "low_x" in inputs else formulas.token_stats
    return ours, lambda **inputs: loss(formula(**inputs, **options))


@both_routes
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("chunk", [1, 5, 9], ids=["summed in fp32", "two chunks", "one chunk"])
def test_any_loss_is_right_where_a_uniform_one_was_expected(loss, chunk, dtype, device):
    inputs = make(device, dtype)
    functions = expecting_a_uniform_gradient(loss, inputs, chunk, skip_ignored=chunk == 5)
    assert_right(*functions, inputs, factors={"dweight": 2.5})


@pytest.mark.parametrize("loss", ["uniform", "weighted"])
def test_a_uniform_loss_with_a_low_rank_term_and_a_second_backward(loss, device):
    inputs = to(with_low_rank(make("cpu", torch.float32, vocabulary=304)), device, torch.bfloat16)
    ours, formula = expecting_a_uniform_gradient(LOSSES[loss], inputs, 5)
    expected = list(assert_right(ours, formula, inputs, factors={"dweight": 2.5}).values())[1:]
    leaves = [t.requires_grad_() for t in inputs.values() if t.is_floating_point()]
    value = ours(**inputs)
    for _ in range(2):
        assert_identical(list(torch.autograd.grad(value, leaves, retain_graph=True)), expected)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_incoming_gradient_that_is_not_finite_comes_out(value, reference_device):
    inputs = make(reference_device, torch.float32)
    weights = torch.ones(9).index_fill(0, torch.tensor([4]), value)
    ours, _ = expecting_a_uniform_gradient(lambda s: s.logp @ weights, inputs, 5)
    assert not run(ours, inputs)["dweight"].isfinite().any()


@both_routes
@pytest.mark.every_case
@pytest.mark.parametrize(("loss", "again"), [("uniform", 0), ("weighted", 7)])
def test_backward_multiplies_no_token_if_the_gradient_is_uniform(
    loss, again, dtype, triton_device, launches, monkeypatch
):
    inputs, multiplied, stock = make(triton_device, dtype), [], chunks.run

    def counted(head, needs, schedule, *rest):
        multiplied.append((len(head.x) if schedule.used is None else int(schedule.used.sum()), *needs[:2]))
        return stock(head, needs, schedule, *rest)

    monkeypatch.setattr(chunks, "run", counted)
    run(expecting_a_uniform_gradient(LOSSES[loss], inputs, 5, skip_ignored=False)[0], inputs)
    assert multiplied == [(9, True, True), (again, False, True)]
    assert launches["gemm._grouped_outer"]


@both_routes
def test_a_statistic_that_is_not_asked_for_launches_nothing(dtype, triton_device, launches):
    inputs = make(triton_device, dtype)
    fused = dtype == torch.bfloat16 and on_hopper(triton_device)
    extra = "linear_cross_entropy._moments" if fused else "token_stats._moment_sums"
    token_stats(**inputs, stats=())
    plain = set(launches)
    token_stats(**inputs)
    assert set(launches) - plain == {extra}


@both_routes
@pytest.mark.parametrize("gradients", [True, False], ids=["trained", "without gradients"])
@pytest.mark.parametrize("one_chunk", [False, True])
def test_the_logits_stay_within_the_budget(gradients, one_chunk, dtype, device):
    inputs = make(device, dtype, tokens=30, vocabulary=500)
    limit = budget(inputs, 30) if one_chunk else 25_000
    function = floats_of(partial(token_stats, scratch_bytes=limit, softcap=5.0))
    with LiveLogits(inputs) as logits:
        run(function, inputs, () if gradients else inputs)
    if not gradients and chunks.epilogue_for(inputs["weight"], TermOptions()):
        assert logits.peak == 0
    else:
        assert limit / 4 < logits.peak <= limit


@pytest.mark.gpu
@pytest.mark.parametrize("loss", ["uniform", "weighted"])
def test_a_real_head_that_expects_a_uniform_gradient(loss):
    inputs = make("cuda", torch.bfloat16, tokens=2000, width=1088, vocabulary=50257)
    functions = expecting_a_uniform_gradient(LOSSES[loss], inputs, 512, skip_ignored=False)
    assert_right(*functions, inputs, factors={"dweight": 2.5})


@pytest.mark.gpu
@pytest.mark.parametrize("stats", [(), TokenStats._fields], ids=["logp", "all"])
def test_a_real_head_in_eight_chunks(stats):
    inputs = make("cuda", torch.bfloat16, tokens=2000, width=1024, vocabulary=50257)
    check(inputs, stats=stats, scratch_bytes=budget(inputs, 256), temperature=0.8)
