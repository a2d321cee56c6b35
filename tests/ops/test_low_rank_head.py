"""The heads with a low-rank term in their logits."""

from functools import partial

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

from liger import functional
from liger.nn.causal_loss import LigerForCausalLMLoss
from liger.ops.head import chunks
from support import formulas, fused
from support.budget import budget
from support.compare import assert_identical, assert_right, run
from support.heads import both_routes, make
from support.table import floats_of, to, with_low_rank


def adapted(device, dtype, rank=16, **sizes):
    return to(with_low_rank(make("cpu", torch.float32, **sizes), rank), device, dtype)


def check(name, inputs, frozen=(), **options):
    ours, formula = (floats_of(partial(getattr(home, name), **options)) for home in (fused, formulas))
    return assert_right(ours, formula, inputs, frozen=frozen, factors={"dweight": 2.5})


@both_routes
@pytest.mark.parametrize("rank", [1, 5, 16, 32, 72, 300])
@pytest.mark.parametrize("skip", [False, True], ids=["dense", "skipping"])
def test_any_rank_in_several_chunks(rank, skip, dtype, device):
    inputs = adapted(device, dtype, rank, vocabulary=304)
    check("adapted_cross_entropy", inputs, ["weight"], skip_ignored=skip, scratch_bytes=budget(inputs, 5))


@pytest.mark.every_case
def test_a_thin_terms_gradients_read_those_of_the_logits_once(triton_device, launches):
    inputs = adapted(triton_device, torch.bfloat16, 5, vocabulary=304)
    check("adapted_cross_entropy", inputs, ["x", "weight", "bias"], skip_ignored=True)
    assert launches["low_rank._contract"] == 1
    assert not launches["gemm._grouped_outer"]


@pytest.mark.long
def test_a_thin_term_over_a_real_vocabulary(triton_device, launches):
    inputs = adapted(triton_device, torch.bfloat16, vocabulary=65552)
    check("adapted_cross_entropy", inputs, ["x", "weight", "bias"], skip_ignored=True)
    assert launches["low_rank._reduce"] == 1


OPTIONS = {
    "unreduced": {"reduction": "none", "softcap": 5.0, "logit_scale": 0.7},
    "smoothed": {"label_smoothing": 0.1, "z_loss": 0.01, "skip_ignored": True},
    "weighted": {"class_weight": torch.linspace(0.5, 2, 300), "token_weight": torch.linspace(-1, 2, 9)},
}


@both_routes
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize(
    "frozen", [[], ["weight", "bias", "low_weight"], ["x", "weight", "low_x"]], ids=["all", "S", "B"]
)
def test_with_every_option(options, frozen, dtype, device):
    options = {name: v.to(device) if isinstance(v, torch.Tensor) else v for name, v in options.items()}
    check("adapted_cross_entropy", adapted(device, dtype), frozen, **options)


@both_routes
@pytest.mark.parametrize("stats", [(), ("entropy", "lse")], ids=["logp", "entropy"])
@pytest.mark.parametrize("frozen", [["weight"], ["weight", "bias", "low_weight"]], ids=["B", "S"])
def test_token_statistics(stats, frozen, dtype, device):
    inputs = adapted(device, dtype)
    check("adapted_token_stats", inputs, frozen, stats=stats, scratch_bytes=budget(inputs, 5))


def test_a_one_hot_term_replaces_rows_of_the_weight(device):
    """As PEFT's `trainable_token_indices` does."""
    inputs, replaced = make(device, torch.float32), torch.tensor([7, 299, 0], device=device)
    inputs["target"][:2], inputs["rows"] = replaced[:2], torch.randn(3, 32, device=device) / 3

    def ours(x, weight, rows, **rest):
        low_rank = x @ (rows - weight[replaced]).T, torch.nn.functional.one_hot(replaced, 300).T.to(x.dtype)
        return functional.linear_cross_entropy(x, weight, low_rank=low_rank, **rest)

    def formula(x, weight, rows, **rest):
        return formulas.linear_cross_entropy(x, weight.index_copy(0, replaced, rows), **rest)

    assert_right(ours, formula, inputs, frozen=["weight"])


@both_routes
def test_a_nan_in_an_ignored_tokens_term_reaches_nothing(dtype, device):
    inputs = adapted(device, dtype)
    clean = run(fused.adapted_cross_entropy, inputs)
    inputs["low_x"][inputs["target"] == -100] = torch.nan
    assert_identical(run(fused.adapted_cross_entropy, inputs), clean)


def test_a_frozen_weight_gets_no_gradient_and_is_not_copied(reference_device, monkeypatch):
    inputs, seen, stock = adapted(reference_device, torch.bfloat16, 5), [], chunks.gradients_like

    def watched(operands, needs):
        seen.append((operands[1].data_ptr(), needs[1]))
        return stock(operands, needs)

    monkeypatch.setattr(chunks, "gradients_like", watched)
    run(fused.adapted_cross_entropy, inputs, ["weight"])
    assert seen == [(inputs["weight"].data_ptr(), False)]


def test_the_causal_loss_passes_it_on(reference_device):
    x, weight, bias, target, *low_rank = adapted(reference_device, torch.float32).values()
    head = {"hidden_states": x, "lm_head_weight": weight, "lm_head_bias": bias, "low_rank": low_rank}
    assert_identical(
        LigerForCausalLMLoss(None, target, 300, shift_labels=target, **head),
        functional.linear_cross_entropy(x, weight, target, bias=bias, low_rank=low_rank),
    )


MISUSE = [
    (lambda s, b: s, TypeError, "low_rank is a Tensor, expected a pair"),
    (lambda s, b: (s, None), TypeError, r"low_rank\[1\] is a NoneType"),
    (lambda s, b: (s.float(), b), TypeError, r"low_rank\[0\] has dtype torch.float32 but x"),
    (lambda s, b: (s, b.to("meta")), ValueError, r"low_rank\[1\] is on meta"),
    (lambda s, b: (s, b.T), ValueError, r"low_rank\[1\] has shape \(16, 300\), expected \(300, rank\)"),
    (lambda s, b: (s[:, :0], b[:, :0]), ValueError, r"low_rank\[1\] has shape \(300, 0\)"),
    (lambda s, b: (s[:, 1:], b), ValueError, r"low_rank\[0\] has shape \(9, 15\), expected \(9, 16\)"),
]


@pytest.mark.parametrize("function", [functional.linear_cross_entropy, functional.token_stats])
@pytest.mark.parametrize(("spoil", "error", "message"), MISUSE)
def test_a_bad_term_is_named(function, spoil, error, message, reference_device):
    x, weight, _, target, *low_rank = adapted(reference_device, torch.bfloat16).values()
    with pytest.raises(error, match=message):
        function(x, weight, target, low_rank=spoil(*low_rank))


def test_a_vocabulary_parallel_weight_is_refused(mesh):
    x, weight, _, target, *low_rank = adapted("cpu", torch.float32).values()
    with pytest.raises(TypeError, match=r"weight is a DTensor .*Shard.* beside low_rank"):
        functional.linear_cross_entropy(
            x, distribute_tensor(weight, mesh, [Shard(0)]), target, low_rank=low_rank
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "vocabulary"), [(16, 50304), (3, 50304), (16, 50257), (200, 50304)])
@pytest.mark.parametrize("skip", [False, True], ids=["dense", "skipping"])
def test_a_real_head_with_most_tokens_ignored(rank, vocabulary, skip):
    inputs = adapted("cuda", torch.bfloat16, rank, tokens=2000, width=1088, vocabulary=vocabulary)
    inputs["target"][torch.rand(2000) < 0.6] = -100
    check("adapted_cross_entropy", inputs, ["weight"], skip_ignored=skip, scratch_bytes=budget(inputs, 512))
