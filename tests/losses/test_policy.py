"""GRPO and score centering against their papers' formulas, and against liger-kernel's modules."""

from functools import partial

import pytest
import torch

from liger import nn
from support import objectives
from support.compare import assert_identical, in_float64, run
from support.objectives import GRPO_TYPES, inputs_for, through_module
from support.table import to

OPTIONS = {"temperature": 1.1, "epsilon_high": 0.28, "max_completion_length": 7, "beta": 0.3}
LEVELS = [(name, "token") for name in GRPO_TYPES] + [(name, "sequence") for name in GRPO_TYPES[:5]]
every_type = pytest.mark.parametrize(("loss_type", "level"), LEVELS)
both_losses = pytest.mark.parametrize("name", ["grpo", "score_centering"])


def make(name, device="cpu", dtype=torch.float64, **extras):
    return to({**inputs_for(name), **extras}, device, dtype)


def grpo_options(loss_type, level, **changes):
    cap = {"epsilon_high": 1.2} if loss_type == "cispo" else {}
    return {**OPTIONS, **cap, "loss_type": loss_type, "importance_sampling_level": level, **changes}


def assert_formula(name, inputs, **options):
    module = through_module(name, **options, scratch_bytes=3 * 320 * 24)
    ours = run(lambda **inputs: module(**inputs)[0], inputs)
    assert ours["dweight"].any()
    expected = run(partial(getattr(objectives, name), **options), inputs)
    torch.testing.assert_close(ours, expected, rtol=1e-9, atol=1e-11)


@every_type
@pytest.mark.parametrize("engine", [None, (4,), (4, 1), (4, 5)], ids=str)
def test_grpo_in_float64_over_several_chunks(loss_type, level, engine):
    inputs = make("grpo") if engine is None else make("grpo", vllm_is_ratio=0.8 + 0.4 * torch.rand(engine))
    assert_formula("grpo", inputs, **grpo_options(loss_type, level))


@every_type
def test_grpo_with_every_other_option(loss_type, level):
    inputs = {name: t for name, t in make("grpo").items() if not name.startswith("ref_")}
    inputs.update(ref_per_token_logps=inputs["old_per_token_logps"] + 0.1, num_items_in_batch=40)
    if loss_type != "vespo":
        inputs["advantages"] = torch.randn(4, 5).double()
    options = {"delta": 1.3, "use_bias_correction_kl": True, "top_entropy_quantile": 0.4, "softcap": 9.0}
    assert_formula("grpo", inputs, **grpo_options(loss_type, level, **options))


@every_type
def test_liger_kernels_grpo(loss_type, level, triton_device, launches):
    """Where the two agree. It counts padding in luspo's tokens, and in vespo's ratios of the engine."""
    from liger_kernel import chunked_loss

    options = grpo_options(loss_type, level, delta=1.4, use_bias_correction_kl=level == "token")
    inputs = make("grpo", triton_device, torch.float32, vllm_is_ratio=0.8 + 0.4 * torch.rand(4))
    if loss_type == "luspo":
        inputs["attention_mask"].fill_(1)
    peer = through_module("grpo", chunked_loss, **options, compiled=False)
    ours = run(through_module("grpo", **options), inputs)
    assert launches["cross_entropy._statistics"]
    torch.testing.assert_close(ours, run(peer, inputs), rtol=1e-4, atol=1e-5)
    assert ours["output 2"] > 0 or loss_type in ("sapo", "vespo") or level == "sequence"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_on_policy_the_ratio_is_exactly_1(dtype, device):
    from liger.functional import token_stats

    inputs = make("grpo", device, dtype)
    head = {name: inputs[name] for name in ("x", "weight", "target", "bias")}
    old = token_stats(**head, stats=(), temperature=0.7).logp
    grpo = through_module("grpo", temperature=0.7, epsilon_low=0, epsilon_high=0)
    known = {"old_per_token_logps": old, "ref_per_token_logps": old}
    results = run(grpo, {**inputs, **known})
    assert (results["output 1"], results["output 2"]) == (0, 0)  # no KL, and nothing clipped
    assert_identical(run(grpo, {**inputs, **known, "old_per_token_logps": None}), results)
    assert results["dweight"].any()


@pytest.mark.parametrize("loss_type", ["dapo", "cispo", "sapo", "vespo"])
@pytest.mark.parametrize("advantage", [0.0, 1.0])
def test_a_ratio_beyond_fp32(loss_type, advantage):
    inputs, grpo = make("grpo", dtype=torch.float32), through_module("grpo", loss_type=loss_type)
    inputs["old_per_token_logps"][0, 0], inputs["advantages"][0] = -110, advantage
    torch.testing.assert_close(run(grpo, inputs), run(grpo, in_float64(inputs)), check_dtype=False)


@both_losses
def test_a_head_in_another_dtype_is_cast_to_that_of_the_hidden_states(name, device):
    module, narrow = through_module(name), make(name, device, torch.bfloat16)
    wide = {key: t.float() if key.endswith(("weight", "bias")) else t for key, t in narrow.items()}
    torch.testing.assert_close(run(module, wide), run(module, narrow), rtol=0, atol=0, check_dtype=False)


def test_without_a_kl_term_no_reference_is_needed():
    inputs = {name: t for name, t in make("grpo").items() if not name.startswith("ref_")}
    loss, metrics = through_module("grpo", beta=0)(**inputs)
    assert len(metrics) == 1
    assert_identical(through_module("grpo", use_ref_model=False)(**inputs)[0], loss)
    with pytest.raises(ValueError, match="expected ref_input and ref_weight, or ref_per_token_logps"):
        through_module("grpo")(**inputs)


def test_the_entropy_mask_compiles(reference_device):
    grpo, inputs = through_module("grpo", top_entropy_quantile=0.3), make("grpo")
    compiled = torch.compile(grpo, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(run(compiled, inputs), run(grpo, inputs))


def test_a_schedule_may_change_an_option():
    module, inputs = nn.LigerFusedLinearGRPOLoss(use_ref_model=False), make("grpo")
    arguments = [inputs[name] for name in ("x", "weight", "target", "attention_mask", "advantages")]
    module.beta = 0
    assert len(module(*arguments)[1]) == 1


CORRECTIONS = {
    "none": None,
    "truncated": nn.ISCorrection(high=1.2, outside="clamp"),
    "masked": nn.ISCorrection(0.8, 1.3),
    "unbounded": nn.ISCorrection(0.9, outside="clamp"),
    "ppo": nn.ISCorrection(0.8, 1.2, sign="ppo"),
}
every_correction = pytest.mark.parametrize("correction", CORRECTIONS.values(), ids=CORRECTIONS)


@every_correction
@pytest.mark.parametrize("centered", [True, False])
def test_score_centering_in_float64_over_several_chunks(correction, centered):
    inputs = make("score_centering")
    inputs["target"][0] = inputs["sampler_topk_ids"][0, :, 1]
    inputs["sampler_token_logps"][0] = inputs["sampler_topk_logps"][0, :, 1]
    assert_formula("score_centering", inputs, correction=correction, score_center=centered, temperature=1.05)


@every_correction
def test_liger_kernels_score_centering(correction, triton_device, launches):
    from liger_kernel import transformers as home

    inputs = make("score_centering", triton_device, torch.float32, advantages=torch.randn(4, 5))
    inputs["num_items_in_batch"] = 40
    theirs = None if correction is None else home.ISCorrection(*correction)
    ours = run(through_module("score_centering", correction=theirs, temperature=1.05), inputs)
    assert launches["token_stats._moment_sums"]
    peer = through_module("score_centering", home, correction=theirs, temperature=1.05)
    torch.testing.assert_close(ours, run(peer, inputs), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.every_case
def test_score_centering_without_any_of_the_samplers_classes(centered, device):
    """Uncentred, that is plain REINFORCE."""
    inputs = make("score_centering", device, torch.float32)
    inputs.update({name: inputs[name][..., :0] for name in ("sampler_topk_ids", "sampler_topk_logps")})
    ours = run(lambda **given: through_module("score_centering", score_center=centered)(**given)[0], inputs)
    expected = run(partial(objectives.score_centering, score_center=centered), inputs)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


def test_padding_among_the_samplers_classes():
    inputs, module = make("score_centering"), through_module("score_centering")
    padding = {"sampler_topk_ids": -1, "sampler_topk_logps": -torch.inf}
    padded = {name: torch.nn.functional.pad(inputs[name], (0, 2), value=v) for name, v in padding.items()}
    torch.testing.assert_close(run(module, {**inputs, **padded}), run(module, inputs))


@pytest.mark.parametrize(
    ("name", "options"),
    [("score_centering", {}), *(("grpo", grpo_options(*pair, top_entropy_quantile=0.5)) for pair in LEVELS)],
)
@pytest.mark.parametrize("empty", [[1], [0, 1, 2, 3]], ids=["one", "all"])
def test_what_is_masked_reaches_nothing(name, options, empty):
    inputs = make(name, vllm_is_ratio=torch.ones(4, 5)) if name == "grpo" else make(name)
    inputs["attention_mask"][empty] = 0
    module, masked = through_module(name, **options), inputs["attention_mask"] == 0
    clean = run(module, inputs)
    assert not clean["dx"][masked].any()
    assert all(t.isfinite().all() and (len(empty) == 1 or not t.any()) for t in clean.values())
    inputs["advantages"][empty] = torch.nan
    for key, t in inputs.items():
        if t.shape[:2] == masked.shape and key != "attention_mask":
            t[masked] = torch.nan if t.is_floating_point() else 10**6
    assert_identical(run(module, inputs), clean)


@both_losses
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.bfloat16], ids=str)
def test_a_mask_in_any_dtype(name, dtype):
    inputs, module = make(name), through_module(name)
    assert_identical(
        run(module, {**inputs, "attention_mask": inputs["attention_mask"].to(dtype)}), run(module, inputs)
    )


@both_losses
@pytest.mark.no_launch
@pytest.mark.parametrize("leading", [(0, 5), (1, 0)], ids=str)
def test_no_tokens(name, leading, device):
    inputs = to(inputs_for(name, leading), device, torch.bfloat16)
    module = through_module(name, **{"top_entropy_quantile": 0.5} if name == "grpo" else {})
    assert not any(result.any() for result in run(module, inputs).values())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "grpo",
            {"attention_mask": torch.ones(4, 6)},
            r"attention_mask has shape \(4, 6\), expected \(4, 5\)",
        ),
        ("grpo", {"attention_mask": torch.ones(4, 1)}, r"attention_mask has shape \(4, 1\)"),
        ("grpo", {"advantages": torch.ones(5)}, r"advantages has shape \(5,\), expected \(4,\) or"),
        ("grpo", {"vllm_is_ratio": torch.ones(4, 2)}, r"vllm_is_ratio has shape \(4, 2\)"),
        ("grpo", {"old_per_token_logps": torch.ones(4)}, r"old_per_token_logps has shape \(4,\)"),
        ("grpo", {"target": torch.ones(4, 4).long()}, r"selected_token_ids has shape \(4, 4\)"),
        ("grpo", {"target": torch.full((4, 5), -100)}, "target holds -100, expected a class from 0 to 299"),
        ("score_centering", {"attention_mask": torch.ones(20)}, r"attention_mask has shape \(20,\)"),
        ("score_centering", {"sampler_topk_logps": torch.ones(4, 5, 3)}, r"sampler_topk_logps has shape"),
        ("score_centering", {"sampler_topk_ids": torch.ones(4, 5).long()}, r"sampler_topk_ids has shape"),
        ("score_centering", {"sampler_topk_ids": torch.full((4, 5, 4), 300)}, "score_ids holds 300"),
    ],
)
def test_a_bad_argument_is_named(name, changes, message):
    with pytest.raises(ValueError, match=message):
        through_module(name)(**{**make(name), **changes})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("grpo", {"loss_type": "ppo"}, "loss_type is 'ppo', expected one of 'grpo'"),
        ("grpo", {"loss_type": "dr_grpo"}, "max_completion_length is None, but dr_grpo divides by it"),
        ("grpo", grpo_options("sapo", "sequence"), "for sapo, importance_sampling_level is 'sequence'"),
        ("grpo", {"top_entropy_quantile": 20}, "top_entropy_quantile is 20"),
        ("grpo", {"temperature": 0}, "temperature is 0.0"),
        ("score_centering", {"correction": nn.ISCorrection(outside="zero")}, "outside is 'zero'"),
        ("score_centering", {"correction": nn.ISCorrection(2, 1)}, "high is 1, expected a number from 2"),
    ],
)
def test_a_bad_option_is_refused_at_once(name, options, message):
    with pytest.raises(ValueError, match=message):
        through_module(name, **options)
