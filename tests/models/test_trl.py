"""`apply_to_trl`: TRL's real trainers on our head, against the stock run."""

import sys
import warnings
from functools import partial

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from trl.kernels import ChunkedLogProbFunction, selective_log_softmax_and_entropy
from trl.models.activation_offloading import get_act_offloading_ctx_manager
from trl.trainer import distillation_trainer, utils

import liger
from liger.core import activity, dispatch
from liger.ops.head import chunks
from support.compare import assert_identical, run
from support.models import TRAINING, assert_same_step, batch, pair, small, step, tokenizer
from support.table import head_inputs, to
from support.trl_runs import DATA, train, trainer

FUSED = "fused_linear_cross_entropy"


def reason_noted(model):
    return activity.outcomes_of(model)[FUSED].reason


@pytest.fixture(autouse=True)
def _stock_afterwards():
    stock = utils._ChunkedLogProbFunction, distillation_trainer.ChunkedDivergenceFunction
    yield
    liger.integrations.trl._Routing.all_trainers = False
    utils._ChunkedLogProbFunction, distillation_trainer.ChunkedDivergenceFunction = stock


RUNS = {
    "sft": ("SFT", {"gradient_accumulation_steps": 2}),
    "sft, softcap": ("SFT", {"model_type": "gemma2", "loss_type": "dft"}),
    "dpo": ("DPO", {}),
    "dpo, weighted": ("DPO", {"use_weighting": True, "model_type": "cohere"}),
    "dpo, lora": ("DPO", {"parts": {"peft_config": LoraConfig(init_lora_weights=False), "ref_model": None}}),
    "kto": ("KTO", {}),
    "grpo": ("GRPO", {"beta": 0.1, "num_iterations": 2, "temperature": 0.8, "entropy_coef": 0.1}),
    "distillation": ("Distillation", {}),
    "distillation, jsd": ("Distillation", {"beta": 0.3, "temperature": 1.5, "model_type": "gemma2"}),
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param(
            *case, id=name, marks=() if name in ("dpo", "grpo", "distillation") else pytest.mark.long
        )
        for name, case in RUNS.items()
    ],
)
def test_the_same_losses_metrics_and_weights(kind, options, tmp_path, triton_device, launches):
    stock = trainer(kind, tmp_path, triton_device, **options)
    expected = train(stock)
    ours = trainer(kind, tmp_path, triton_device, **options)
    launches.clear()
    liger.apply_to_trl()  # the trainer exists already
    logged = train(ours)

    assert launches["linear_divergence._distil" if kind == "Distillation" else "cross_entropy._gradient"]
    assert len(logged) == 2
    assert logged[0]["grad_norm"] > 0
    assert logged == [pytest.approx(entry, rel=1e-4, abs=1e-5, nan_ok=True) for entry in expected]
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", ["SFT", "GRPO"])
@pytest.mark.parametrize("order", ["before", "after"])
def test_beside_apply(kind, order, tmp_path, reference_device):
    expected = train(trainer(kind, tmp_path, reference_device))
    liger.apply_to_trl()
    ours = trainer(kind, tmp_path, reference_device, prepare=liger.apply if order == "before" else None)
    report = liger.apply(ours.model)
    assert FUSED in [entry.op for entry in report.swapped]
    assert [entry.op for entry in report.left if "TRL" in entry.reason] == ["cross_entropy"]
    assert train(ours) == [pytest.approx(entry, rel=1e-4, abs=1e-5, nan_ok=True) for entry in expected]
    assert reason_noted(ours.model) is None


@pytest.mark.parametrize(
    ("kind", "order", "options"),
    [
        ("SFT", "before", {}),
        ("SFT", "after", {"parts": {"peft_config": LoraConfig()}}),
        ("Distillation", "after", {}),
        pytest.param(
            "SFT", "before", {"torch_compile": True, "torch_compile_backend": "eager"}, marks=pytest.mark.long
        ),
        pytest.param("DPO", "after", {"bf16": True}, marks=pytest.mark.long),
    ],
)
def test_without_apply_to_trl_it_warns_once_and_notes_why(kind, order, options, tmp_path, reference_device):
    ours = trainer(
        kind, tmp_path, reference_device, prepare=liger.apply if order == "before" else None, **options
    )
    if order == "after":
        left = {entry.op: entry.reason for entry in liger.apply(ours.model).left}
        assert kind == "Distillation" or "apply_to_trl" in left[FUSED]
    model = ours.model.get_base_model() if "parts" in options else ours.model
    with pytest.warns(UserWarning, match=r"liger's head is not used .* liger.apply_to_trl\(\)") as caught:
        train(ours)
    assert sum("liger" in str(warning.message) for warning in caught) == 1
    assert "apply_to_trl" in reason_noted(model)

    liger.apply_to_trl()
    train(ours)
    assert reason_noted(model) is None


def test_a_trainer_that_reads_the_logits_is_named(tmp_path, reference_device):
    with warnings.catch_warnings(action="ignore"):
        from trl.experimental.cpo import CPOConfig, CPOTrainer

    model = small("llama", num_hidden_layers=1)
    liger.apply(model)
    config = CPOConfig(
        str(tmp_path), **TRAINING, max_steps=2, use_cpu=True, bf16=False, remove_unused_columns=False
    )
    ours = CPOTrainer(
        model, config, train_dataset=Dataset.from_list(DATA["DPO"]), processing_class=tokenizer()
    )
    with pytest.warns(UserWarning, match="TRL's CPOTrainer computes its loss from the logits") as caught:
        ours.train()
    assert sum("liger" in str(warning.message) for warning in caught) == 1
    assert reason_noted(model) == "it was called without labels"


def test_a_call_that_goes_back_to_trl_is_noted(reference_device, monkeypatch):
    model = small("llama", num_hidden_layers=1)
    liger.apply(model)
    liger.apply_to_trl()
    utils.add_fused_lm_head(model, outputs=("entropy",))
    monkeypatch.delitem(liger.integrations.trl_heads._STATS, "entropy")
    ids = batch("cpu")["input_ids"]
    with pytest.warns(UserWarning, match="because of the output 'entropy'"):
        model(ids, labels=ids, fused_lm_head=True)
    assert reason_noted(model) == "TRL's own head ran, because of the output 'entropy'"


@pytest.mark.parametrize(
    ("kind", "options", "gemms"),
    [
        ("SFT", {"gradient_accumulation_steps": 2}, 3),
        ("SFT", {"loss_type": "dft"}, 4),
        ("DPO", {}, 4),
        pytest.param("GRPO", {}, 4, marks=pytest.mark.long),
    ],
    ids=["nll", "dft", "dpo", "grpo"],
)
def test_a_trained_head_takes_three_gemms_under_nll_and_never_five(
    kind, options, gemms, tmp_path, triton_device, monkeypatch
):
    """The CPU takes the PyTorch path, and drops the masked tokens as TRL does on a GPU."""
    monkeypatch.setattr(dispatch, "_INTERPRET", False)
    monkeypatch.setattr(utils, "_use_triton", lambda device: True)
    monkeypatch.setattr(chunks, "tokens_per_chunk", lambda tokens, *_: (tokens + 1) // 2)
    stock = trainer(kind, tmp_path, triton_device, **options)
    expected, ours = train(stock), trainer(kind, tmp_path, triton_device, **options)
    products, tokens, driver = [], [], chunks.run

    def counted(head, needs, schedule, *rest):
        multiplied = len(head.x) if schedule.used is None else int(schedule.used.sum())
        if head.weight.requires_grad and head.x.requires_grad:
            products.append(multiplied * (1 + sum(needs)))
            tokens.extend([len(head.x)] * needs[0])
        return driver(head, needs, schedule, *rest)

    monkeypatch.setattr(chunks, "run", counted)
    liger.apply_to_trl()
    assert train(ours) == [pytest.approx(entry, rel=1e-4, abs=1e-5, nan_ok=True) for entry in expected]
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=1e-4, atol=1e-5)
    assert sum(products) == gemms * sum(tokens) > 0


def test_trl_refuses_an_adapter_on_the_head(tmp_path, reference_device):
    """So its seam never has one to pass on."""
    parts = {"peft_config": LoraConfig(target_modules=["lm_head"])}
    with pytest.raises(ValueError, match="adapter to `lm_head` is not supported"):
        trainer("SFT", tmp_path, reference_device, parts=parts)


def test_the_activation_offloader_does_not_cost_the_fused_head(device, built_logits):
    stock, model = pair("llama", device, num_hidden_layers=1)
    liger.apply(model)
    with get_act_offloading_ctx_manager(model, use_pin_memory=False, use_streams=False):
        ours = step(model)
    assert_same_step(ours, step(stock))
    assert (reason_noted(model), built_logits) == (None, [])


@pytest.mark.filterwarnings("ignore:liger. a gradient passes the logits")
def test_selective_log_softmax_takes_the_logits_of_a_fused_step(triton_device):
    """On a GPU it hands them to a Triton kernel, inside an `autograd.Function`."""

    def gradients(model):
        inputs = batch(triton_device)
        output = model(**inputs)
        for function in (
            utils.selective_log_softmax,
            lambda *args: selective_log_softmax_and_entropy(*args)[0],
        ):
            output.loss = output.loss - function(output.logits, inputs["input_ids"]).mean()
        output.loss.backward()
        return {name: p.grad for name, p in model.named_parameters()}

    stock, model = pair("llama", triton_device, num_hidden_layers=1)
    liger.apply(model, rms_norm=False, rope=False, swiglu=False)
    assert_same_step(gradients(model), gradients(stock))


def test_mixed_precision(tmp_path, device):
    expected = train(trainer("SFT", tmp_path, device, bf16=True))
    liger.apply_to_trl()
    logged = train(trainer("SFT", tmp_path, device, bf16=True))
    assert [entry["loss"] for entry in logged] == pytest.approx(
        [entry["loss"] for entry in expected], rel=5e-3
    )


def through(function, x, weight, bias, target, outputs=(), support_ids=None, score_ids=None):
    results = function.apply(x, weight, bias, target, 0.9, 128, 7.0, 1.1, outputs, support_ids, score_ids)
    return [y.float() for y in results if y is not None]


@pytest.fixture
def inputs(triton_device):
    inputs = to(head_inputs((6,), 16), triton_device, torch.float32)
    return {**inputs, "target": inputs["target"].clamp(min=0)}


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.float64], ids=["as hidden", "wider"])
def test_every_output_of_the_seam(inputs, weight_dtype, launches):
    ids = torch.randperm(300)[:18].view(6, 3).to(inputs["x"].device)
    ids[::2, -1] = -1
    outputs = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
    inputs["weight"] = inputs["weight"].to(weight_dtype)
    liger.apply_to_trl()
    ours = run(partial(through, utils._ChunkedLogProbFunction, outputs=outputs, score_ids=ids), inputs)
    assert launches["token_stats._moment_sums"]
    stock = run(partial(through, ChunkedLogProbFunction, outputs=outputs, score_ids=ids), inputs)
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)


def test_distillation_in_bf16_from_a_teacher_that_is_close(inputs, launches):
    """TRL does not round the logits, and that rounding would be as large as the two sides' difference."""
    x, weight = inputs["x"].bfloat16(), 2 * inputs["weight"].bfloat16()
    teacher = (x * (1 + 0.02 * torch.randn_like(x)), weight, None)

    def divergence(x, weight):
        return distillation_trainer.ChunkedDivergenceFunction.apply(x, weight, None, *teacher, 1.0)[0]

    stock = run(divergence, {"x": x, "weight": weight})
    liger.apply_to_trl()
    for name, ours in run(divergence, {"x": x, "weight": weight}).items():
        assert (ours - stock[name]).norm() < 0.01 * stock[name].norm(), name
    assert launches["linear_divergence._distil"]


@pytest.mark.parametrize("scored", [False, True], ids=["alone", "with scores"])
@pytest.mark.every_case
def test_support_ids(scored, inputs, launches):
    """With padding and repeats. The last token's support is its target alone, far below the other logits."""
    support = (inputs["target"][:, None] + torch.tensor([3, 0, 7, 3, 9], device=inputs["x"].device)) % 300
    support[::2, -1], support[-1, 2:], support[-1, 0] = -1, -1, -1
    inputs["bias"][inputs["target"][-1]] = -200
    ids = {"support_ids": support, "score_ids": support[:, 1:] if scored else None}
    liger.apply_to_trl()
    ours = run(partial(through, utils._ChunkedLogProbFunction, outputs=("entropy",), **ids), inputs)
    assert launches["cross_entropy._gradient"]
    stock = run(partial(through, ChunkedLogProbFunction, outputs=("entropy",), **ids), inputs)
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-5)


def test_a_partitioned_head_goes_back_to_trl_with_a_warning(inputs):
    inputs["weight"].ds_id = 0
    liger.apply_to_trl()
    with pytest.warns(UserWarning, match="because of a head that ZeRO-3 has partitioned"):
        ours = through(utils._ChunkedLogProbFunction, **inputs)
    assert_identical(ours, through(ChunkedLogProbFunction, **inputs))


def test_a_second_call_and_revert():
    stock = utils._ChunkedLogProbFunction, distillation_trainer.ChunkedDivergenceFunction
    liger.apply_to_trl()
    liger.apply_to_trl()
    assert utils._ChunkedLogProbFunction.stock is stock[0]
    liger.revert_trl()
    assert (utils._ChunkedLogProbFunction, distillation_trainer.ChunkedDivergenceFunction) == stock


class Older(torch.autograd.Function):
    @staticmethod
    def forward(ctx, student_hidden, teacher_hidden):
        raise NotImplementedError


@pytest.mark.parametrize("change", ["no module", "no name", "other arguments"])
def test_a_version_without_the_seam(change, monkeypatch):
    if change == "no module":
        monkeypatch.setitem(sys.modules, distillation_trainer.__name__, None)
    elif change == "no name":
        monkeypatch.delattr(distillation_trainer, "ChunkedDivergenceFunction")
    else:
        monkeypatch.setattr(distillation_trainer, "ChunkedDivergenceFunction", Older)
    with pytest.raises(
        RuntimeError, match=r"TRL 1\S+ has no \S+ChunkedDivergenceFunction .* install TRL 1\.20"
    ):
        liger.apply_to_trl()
    assert utils._ChunkedLogProbFunction is ChunkedLogProbFunction
