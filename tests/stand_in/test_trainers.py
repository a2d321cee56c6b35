"""`use_liger_kernel=True` gives what `liger.apply(trainer)` does."""

import importlib
import warnings

import pytest
import torch
import transformers
from peft import LoraConfig

import liger
from support import trl_runs
from support.models import TRAINING, batch, padded_batch, pair, reason_left, small

FUSED = "fused_linear_cross_entropy"
pytestmark = pytest.mark.filterwarnings("ignore:`use_liger_kernel=True` is deprecated")


def trainer(folder, model_init=None, **options):
    transformers.set_seed(0)
    inputs = padded_batch("cpu", (9, 4, 7, 5))
    rows = [{name: t[i] for name, t in inputs.items()} for i in range(4)]
    args = transformers.TrainingArguments(folder, **{**TRAINING, "max_steps": 2, "use_cpu": True, **options})
    model = None if model_init else small("llama")
    return transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows, model_init=model_init)


def assert_same_run(ours, stock):
    found, expected = trl_runs.train(ours), trl_runs.train(stock)
    assert found == [pytest.approx(entry, rel=2e-4, abs=2e-5) for entry in expected]


def ran(model):
    return {entry.op for entry in liger.report(model).swapped}


def test_transformers_trainer(stand_in, tmp_path, built_logits):
    ours, stock, applied = trainer(tmp_path, use_liger_kernel=True), trainer(tmp_path), trainer(tmp_path)
    assert_same_run(ours, stock)
    liger.apply(applied)
    applied.train()
    assert ran(ours) >= {"fusions", "unpad", FUSED}
    assert liger.report(ours) == liger.report(applied)
    # `Trainer` passes `skip_logits` here.
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-4)
    assert not built_logits
    torch.testing.assert_close(
        *(each.predict(each.eval_dataset).metrics["test_loss"] for each in (ours, stock)), rtol=1e-4, atol=0
    )


@pytest.mark.filterwarnings("error:.*replaces the switches")
@pytest.mark.parametrize("config", [None, {"rope": True}])
def test_a_model_that_the_trainer_builds(config, stand_in, tmp_path):
    ours = trainer(tmp_path, lambda: small("llama"), use_liger_kernel=True, liger_kernel_config=config)
    for _ in range(2):
        ours.train()
        assert ran(ours) >= {"fusions", "unpad", FUSED}
    assert len(ours.callback_handler.callbacks) == len(trainer(tmp_path).callback_handler.callbacks) + 1


def test_an_evaluation_before_training_in_mixed_precision(stand_in, tmp_path):
    """accelerate has wrapped the model's `forward` by the time that `train` hands the model over."""
    ours, stock = trainer(tmp_path, use_liger_kernel=True, bf16=True), trainer(tmp_path, bf16=True)
    ours.evaluate()
    under_autocast = []
    embedding = ours.model.get_input_embeddings()
    embedding.register_forward_hook(lambda *_: under_autocast.append(torch.is_autocast_enabled("cpu")))
    found, expected = trl_runs.train(ours), trl_runs.train(stock)
    assert [step["loss"] for step in found] == pytest.approx([step["loss"] for step in expected], rel=1e-2)
    assert ran(ours) >= {"fusions", FUSED}
    assert under_autocast == [True] * 2


def test_the_users_config_counts(stand_in, tmp_path):
    config = {FUSED: False, "swiglu": False, "unpad": False, "rope": None, "flash": True}
    ours = trainer(tmp_path, use_liger_kernel=True, liger_kernel_config=config)
    with pytest.warns(UserWarning, match="no switch named flash"):
        ours.train()
    assert ran(ours) == {"rms_norm", "rope", "cross_entropy", "fusions"}
    assert reason_left(ours, FUSED) == reason_left(ours, "swiglu") == "switched off"


def test_the_users_own_apply_stands(stand_in, tmp_path):
    ours = trainer(tmp_path, use_liger_kernel=True)
    liger.apply(ours, rms_norm=False)
    ours.train()
    assert "rms_norm" not in ran(ours)
    assert ours.model(**batch("cpu")).logits is not None


def test_a_warning_when_the_users_switches_are_replaced(stand_in, tmp_path):
    ours = trainer(tmp_path, use_liger_kernel=True, max_steps=1)
    liger.apply(ours.model, rms_norm=False)
    with pytest.warns(UserWarning, match="replaces the switches of your earlier liger.apply"):
        ours.train()


def test_logits_stay_wherever_liger_kernel_leaves_them(stand_in):
    """In a family that it does not patch, and in a model inside the one that it is given."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    other, outer = small("gpt_neox"), torch.nn.Sequential(small("llama"))
    for given, called in [(other, other), (outer, outer[0])]:
        _apply_liger_kernel_to_instance(given)
        assert called(**batch("cpu")).logits is not None
        assert reason_left(given, FUSED) is None


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SFT", {"parts": {"peft_config": LoraConfig(init_lora_weights=False)}}),
        ("DPO", {"liger_kernel_config": {"rms_norm": False}}),
        pytest.param("GRPO", {"beta": 0.1, "per_device_train_batch_size": 6}, marks=pytest.mark.long),
        pytest.param("KTO", {}, marks=pytest.mark.long),
        pytest.param("Distillation", {}, marks=pytest.mark.long),
    ],
)
def test_trls_trainers_keep_our_head(kind, options, stand_in, tmp_path, reference_device):
    expected = trl_runs.train(trl_runs.trainer(kind, tmp_path, reference_device, **options))
    ours = trl_runs.trainer(kind, tmp_path, reference_device, use_liger_kernel=True, **options)
    try:
        assert trl_runs.train(ours) == [
            pytest.approx(entry, rel=2e-4, abs=2e-5, nan_ok=True) for entry in expected
        ]
        for model in filter(None, (ours.model, getattr(ours, "ref_model", None))):
            assert ran(model) >= {"fusions", "unpad", FUSED}, liger.report(model)
            assert ("rms_norm" in ran(model)) == (kind != "DPO")
        if kind == "SFT":
            assert ours.evaluate(ours.train_dataset)["eval_loss"] > 0
    finally:
        liger.revert(ours)


def test_skip_logits(stand_in, built_logits):
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    stock, model = pair("llama", num_hidden_layers=1)
    _apply_liger_kernel_to_instance(model=model)
    inputs = batch("cpu")
    expected = stock(**inputs)
    for training, skip, has_logits in [
        (True, None, False),
        (False, None, True),
        (False, True, False),
        (True, False, True),
    ]:
        output = model.train(training)(**inputs, skip_logits=skip)
        torch.testing.assert_close(output.loss, expected.loss)
        assert ("logits" in output) == (output.logits is not None) == has_logits
    assert model(**inputs, return_dict=False)[1] is None
    assert not built_logits
    torch.testing.assert_close(output.logits[...], expected.logits)
    del inputs["labels"]  # as a trainer with a loss of its own does
    torch.testing.assert_close(model(**inputs, skip_logits=True).logits, expected.logits)


@pytest.mark.parametrize(
    "switches", [{}, {"rope": False, "rms_norm": False, "swiglu": False}], ids=["all", "its head"]
)
def test_a_warning_when_the_real_one_patches_a_model_after_us(switches, reference_device, monkeypatch):
    real = importlib.import_module("liger_kernel.transformers.monkey_patch")
    family = importlib.import_module("transformers.models.llama.modeling_llama")
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):  # it replaces these for every model
        monkeypatch.setattr(family, name, getattr(family, name))
    model, inputs = small("llama", num_hidden_layers=1), batch("cpu")
    liger.apply(model)
    model(**inputs).loss.backward()
    real._apply_liger_kernel_to_instance(model, **switches)
    with warnings.catch_warnings():  # as an error, it ends the call before a kernel that needs a GPU
        warnings.filterwarnings("error", "liger-kernel has patched")
        with pytest.raises(UserWarning, match="liger-kernel has patched LlamaForCausalLM after liger"):
            model(**inputs)
