import itertools
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from liger.functional import cross_entropy, linear_cross_entropy
from liger.ops.head import arguments, chunks
from liger.ops.head.linear_cross_entropy.op import CrossEntropySettings, evaluate
from support import formulas
from support.budget import LiveLogits, budget
from support.compare import assert_identical, assert_right, run
from support.heads import EXTREMES, both_routes, make, on_hopper, spike, with_logits
from support.sampling import cases
from support.table import every_dtype, logits_inputs, to


def on_logits(x, weight, target, bias=None, scratch_bytes=None, **options):
    return cross_entropy(F.linear(x, weight, bias), target, **options)


both_ops = pytest.mark.parametrize("op", [linear_cross_entropy, on_logits], ids=["fused", "on_logits"])


def check(inputs, factors=None, op=linear_cross_entropy, **options):
    ours, formula = (partial(f, **options) for f in (op, formulas.linear_cross_entropy))
    return assert_right(ours, formula, inputs, factors=factors)


@every_dtype
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_route_taken(dtype, smoothing, triton_device, launches):
    check(make(triton_device, dtype), label_smoothing=smoothing)
    fused = dtype == torch.bfloat16 and not smoothing and on_hopper(triton_device)
    assert ("gemm._logits_gemm" in launches) == fused
    assert ("cross_entropy._statistics" in launches) != fused


OPTIONS = {
    "class_weight": None,
    "token_weight": None,
    "label_smoothing": 0.2,
    "z_loss": 0.05,
    "softcap": 3.0,
    "logit_scale": -0.6,
    "reduction": "none",
}


@both_routes
@pytest.mark.parametrize("names", [*itertools.combinations(OPTIONS, 2), tuple(OPTIONS)[:-1]], ids="+".join)
@both_ops
def test_options_together(op, names, dtype, device):
    inputs = make(device, dtype, tokens=6)
    tensors = {"class_weight": torch.rand(300) + 0.1, "token_weight": torch.randn(6)}
    inputs.update({name: tensors[name].to(device) for name in names if name in tensors})
    check(
        inputs,
        op=op,
        scratch_bytes=budget(inputs, 4),
        **{name: OPTIONS[name] for name in names if name not in tensors},
    )


@both_routes
@pytest.mark.parametrize(
    "options", [{"reduction": "sum"}, {"label_smoothing": 1.0}, {"softcap": 500.0}], ids=str
)
def test_options_alone_and_no_bias(options, dtype, device):
    inputs = make(device, dtype)
    del inputs["bias"]
    check(inputs, **options)


@both_routes
@pytest.mark.parametrize("vocabulary", [2, 7, 256, 50257, pytest.param(262144, marks=pytest.mark.gpu)])
def test_any_vocabulary(vocabulary, dtype, device):
    inputs = make(device, dtype, tokens=2, width=16, vocabulary=vocabulary)
    inputs["target"].fill_(vocabulary - 1)
    check(inputs, softcap=20.0)


@every_dtype
@pytest.mark.parametrize("chunk", [1, 2, 4, 16])
@pytest.mark.parametrize("accum_dtype", [None, torch.float32], ids=["default", "fp32"])
def test_any_chunking(chunk, accum_dtype, dtype, device):
    inputs = make(device, dtype, tokens=13)
    check(inputs, {"dweight": 2.5}, scratch_bytes=budget(inputs, chunk), accum_dtype=accum_dtype)


def test_many_chunks_do_not_pile_up_rounding_errors(reference_device):
    inputs = make(reference_device, torch.bfloat16, tokens=400, vocabulary=20)
    ours = run(partial(linear_cross_entropy, scratch_bytes=budget(inputs, 1)), inputs)["dweight"]
    whole = run(linear_cross_entropy, inputs)["dweight"]
    assert (ours - whole).float().norm() < 2**-7 * whole.float().norm()  # in bf16 it would be 2⁻⁵


def test_more_row_blocks_than_a_group_of_tiles(triton_device, monkeypatch):
    from liger.ops.gemm import logits_kernel as fused

    t = fused.GemmTiling(128, 256, 64, 128, 8, 3, group_m=16)
    if triton_device.type == "cpu":  # the same walk over tiles, at a size that the interpreter bears
        t = t._replace(m=16, group_m=2)
    monkeypatch.setattr(fused, "_tiling", lambda *_: t)
    inputs = make(triton_device, torch.bfloat16, tokens=t.m * t.group_m + 5, width=136)
    check(inputs, skip_ignored=False)


MASKS = {
    "none": [],
    "the first chunk": [0, 1, 2, 3],
    "only the last": [8],
    "all but the last": list(range(8)),
    "another mask in each chunk": [0, 5, 6],
}


@every_dtype
@pytest.mark.parametrize("ignored", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("ignore_index", [-100, 0])
def test_ignored_tokens_even_with_nan(ignored, ignore_index, dtype, device):
    inputs = {**make(device, dtype), "token_weight": torch.rand(9, device=device)}
    inputs["target"] = torch.randint(1, 300, (9,), device=device)
    inputs["target"][ignored] = ignore_index
    options = {"ignore_index": ignore_index, "scratch_bytes": budget(inputs, 4), "z_loss": 0.01}
    clean = check(inputs, **options)
    assert not clean["dx"][ignored].any()
    inputs["x"][ignored] = inputs["token_weight"][ignored] = float("nan")
    assert_identical(run(partial(linear_cross_entropy, **options), inputs), clean)


@every_dtype
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@both_ops
def test_all_tokens_ignored_gives_zeros(op, reduction, dtype, device):
    inputs = {**make(device, dtype), "class_weight": torch.rand(300, device=device)}
    inputs["target"].fill_(-100)
    for result in run(partial(op, reduction=reduction), inputs).values():
        assert_identical(result, torch.zeros_like(result))


@pytest.mark.parametrize("form", [torch.Tensor.int, torch.Tensor.cpu], ids=["int32", "on the CPU"])
def test_labels_in_another_form(form, device):
    inputs = make(device, torch.bfloat16)
    changed = {**inputs, "target": form(inputs["target"])}
    assert_identical(run(linear_cross_entropy, changed), run(linear_cross_entropy, inputs))


@every_dtype
@pytest.mark.no_launch
@pytest.mark.parametrize("label", [300, -1, 2**40])
@both_ops
def test_a_label_out_of_range_never_trains(op, label, dtype, device):
    inputs = {**make(device, dtype), "class_weight": torch.rand(300, device=device)}
    inputs["target"][3] = label
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"target holds {label}, expected a class from 0 to 299"):
            run(op, inputs)
    else:
        assert all(result.isnan().any() for result in run(op, inputs).values())


@every_dtype
@pytest.mark.parametrize(("bias", "target"), EXTREMES.values(), ids=EXTREMES)
@both_ops
def test_extreme_logits(op, bias, target, dtype, device):
    check(with_logits(bias, target, device, dtype), op=op)


@every_dtype
def test_a_confident_token_keeps_its_gradient(dtype, device):
    inputs = with_logits(spike(12.6), [299] * 4, device, dtype)
    results = check(inputs)
    assert results["output 0"].item() == pytest.approx(0.001, rel=0.2)
    assert results["dbias"][-1].item() == pytest.approx(-results["output 0"].item(), rel=0.02)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_fp16_gradients_are_not_flushed_before_the_loss_scale(reduction, device, launches):
    tokens = 8192 if device.type == "cuda" else 8
    inputs = make(device, torch.float16, tokens=tokens, vocabulary=2000)
    shrink = tokens / 8192 if reduction == "mean" else 1 / 8192
    inputs["token_weight"] = torch.full((tokens,), shrink, device=device)
    ours, formula = (
        partial(f, reduction=reduction) for f in (linear_cross_entropy, formulas.linear_cross_entropy)
    )
    assert_right(
        ours, formula, inputs, frozen=["token_weight"], upstream=lambda ys: [torch.full_like(ys[0], 65536)]
    )


@both_routes
def test_a_weight_tied_to_the_embedding(dtype, device):
    def tied(loss):
        return lambda weight, target, **_: loss(weight[target.clamp(min=0).flip(0)], weight, target)

    inputs = {name: t for name, t in make(device, dtype).items() if name in ("weight", "target")}
    assert_right(tied(linear_cross_entropy), tied(formulas.linear_cross_entropy), inputs)


@every_dtype
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "label_smoothing": 0.1}], ids=["plain", "options"])
def test_the_logits_stay_within_the_budget(options, dtype, device):
    inputs = make(device, dtype, tokens=30, vocabulary=500)
    with LiveLogits(inputs) as logits:
        run(partial(linear_cross_entropy, scratch_bytes=25_000, **options), inputs)
    assert 8_000 < logits.peak <= 25_000


@pytest.mark.parametrize(
    ("reduction", "frozen", "passes"), [("mean", [], 1), ("none", ["weight", "bias"], 1), ("none", [], 2)]
)
def test_logits_are_computed_again_only_when_they_must_be(reduction, frozen, passes, triton_device, launches):
    run(partial(linear_cross_entropy, reduction=reduction), make(triton_device, torch.float32), frozen)
    assert launches["cross_entropy._statistics"] == passes


def test_nan_in_the_logits_of_an_ignored_token(device):
    inputs = to(logits_inputs((9,), 50), device, torch.bfloat16)
    clean = run(cross_entropy, inputs)
    inputs["logits"][inputs["target"] == -100] = float("nan")
    assert_identical(run(cross_entropy, inputs), clean)


def test_smoothing_with_a_large_common_offset(device):
    inputs = to(logits_inputs((4,), 5003), device, torch.float32)
    inputs["logits"] += 1e4
    ours, formula = (
        partial(f, label_smoothing=0.1, reduction="none") for f in (cross_entropy, formulas.cross_entropy)
    )
    assert_right(ours, formula, inputs)


@both_routes
def test_a_row_masked_with_the_lowest_number(dtype, device):
    logits = torch.full((2, 9), torch.finfo(dtype).min, dtype=dtype, device=device)
    results = run(cross_entropy, {"logits": logits, "target": torch.tensor([1, 2])})
    assert results["output 0"].item() == pytest.approx(math.log(9))
    assert results["dlogits"][0, 0].item() == pytest.approx(1 / 18, rel=1e-2)


def test_shifted_logits_are_not_copied(triton_device):
    from liger.core.kernels.launch import strided_rows

    shifted = torch.ones(2, 5, 8, device=triton_device)[:, :-1]
    assert strided_rows(shifted)[0] is shifted


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"softcap": 30.0}, {"label_smoothing": 0.1}], ids=str)
def test_a_real_head_in_eight_chunks(options):
    inputs = make("cuda", torch.bfloat16, tokens=2000, width=1024, vocabulary=50257)
    check(inputs, {"dweight": 2.5}, scratch_bytes=budget(inputs, 256), **options)


@pytest.mark.gpu
@pytest.mark.usefixtures("alone")
def test_a_chunk_of_more_than_2_to_the_31_logits():
    inputs = make("cuda", torch.bfloat16, tokens=8200, width=64, vocabulary=262144)
    for options in ({}, {"label_smoothing": 0.1}):
        head = partial(linear_cross_entropy, reduction="sum", **options)
        whole, chunked = run(partial(head, scratch_bytes=5 << 30), inputs), run(head, inputs)
        torch.testing.assert_close(whole["output 0"], chunked["output 0"])
        torch.testing.assert_close(whole["dx"], chunked["dx"], rtol=2e-2, atol=2e-2)


SKIPPED = {
    "none": lambda i: i < 0,
    "all": lambda i: i >= 0,
    "a few": lambda i: i % 20 == 0,  # the second chunk is used in part
    "most": lambda i: i % 5 > 1,
    "a prompt": lambda i: i < 150,
    "all but one": lambda i: i != 200,
}


@both_routes
@pytest.mark.parametrize("ignored", cases(SKIPPED, long=("none", "all", "a prompt", "all but one")))
@pytest.mark.parametrize(
    "options", [{}, {"reduction": "none", "accum_dtype": torch.float32}], ids=["mean", "none"]
)
def test_skipping_the_ignored_tokens(ignored, options, dtype, device):
    inputs = make(device, dtype, tokens=290)
    mask = ignored(torch.arange(290, device=device))
    inputs["target"] = inputs["target"].abs().masked_fill(mask, -100)
    inputs["token_weight"] = torch.rand(290, device=device)
    ours = partial(linear_cross_entropy, skip_ignored=True, scratch_bytes=budget(inputs, 256), **options)
    spoiled = {**inputs, "x": inputs["x"].masked_fill(mask[:, None], math.nan)}
    torch.use_deterministic_algorithms(True, warn_only=True)  # what is skipped then holds NaN
    try:
        results = run(ours, spoiled)
    finally:
        torch.use_deterministic_algorithms(False)
    if mask.all():
        assert not any(t.any() for t in results.values())
    else:
        assert_identical(
            results, assert_right(ours, partial(formulas.linear_cross_entropy, **options), inputs)
        )


def test_skipping_leaves_each_tokens_findings_in_its_place(device):
    x, weight, bias, target = make(device, torch.float32).values()
    target[0] = -100
    s = CrossEntropySettings(-100, "none", z_loss=0.05, predict=True)
    found = evaluate(x, weight, target, bias, None, None, s, None, None, skip_ignored=True)
    logits, counted = F.linear(x, weight, bias), target != -100
    torch.testing.assert_close(found.z_losses, counted * 0.05 * logits.logsumexp(-1).square())
    assert_identical(found.predicted, torch.where(counted, logits.argmax(-1), -1))


@pytest.mark.parametrize(
    ("tokens", "expected"), [(4096, 2048), (4100, 2176), (4400, 2048), (2200, 2200), (32800, 2176)]
)
def test_a_few_last_tokens_get_no_chunk_of_their_own(tokens, expected):
    weight = torch.empty(151936, 8, dtype=torch.bfloat16, device="meta")
    assert chunks.tokens_per_chunk(tokens, [weight], 0, arguments.DEFAULT_SCRATCH_BYTES) == expected
