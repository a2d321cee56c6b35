"""The preference losses against their papers' formulas, and against liger-kernel's modules."""

import math
from functools import partial

import pytest
import torch

from liger import nn
from support import objectives
from support.budget import LiveLogits
from support.compare import assert_identical, run
from support.objectives import DPO_TYPES, inputs_for, through_module
from support.table import to

CASES = [
    *(("dpo", {"loss_type": name, "label_smoothing": 0.1, "beta": 0.3}) for name in DPO_TYPES),
    ("dpo", {"compute_nll_loss": True, "alpha": 0.5, "average_log_prob": True}),
    ("dpo", {"use_ref_model": False}),
    ("cpo", {}),
    ("cpo", {"label_smoothing": 0.2, "average_log_prob": True, "alpha": 0.3}),
    ("simpo", {}),
    ("simpo", {"label_smoothing": 0.2, "gamma": 1.5, "beta": 2.0, "compute_nll_loss": False}),
    ("orpo", {}),
    ("orpo", {"beta": 0.7, "compute_nll_loss": False}),
    ("kto", {}),
    ("kto", {"use_ref_model": True, "average_log_prob": True, "beta": 0.5}),
]
every_case = pytest.mark.parametrize(("name", "options"), CASES, ids=str)
every_loss = pytest.mark.parametrize("name", ["dpo", "cpo", "simpo", "orpo", "kto"])


def make(name, device="cpu", dtype=torch.float64, extras=False):
    inputs = inputs_for(name)
    if extras and name == "orpo":
        inputs["nll_target"] = torch.randint(300, (4, 5))
    if extras and name == "kto":
        inputs["kl"] = torch.tensor([0.4])
    return to(inputs, device, dtype)


def loss_of(module):
    return lambda **inputs: module(**inputs)[0]


@every_case
def test_the_formula_in_float64_over_several_chunks(name, options):
    inputs = make(name, extras=True)
    options = {**options, "logit_scale": 0.8, "softcap": 6.0, "scratch_bytes": 3 * 320 * 24}
    ours, formula = loss_of(through_module(name, **options)), partial(getattr(objectives, name), **options)
    torch.testing.assert_close(run(ours, inputs), run(formula, inputs), rtol=1e-9, atol=1e-11)


@every_case
def test_liger_kernels_loss_metrics_and_gradients(name, options, triton_device, launches):
    from liger_kernel import chunked_loss

    if options.get("loss_type") == "ipo":
        with pytest.raises(ValueError, match="Unsupported loss_type: ipo"):
            through_module(name, chunked_loss, **options)
        return
    inputs = make(name, triton_device, torch.float32, extras=bool(options))
    peer = through_module(name, chunked_loss, **options, compiled=False)

    def detached(**inputs):
        loss, metrics = peer(**inputs)
        return loss, [metric.detach() for metric in metrics]

    ours = run(through_module(name, **options), inputs)
    assert launches["cross_entropy._statistics"]
    torch.testing.assert_close(ours, run(detached, inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("average", [False, True], ids=["sums", "means"])
def test_precomputed_reference_log_probabilities(average):
    inputs, options = make("kto"), {"use_ref_model": True, "average_log_prob": average}
    labels = inputs.pop("preference_labels")
    policy = {name: t for name, t in inputs.items() if not name.startswith("ref_")}
    reference = {name: inputs.get(f"ref_{name}", t) for name, t in policy.items()}
    chosen, rejected, *_ = through_module("dpo", use_ref_model=False, average_log_prob=average)(**reference)[
        1
    ]

    dpo = through_module("dpo", **options)
    known = {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
    assert_identical(run(dpo, {**policy, **known}), run(dpo, inputs))
    kto = partial(through_module("kto", **options), preference_labels=labels)
    assert_identical(run(kto, {**policy, "ref_logps": torch.cat((chosen, rejected))}), run(kto, inputs))


def test_a_policy_that_is_its_reference_has_no_reward(device):
    inputs = make("dpo", device, torch.bfloat16)
    inputs.update({f"ref_{name}": inputs[name].requires_grad_() for name in ("x", "weight", "bias")})
    loss, (*_, chosen, rejected) = through_module("dpo")(**inputs)
    assert loss.item() == pytest.approx(math.log(2))
    assert not chosen.any()
    assert not rejected.any()


@every_case
@pytest.mark.parametrize("empty", [[1], [1, 3], [0, 1, 2, 3]], ids=["one side", "a pair", "all"])
def test_a_sequence_with_every_token_masked(name, options, empty):
    inputs = make(name, dtype=torch.float32 if name == "orpo" else torch.float64)
    inputs["target"][empty] = -100
    results = run(through_module(name, **options), inputs)
    assert all(result.isfinite().all() for result in results.values())
    assert not results["dx"][empty].any()
    if name != "kto":
        assert results["output 1"][1] == 0  # its log-probability
    if name == "orpo" and len(empty) == 4:
        assert results["output 0"] == 0


@every_loss
@pytest.mark.no_launch
def test_no_sequences(name, device):
    inputs = to(inputs_for(name, (0, 5)), device, torch.bfloat16)
    assert not any(result.any() for result in run(through_module(name), inputs).values())


@pytest.mark.parametrize("name", ["dpo", "orpo"])
def test_the_logits_stay_within_the_budget(name, triton_device):
    """The policy's logits just fit, and so are held until backward. No others may exist beside them."""
    inputs, budget = make(name, triton_device, torch.float32, extras=True), 20 * 320 * 4
    with LiveLogits(inputs) as logits:
        run(through_module(name, scratch_bytes=budget), inputs)
    assert 0 < logits.peak <= budget


def test_orpo_with_a_certain_sequence(device):
    inputs = make("orpo", device, torch.float32)
    inputs["bias"][7], inputs["target"][:, :] = 200.0, 7
    inputs["target"][3, 0] = 8
    assert all(result.isfinite().all() for result in run(through_module("orpo"), inputs).values())


def test_discopop_far_on_the_wrong_side():
    inputs = {name: t for name, t in make("dpo", dtype=torch.float32).items() if "ref" not in name}
    inputs.update(ref_chosen_logps=torch.full((2,), 2000.0), ref_rejected_logps=torch.zeros(2))
    results = run(through_module("dpo", loss_type="discopop"), inputs)
    assert results["output 0"].item() == pytest.approx(200, rel=0.02)
    assert results["dweight"].isfinite().all()


def test_labels_and_preferences_in_other_forms():
    inputs, kto = make("kto"), through_module("kto", ignore_index=-1)
    inputs["target"].clamp_(min=-1)
    changed = {"target": inputs["target"].int(), "preference_labels": inputs["preference_labels"].long()}
    assert_identical(
        run(kto, {**inputs, **changed, "kl": 0.25}), run(kto, {**inputs, "kl": torch.tensor(0.25)})
    )


@pytest.mark.parametrize("name", ["dpo", "cpo", "simpo", "orpo"])
def test_an_odd_batch_is_refused(name):
    inputs = {key: t[:3] if len(t) == 4 else t for key, t in make(name).items()}
    with pytest.raises(ValueError, match="target has 3 sequences, expected an even number"):
        through_module(name)(**inputs)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        (
            "dpo",
            {"ref_x": None},
            ValueError,
            "use_ref_model is True, expected ref_input and ref_weight, or ref_",
        ),
        ("dpo", {"ref_x": torch.ones(4, 4, 48).double()}, ValueError, r"ref_x has shape \(4, 4, 48\)"),
        ("dpo", {"ref_weight": torch.ones(300, 8)}, ValueError, "ref_weight has 8 columns but ref_x has 48"),
        ("dpo", {"ref_chosen_logps": torch.ones(2)}, TypeError, "ref_rejected_logps is a NoneType"),
        ("dpo", {"ref_chosen_logps": torch.ones(4)}, ValueError, r"ref_chosen_logps has shape \(4,\)"),
        ("dpo", {"weight": torch.ones(300, 8)}, ValueError, "^weight has 8 columns but x has 48"),
        ("cpo", {"target": torch.ones(4, 4).long()}, ValueError, r"target has shape \(4, 4\)"),
        ("cpo", {"x": torch.ones(20, 48)}, ValueError, r"expected \(sequences, tokens, hidden\)"),
        ("orpo", {"nll_target": torch.ones(2, 5).long()}, ValueError, r"nll_target has shape \(2, 5\)"),
        ("kto", {"preference_labels": None}, TypeError, "preference_labels is a NoneType"),
        ("kto", {"preference_labels": torch.ones(4, 1)}, ValueError, r"preference_labels has shape \(4, 1\)"),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(name, changes, error, message, triton_device, launches):
    inputs = {key: t for key, t in {**inputs_for(name), **changes}.items() if t is not None}
    with pytest.raises(error, match=message):
        through_module(name)(**to(inputs, triton_device, torch.float32))
    assert not launches


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "kto_pair"}, "loss_type is 'kto_pair', expected one of 'sigmoid'"),
        ({"loss_type": "exo_pair"}, "label_smoothing is 0.0, expected one between 0 and 1 for exo_pair"),
        ({"loss_type": "robust", "label_smoothing": 0.5}, "expected less than 0.5 for robust"),
        ({"beta": 0}, "beta is 0.0"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        nn.LigerFusedLinearDPOLoss(**options)
