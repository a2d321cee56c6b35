import itertools
from functools import partial

import pytest
import torch

from liger.core.dispatch import backend
from liger.functional import TokenStats, token_stats
from liger.ops.cross_entropy.reference import Options
from liger.ops.head import chunks
from liger.ops.head.token_stats import op
from support import formulas
from support.budget import LiveLogits
from support.compare import assert_identical, assert_right, in_float64, run, upstream_for
from support.heads import EXTREMES, both_routes, make, on_hopper, spike, with_logits
from support.table import every_dtype, floats_of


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
    fused = launches["gemm._exponentials"] - launches["linear_cross_entropy._finish"]
    assert launches["cross_entropy._statistics"] + fused == passes


@both_routes
def test_a_statistic_that_is_not_asked_for_launches_nothing(dtype, triton_device, launches):
    inputs = make(triton_device, dtype)
    fused = dtype == torch.bfloat16 and on_hopper(triton_device)
    extra = "linear_cross_entropy._moments" if fused else "token_stats._add_up"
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
    if not gradients and chunks.epilogue_for(inputs["weight"], Options()):
        assert logits.peak == 0
    else:
        assert limit / 4 < logits.peak <= limit


@pytest.mark.gpu
@pytest.mark.parametrize("stats", [(), TokenStats._fields], ids=["logp", "all"])
def test_a_real_head_in_eight_chunks(stats):
    inputs = make("cuda", torch.bfloat16, tokens=2000, width=1024, vocabulary=50257)
    check(inputs, stats=stats, scratch_bytes=budget(inputs, 256), temperature=0.8)
