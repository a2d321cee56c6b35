"""`liger.apply(trainer)`: the stock run's losses, metrics and weights."""

import copy
import logging
import pickle

import pytest
import torch
import transformers
from peft import LoraConfig
from trl.trainer import utils

import liger
from support.models import TRAINING, padded_batch, reason_left, small, tokenizer
from support.trl_runs import DATA, WORDS, train, trainer

FUSED = "fused_linear_cross_entropy"
LORA = {"peft_config": LoraConfig(init_lora_weights=False)}


@pytest.fixture
def applied():
    """`liger.apply`, undone after the test."""
    trainers = []
    yield lambda trainer, **switches: trainers.append(trainer) or liger.apply(trainer, **switches)
    for each in trainers:
        liger.revert(each)


def assert_same_run(ours, stock):
    transformers.set_seed(0)
    expected = train(stock)
    transformers.set_seed(0)
    assert train(ours) == [pytest.approx(entry, rel=2e-4, abs=2e-5, nan_ok=True) for entry in expected]
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=1e-4, atol=2e-5)


RUNS = {
    "sft": ("SFT", {"gradient_accumulation_steps": 2, "pad_to_multiple_of": 16}),
    "sft, lora": ("SFT", {"parts": LORA}),
    "sft, packed": ("SFT", {"packing": True, "max_length": 16, "max_steps": 1}),
    "sft, a router's loss": ("SFT", {"model_type": "mixtral", "router_aux_loss_coef": 0.1}),
    "dpo": ("DPO", {}),
    "dpo, lora": ("DPO", {"parts": {**LORA, "ref_model": None}}),
    "kto": ("KTO", {}),
    "grpo": ("GRPO", {"beta": 0.1, "per_device_train_batch_size": 6}),
    "reward": ("Reward", {}),
    "distillation": ("Distillation", {}),
}


@pytest.fixture
def run_device(monkeypatch):
    """The GPU if there is one, and otherwise the PyTorch path: trainers are slow to interpret."""
    monkeypatch.setattr("liger.core.dispatch._INTERPRET", False)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize(("kind", "options"), RUNS.values(), ids=RUNS)
def test_trls_trainers(kind, options, tmp_path, run_device, applied):
    if "packing" in options and run_device.type == "cuda":
        pytest.skip("in fp32 a GPU has no variable-length attention")
    stock, ours = (trainer(kind, tmp_path, run_device, **copy.deepcopy(options)) for _ in range(2))
    applied(ours, activation_bytes=1e5)
    assert_same_run(ours, stock)
    assert not liger.report(stock).swapped
    models = [ours.model, getattr(ours, "ref_model", None), *getattr(ours, "teacher_models", {}).values()]
    for model in filter(None, models):
        ran = {entry.op for entry in liger.report(model).swapped}
        assert ran >= {"fusions", "unpad", *([] if kind == "Reward" else [FUSED])}, liger.report(model)


def plain(folder, device, cls=transformers.Trainer, **parts):
    transformers.set_seed(0)
    encode = tokenizer()
    data = [encode(" ".join(WORDS[: 1 + i % 5]), return_token_type_ids=False) for i in range(8)]
    args = transformers.TrainingArguments(folder, **TRAINING, max_steps=2, use_cpu=device.type == "cpu")
    collator = transformers.DataCollatorForLanguageModeling(encode, mlm=False)
    model = {} if parts.keys() & {"model", "model_init"} else {"model": small("qwen3", device)}
    return cls(args=args, data_collator=collator, train_dataset=data, eval_dataset=data, **model, **parts)


@pytest.mark.parametrize("parts", [{}, {"model_init": lambda: small("llama")}], ids=["model", "model_init"])
def test_transformers_trainer(parts, tmp_path, run_device, applied):
    stock, ours = (plain(tmp_path, run_device, **parts) for _ in range(2))
    applied(ours)
    assert_same_run(ours, stock)
    assert (reason_left(ours, "unpad"), reason_left(ours, FUSED)) == (None, None)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-4)


class Penalising(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        out = model(**inputs)
        return out.loss + out.logits.square().mean()


@pytest.mark.filterwarnings("ignore:liger.*also takes a gradient through the logits")
@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"cls": Penalising}, "the trainer has a compute_loss of its own"),
        ({"compute_loss_func": lambda out, *_, **__: out.logits.square().mean()}, "without labels"),
    ],
    ids=["a subclass", "compute_loss_func"],
)
def test_an_unknown_loss_keeps_the_padding(parts, reason, tmp_path, run_device, applied):
    stock, ours = (plain(tmp_path, run_device, **parts) for _ in range(2))
    applied(ours)
    assert_same_run(ours, stock)
    assert reason in reason_left(ours, "unpad")


def test_metrics_of_the_users_see_the_stock_logits(tmp_path, run_device, applied):
    def metrics(prediction):
        return {"mean": prediction.predictions.mean()}

    stock, ours = (plain(tmp_path, run_device, compute_metrics=metrics) for _ in range(2))
    applied(ours)
    assert ours.evaluate()["eval_mean"] == pytest.approx(stock.evaluate()["eval_mean"], rel=1e-5)


class Regularised(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = small("llama")

    def forward(self, input_ids, attention_mask, labels):
        out = self.inner(input_ids, attention_mask, labels=labels, output_hidden_states=True)
        return {"loss": out.loss + out.hidden_states[1].square().mean()}


def test_a_model_around_the_librarys_keeps_the_padding(tmp_path, run_device, applied):
    model = Regularised()
    stock, ours = (plain(tmp_path, run_device, model=copy.deepcopy(model)) for _ in range(2))
    applied(ours)
    assert_same_run(ours, stock)
    assert "forward, which may read any position" in reason_left(ours, "unpad")


@pytest.mark.parametrize("path", ["model.layers.0", "model.norm", "model.embed_tokens"])
def test_a_hook_of_the_users_sees_the_stock_hidden_states(path, tmp_path, run_device, applied):
    stock, ours = (plain(tmp_path, run_device) for _ in range(2))
    for each in (stock, ours):
        each.model.get_submodule(path).register_forward_hook(lambda _, args, y: y / y.square().mean())
    applied(ours)
    assert_same_run(ours, stock)
    assert (reason_left(ours, "unpad") is None) == (path == "model.embed_tokens")


def test_predictions_and_direct_calls_give_the_stock_logits(tmp_path, run_device, applied):
    stock, ours = (plain(tmp_path, run_device) for _ in range(2))
    applied(ours)
    ours.evaluate()
    assert reason_left(ours, "unpad") is None
    predictions = (each.predict(each.eval_dataset).predictions for each in (ours, stock))
    torch.testing.assert_close(*predictions, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        logits = [each.model(**padded_batch(run_device)).logits for each in (ours, stock)]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


def test_a_direct_call_gets_the_cache_that_the_config_asks_for(tmp_path, run_device, applied):
    applied(ours := plain(tmp_path, run_device))
    ours.model.config.use_cache = True
    assert ours.model(torch.tensor([[5, 6, 7]], device=run_device)).past_key_values.get_seq_length() == 3


def test_it_logs_once_what_runs_and_what_would_be_faster(tmp_path, reference_device, applied, caplog):
    applied(ours := trainer("SFT", tmp_path, reference_device))
    applied(ours)
    with caplog.at_level(logging.WARNING, "liger"):
        ours.train()
    (message,) = [record.message for record in caplog.records if record.name == "liger"]
    assert message.splitlines() == [
        "liger on plain PyTorch (cpu): 2 planned layers, the fused head, no padding",
        "  liger.report(trainer) has the details",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 16}], ids=["padded", "packed"])
def test_the_default_run_in_bf16_replays_graphs(options, tmp_path, applied, caplog):
    device, options = torch.device("cuda"), {"bf16": True, "max_steps": 6, "parts": LORA, **options}
    stock, ours = (trainer("SFT", tmp_path, device, **copy.deepcopy(options)) for _ in range(2))
    applied(ours)
    for logged, expected in zip(train(ours), train(stock), strict=True):
        assert (logged["loss"], logged["grad_norm"]) == pytest.approx(
            (expected["loss"], expected["grad_norm"]), rel=5e-2
        )
    assert reason_left(ours, "cuda_graphs") is None
    assert 'activation_bytes="auto"' in caplog.text


def test_the_reference_models_graphs_are_released_too(tmp_path, reference_device, applied, monkeypatch):
    applied(ours := trainer("DPO", tmp_path, reference_device, max_steps=1))
    monkeypatch.setattr("liger.integrations.unpad.release_graphs", (released := []).append)
    ours.train()
    assert released == [ours.model, ours.ref_model]


def test_revert_leaves_nothing(tmp_path, reference_device):
    ours, head = trainer("DPO", tmp_path, reference_device), utils._ChunkedLogProbFunction

    def state():
        modules = [*ours.model.modules(), *ours.ref_model.modules()]
        return [sorted(vars(each)) for each in (ours, *modules)], list(ours.callback_handler.callbacks)

    before = state()
    liger.apply(ours, activation_bytes="auto")
    assert utils._ChunkedLogProbFunction is not head
    liger.revert(ours)
    assert (state(), utils._ChunkedLogProbFunction) == (before, head)


def small_llama():
    return small("llama")


@pytest.mark.filterwarnings("ignore:liger's swaps are not pickled")
@pytest.mark.parametrize(
    "clone", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy], ids=["pickle", "copy"]
)
def test_a_copy_of_a_trainer_trains_by_itself(clone, tmp_path, reference_device, applied, monkeypatch):
    """Ray's hyperparameter search sends a trainer with a `model_init` to its workers."""
    stock, ours = (plain(tmp_path, reference_device, model_init=small_llama) for _ in range(2))
    for each in (stock, ours):
        each.label_smoother = transformers.trainer_pt_utils.LabelSmoother(epsilon=0.2)
    applied(ours)
    # accelerate shares this list among all trainers. An earlier run leaves weak references in it.
    monkeypatch.setattr(ours.accelerator.gradient_state, "dataloader_references", [None])
    twin, untouched = clone(ours), ours.model
    assert_same_run(twin, stock)
    assert (reason_left(twin, FUSED), ours.model, ours.state.global_step) == (None, untouched, 0)
    liger.revert(twin)
    assert list(map(type, twin.callback_handler.callbacks)) == list(
        map(type, stock.callback_handler.callbacks)
    )
    assert (twin.label_smoother, vars(twin).keys()) == (stock.label_smoother, vars(stock).keys())


@pytest.mark.parametrize("value", [None, "gpt2", transformers.Trainer, DATA], ids=lambda v: type(v).__name__)
@pytest.mark.parametrize("function", [liger.apply, liger.revert])
def test_what_is_no_trainer_and_no_model_is_refused(function, value):
    with pytest.raises(TypeError, match=r"expected a torch.nn.Module or a transformers Trainer"):
        function(value)


def test_a_bad_switch_leaves_the_trainer_alone(tmp_path, reference_device):
    ours = trainer("SFT", tmp_path, reference_device)
    callbacks = list(ours.callback_handler.callbacks)
    with pytest.raises(ValueError, match="unpad is 'yes'"):
        liger.apply(ours, unpad="yes")
    assert (ours.callback_handler.callbacks, liger.report(ours).left) == (callbacks, ())


def test_a_step_does_not_walk_the_layers_and_counts_the_same(tmp_path, run_device, applied, monkeypatch):
    class Counting(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            visits.clear()

        def on_step_end(self, *_, **__):
            steps.append(len(visits))

    def counted(stock):
        def method(module, *args, **kwargs):
            visits.extend([module] if module is ours.model.model.layers[0] else [])
            return stock(module, *args, **kwargs)

        return method

    stock, ours = (plain(tmp_path, run_device) for _ in range(2))
    visits, steps = [], []
    for name in ("train", "named_modules"):
        monkeypatch.setattr(torch.nn.Module, name, counted(getattr(torch.nn.Module, name)))
    ours.add_callback(Counting())
    applied(ours)
    assert_same_run(ours, stock)
    assert (steps[0] > 0, steps[1]) == (True, 0)
    assert ours.state.total_flos == stock.state.total_flos > 0


def test_a_model_that_changes_between_steps(tmp_path, run_device, applied):
    class Changing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **_):
            mlp = model.model.layers[0].mlp
            if state.global_step == 1:
                mlp.act_fn = torch.nn.PReLU().to(model.device)
                optimizer.param_groups[0]["params"].append(mlp.act_fn.weight)
            seen.append((model.model.layers[1].training, [name for name, _ in model.named_parameters()]))
            model.model.layers[1].eval()

    stock, ours = (plain(tmp_path, run_device, callbacks=[Changing()]) for _ in range(2))
    seen = []
    applied(ours)
    assert_same_run(ours, stock)
    assert seen[2:] == seen[:2]
