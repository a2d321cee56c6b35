"""`apply(fp8=...)`: a model with the errors of FP8's formula, and weight copies that never go stale."""

import copy
import gc
import weakref

import pytest
import torch
import transformers

import liger
from liger.blocks.fp8 import choice
from liger.core import bound
from liger.ops.fp8 import op
from support.compare import assert_identical
from support.fp8 import emulated, needs_fp8
from support.models import TRAINING, batch, padded_batch, quantized, small, step, tokenizer, with_lora

pytestmark = needs_fp8
BF16 = torch.bfloat16
PROJECTIONS = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}


@pytest.fixture
def device(monkeypatch):
    """The GPU if there is one, and otherwise the PyTorch path: whole models are slow to interpret."""
    monkeypatch.setattr("liger.core.dispatch._INTERPRET", False)
    monkeypatch.setattr(bound, "RECORD_AT_CALL", 1)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def casts(monkeypatch):
    """Gets an entry whenever weights are cast, as in each pass without cached copies. Replays are off."""
    found, stack = [], op.stack
    monkeypatch.setattr(bound, "RECORD_AT_CALL", 10**6)
    monkeypatch.setattr(op, "stack", lambda *arguments: found.append(None) or stack(*arguments))
    return found


def model_on(device, family="llama", dtype=BF16, **changes):
    return small(family, device, dtype, **{"num_hidden_layers": 1, "initializer_range": 0.1, **changes})


def forced(model, **switches):
    liger.apply(ours := copy.deepcopy(model), fp8="force", **switches)
    return ours


def outcomes(model, switch="fp8"):
    """By the last part of a module's name, why it was left, or None."""
    report = liger.report(model)
    return {e.name.rpartition(".")[2]: e.reason for e in report.swapped + report.left if e.op == switch}


def assert_as_close_as_the_formula(ours, stock, inputs, autocast=False):
    """Each gradient has about the error of the formula's, and that is far more than rounding to bf16."""
    truth = step(copy.deepcopy(stock).double(), inputs)
    with torch.autocast(inputs["labels"].device.type, BF16, autocast):
        formula, first, second = (
            step(emulated(copy.deepcopy(stock)), inputs),
            step(ours, inputs),
            step(ours, inputs),
        )
    assert {name: t.dtype for name, t in first.items()} == {name: t.dtype for name, t in formula.items()}
    torch.testing.assert_close(second, first)
    assert abs(first.pop("loss") - truth["loss"]) < 0.02 * truth["loss"]
    errors = torch.tensor(
        [
            [(found[name] - truth[name]).norm() / truth[name].norm() for found in (first, formula)]
            for name in first
        ]
    )
    assert (errors[:, 0] <= 2 * errors[:, 1]).all(), dict(zip(first, errors))
    assert 0.7 < errors[:, 0].mean() / errors[:, 1].mean() < 1.3


def checkpointed(model, **options):
    model.activation_checkpointing_enable(options or None)
    return model


def partly_frozen(model):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in ("k_proj", "gate_proj", "o_proj", "embed")))
    return model


def on_two_projections(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False))


SETUPS = {
    "all weights": ("llama", {}, lambda model: model),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}, checkpointed),
    "partly frozen": ("llama", {}, partly_frozen),
    "autocast": ("llama", {"dtype": torch.float32}, lambda model: model),
    "LoRA": ("llama", {}, lambda model: with_lora(checkpointed(model))),
    "LoRA on some, reentrant": (
        "llama",
        {},
        lambda m: on_two_projections(checkpointed(m, use_reentrant=True)),
    ),
    "norms around the branches": ("gemma2", {}, lambda model: model),
    "packed projections": ("phi3", {}, lambda model: model),
    "fp16": ("llama", {"dtype": torch.float16}, lambda model: model),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_step_has_the_errors_of_the_formula(setup, device):
    family, changes, prepare = SETUPS[setup]
    stock = prepare(model_on(device, family, **changes))
    ours = forced(stock)
    assert_as_close_as_the_formula(ours, stock, batch(device, 24), setup == "autocast")
    assert set(outcomes(ours).values()) == {None}
    assert {name: t.dtype for name, t in ours.state_dict().items()} == {
        name: t.dtype for name, t in stock.state_dict().items()
    }


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_without_padding_and_under_a_budget(lora, device):
    stock = checkpointed(model_on(device))
    stock = with_lora(stock) if lora else stock
    ours = forced(stock, unpad=True, activation_bytes=1e9)
    assert_as_close_as_the_formula(ours, stock, padded_batch(device, (24, 9, 17)))
    assert {*outcomes(ours).values(), *outcomes(ours, "unpad").values()} == {None}


def test_4_bit_weights_are_cast_in_each_pass(device):
    from support.projections import in_float64

    stock = with_lora(quantized(model_on(device)))
    plain = in_float64(stock).to(BF16)
    ours = forced(stock)
    found, expected = step(ours), step(emulated(plain))
    assert all((found[name] - t).norm() < 0.25 * t.norm() for name, t in expected.items())
    assert set(outcomes(ours).values()) == {None}
    assert "4-bit" in outcomes(ours, "fp8_copies")["0"]


def test_dropout_draws_the_masks_of_16_bits(device):
    stock = with_lora(checkpointed(model_on(device)), lora_dropout=0.5)
    liger.apply(plain := copy.deepcopy(stock))
    found, expected = (
        torch.manual_seed(1) and step(model, batch(device, 24)) for model in (forced(stock), plain)
    )
    assert all((found[name] - t).norm() < 0.25 * t.norm() for name, t in expected.items())


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_the_norms_and_the_activation_write_fp8_themselves(lora, triton_device, launches):
    model = forced(with_lora(model_on(triton_device)) if lora else model_on(triton_device))
    decoder, ids = model.get_decoder(), batch(triton_device, 3)["input_ids"]
    decoder(input_ids=ids, use_cache=False)  # which makes the copies
    launches.clear()
    decoder(input_ids=ids, use_cache=False).last_hidden_state.sum().backward()
    # Attention's result, and the gradients that attention and the next layer give. With LoRA nothing needs dx
    # of the first layer. Trained weights add their own casts, and attention's result once more for dW.
    assert launches["fp8._cast"] == (2 if lora else 3 + 7 + 1)
    assert (launches["glu._glu_to_fp8"], launches["glu._glu"]) == (2, 0)
    assert (launches["fp8._balance"], launches["fp8._transpose"]) == ((0, 0) if lora else (4, 8 + 7))


def test_no_more_activations_are_kept_than_in_16_bits(device):
    def kept(model):
        sizes = {}

        def note(t):
            sizes[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes() if t.dim() else 0
            return t

        with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            loss = model(**batch(device), use_cache=False).loss
        return sum(sizes.values()) if loss.requires_grad else None

    liger.apply(plain := model_on(device))
    assert kept(forced(plain)) == kept(plain) > 0


def test_it_is_off_by_default_and_after_a_second_apply(device):
    liger.apply(plain := model_on(device))
    ours = forced(plain)
    assert not torch.equal(step(ours)["loss"], step(plain)["loss"])
    liger.apply(ours)
    assert_identical(step(ours), step(plain))
    assert not outcomes(ours)


def test_what_does_not_fit_stays_and_is_named(device):
    foreseen = liger.apply(model := model_on(device, intermediate_size=40), fp8="force")
    assert {e.name.rpartition(".")[2] for e in foreseen.left if e.op == "fp8"} == {
        "gate_proj",
        "up_proj",
        "down_proj",
    }
    step(model)
    found = outcomes(model)
    assert {name for name in PROJECTIONS if found[name] is None} == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert "32 to 40 features" in found["up_proj"]

    step(model.float())
    assert "does not compute in 16 bits" in outcomes(model)["q_proj"]
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    step(model.bfloat16())
    assert outcomes(model)["q_proj"] is None


def test_a_mixture_of_experts_has_its_attention_in_fp8(device):
    step(
        model := forced(
            model_on(
                device,
                "qwen2_moe",
                moe_intermediate_size=16,
                shared_expert_intermediate_size=16,
                num_experts=4,
            )
        )
    )
    found = outcomes(model)
    assert (found["q_proj"], found["o_proj"]) == (None, None)
    assert "as it is" in found["down_proj"]


def test_what_would_be_slower_stays_and_is_named(device, monkeypatch):
    monkeypatch.setattr(choice, "why_no_fp8", lambda device: None)
    liger.apply(plain := model_on(device))
    liger.apply(model := copy.deepcopy(plain), fp8=True)
    assert_identical(step(model), step(plain))
    assert {outcomes(model)[name] for name in PROJECTIONS} == {"it is too narrow for FP8 to be faster"}

    monkeypatch.setattr(choice, "min_tokens_for_gpu_gain", lambda *_: 20)
    monkeypatch.setattr(choice, "min_tokens_to_hide_cpu", lambda *_: 10)
    liger.apply(model := model_on(device, intermediate_size=80), fp8=True)  # a plan of its own
    for length, reason in ((6, "FP8 would not be faster with fewer than 20 tokens"), (10, None)):
        step(model, batch(device, length))
        assert {outcomes(model)[name] for name in PROJECTIONS} == {reason}


def test_a_policy_and_its_reference_change_precision_at_the_same_length(device, monkeypatch):
    monkeypatch.setattr(choice, "why_no_fp8", lambda device: None)
    monkeypatch.setattr(choice, "_BYTES_PER_FEATURE", 0)
    policy = model_on(device, intermediate_size=96)  # a plan of its own
    reasons = set()
    for model in (policy, copy.deepcopy(policy).requires_grad_(False), with_lora(copy.deepcopy(policy))):
        liger.apply(model, fp8=True)
        model(**batch(device), use_cache=False)
        reasons.add(outcomes(model)["up_proj"])
    assert ["fewer than" in reason for reason in reasons] == [True]


def test_a_reference_that_was_precomputed_in_16_bits_gets_a_warning(tmp_path):
    trl, datasets = (pytest.importorskip(name) for name in ("trl", "datasets"))
    pairs = datasets.Dataset.from_list([{"prompt": "a b", "chosen": " c", "rejected": " d"}] * 2)
    args = trl.DPOConfig(tmp_path, **TRAINING, use_cpu=True, precompute_ref_log_probs=True)
    policy, reference = model_on("cpu"), model_on("cpu")
    trainer = trl.DPOTrainer(policy, reference, args, train_dataset=pairs, processing_class=tokenizer())
    with pytest.warns(UserWarning, match="precomputed in 16 bits"):
        liger.apply(trainer, fp8="force")
    liger.revert(trainer)  # or TRL stays patched for later tests, until the trainer is collected


def test_a_device_without_fp8_is_refused(monkeypatch):
    model = model_on("cpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="cpu device has no FP8 tensor cores"):
        liger.apply(model, fp8=True)
    assert not liger.report(model).left

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    liger.apply(model, fp8=True)  # it may yet move
    with pytest.raises(RuntimeError, match="cpu device has no FP8 tensor cores"):
        step(model)


@pytest.mark.parametrize(("major", "minor", "serves"), [(8, 0, False), (8, 9, True), (12, 0, True)])
def test_which_cards_serve(major, minor, serves, monkeypatch):
    card = type("Card", (), {"name": "card", "major": major, "minor": minor})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    reason = choice.why_no_fp8.__wrapped__(torch.device("cuda"))
    assert reason == (None if serves else "the card (sm80) has no FP8 tensor cores")


@pytest.mark.parametrize(
    ("switches", "message"),
    [({"fp8": "yes"}, "fp8 is 'yes'"), ({"fp8": "force", "fusions": False}, "only planned layers")],
)
def test_misuse(switches, message):
    with pytest.raises(ValueError, match=message):
        liger.apply(model_on("cpu"), **switches)


# Copies


def base_weight(model):
    return model.get_decoder().layers[0].mlp.up_proj.base_layer.weight


def loaded(model, **options):
    model.load_state_dict({name: 2 * t for name, t in model.state_dict().items()}, **options)


def merged_and_forgotten(model):
    """Merges as ReLoRA does, so that only the weights' values show the merge."""
    model.merge_adapter()
    for module in model.modules():
        getattr(module, "merged_adapters", []).clear()


CHANGES = {
    "merge": lambda model: model.merge_adapter(),
    "merge without a trace": merged_and_forgotten,
    "load": loaded,
    "load by assignment": lambda model: loaded(model, assign=True),
    "one element of data": lambda model: base_weight(model).data[3, 5].fill_(9),
    "a foreach op": lambda model: torch._foreach_mul_([base_weight(model)], 2),
    "new data": lambda model: setattr(base_weight(model), "data", 2 * base_weight(model).data),
    "another dtype": lambda model: model.half(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_copies_follow_a_change_of_the_weights(change, device, casts):
    stock = with_lora(model_on(device))
    stock.enable_input_require_grads()
    with_copies, without = forced(stock), forced(stock, fp8_copies=False)
    before = step(with_copies)
    casts.clear()
    assert_identical(step(with_copies), before)
    assert (casts, outcomes(with_copies, "fp8_copies")) == ([], {"0": None})
    assert_identical(step(without), before)
    assert len(casts) == 4
    for model in (with_copies, without):
        CHANGES[change](model)
    assert_identical(after := step(with_copies), step(without))
    assert not torch.equal(after["loss"], before["loss"])


def test_copies_that_were_made_again_are_reported(device):
    step(model := forced(with_lora(model_on(device))))
    base_weight(model).data_ptr()
    step(model)
    assert "made again" in outcomes(model, "fp8_copies")["0"]


@pytest.mark.parametrize("unpad", [False, True], ids=["padded", "unpadded"])
def test_a_budget_leaves_the_copies_valid(unpad, device, casts):
    model = forced(with_lora(checkpointed(model_on(device))), unpad=unpad, activation_bytes=1e9)
    for _ in range(3):
        step(model, padded_batch(device, (24, 9, 17)))
    assert (len(casts), outcomes(model, "fp8_copies")) == (4, {"0": None})


def test_two_models_that_share_a_weight_both_notice_a_write(device, casts):
    first = forced(with_lora(model_on(device)))
    second = copy.deepcopy(first, {id(p): p for p in first.parameters()})
    before = [step(model)["loss"] for model in (first, second)]
    base_weight(first).data.mul_(3)
    after = [step(model)["loss"] for model in (first, second)]
    assert before[0] == before[1] != after[0] == after[1]
    casts.clear()
    assert [step(model)["loss"] for model in (first, second)] == after
    assert not casts


@pytest.mark.parametrize("action", [lambda model: model.float(), liger.revert], ids=["move", "revert"])
def test_copies_are_freed_at_once(action, device, monkeypatch):
    made, stack = [], op.stack

    def noted(*arguments):
        data, scales = stack(*arguments)
        made.append(weakref.ref(data.untyped_storage()))
        return data, scales

    monkeypatch.setattr(op, "stack", noted)
    step(model := forced(with_lora(model_on(device))))
    assert [ref() is None for ref in made] == [False] * 4
    action(model)
    gc.collect()
    assert [ref() is None for ref in made] == [True] * 4


def test_only_a_pass_with_gradients_makes_copies(device, casts):
    model, inputs = forced(with_lora(model_on(device))), batch(device)

    @torch.inference_mode()
    def evaluate():
        casts.clear()
        return model(inputs["input_ids"], use_cache=False).logits, len(casts)

    (before, count), _ = evaluate(), step(model)
    assert count == 4
    assert_identical(evaluate()[0], before)
    assert not casts


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_moving_average_is_cast_in_every_forward(mode, device, casts):
    teacher, ids = forced(model_on(device).requires_grad_(False)), batch(device)["input_ids"]
    with mode():
        before = teacher(ids, use_cache=False).logits
        torch._foreach_mul_([p.data for p in teacher.model.layers[0].mlp.parameters()], 2)
        assert not torch.equal(teacher(ids, use_cache=False).logits, before)
    assert len(casts) == 8
    assert "with gradients" in outcomes(teacher, "fp8_copies")["0"]


def test_an_optimizer_ends_the_copies_of_an_interrupted_step(device, casts, tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_substep_end(self, *_, **__):
            raise KeyboardInterrupt

    rows = [{name: t[0] for name, t in batch("cpu", 8).items()}] * 12
    options = {"gradient_accumulation_steps": 3, "use_cpu": device.type == "cpu"}
    args, model = transformers.TrainingArguments(tmp_path, **TRAINING, **options), model_on(device)
    trainer = transformers.Trainer(model, args, train_dataset=rows, callbacks=[Interrupt()])
    liger.apply(trainer, fp8="force", cuda_graphs=False)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
    model.zero_grad()
    casts.clear()
    found = step(model), step(model)
    assert len(casts) == 8
    assert_identical(found[1], step(forced(model)))


def test_weights_in_one_buffer_get_no_copies(device):
    model = with_lora(model_on(device))
    weight = base_weight(model)
    weight.data = torch.cat((weight.data, weight.data))[: len(weight)]
    liger.apply(model, fp8="force")
    step(model)
    assert "share their memory" in outcomes(model, "fp8_copies")["0"]


def test_a_trained_weight_is_cast_in_every_forward(device, casts):
    model = forced(model_on(device))
    assert_identical(step(model), step(model))
    assert (len(casts), outcomes(model, "fp8_copies")) == (8, {})


def test_a_trainer_casts_once_for_the_batches_of_a_step(device, casts, tmp_path):
    stock, counts, weights = model_on(device), [], []
    rows = [{name: t[0] for name, t in batch("cpu", 8).items()}] * 12
    for copies in (True, False):
        options = {"max_steps": 2, "gradient_accumulation_steps": 3, "use_cpu": device.type == "cpu"}
        args = transformers.TrainingArguments(tmp_path, **TRAINING, **options)
        trainer = transformers.Trainer(copy.deepcopy(stock), args, train_dataset=rows)
        liger.apply(trainer, fp8="force", fp8_copies=copies, cuda_graphs=False)
        casts.clear()
        trainer.train()
        counts.append(len(casts))
        weights.append(trainer.model.state_dict())
        for _ in range(2):  # the loop is no longer the trainer's
            step(trainer.model)
        assert len(casts) == counts[-1] + 2 * 4
    assert counts == [2 * 4, 2 * 3 * 4]
    assert_identical(*weights)


@pytest.mark.gpu
def test_a_captured_step_follows_a_change_of_frozen_weights():
    model, ids = forced(with_lora(model_on("cuda"))), batch("cuda")["input_ids"]
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        before = model(ids, use_cache=False).logits
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        logits = model(ids, use_cache=False).logits
    assert "captured graph" in outcomes(model, "fp8_copies")["0"]
    base_weight(model).data.mul_(3)
    graph.replay()
    assert not torch.equal(logits, before)


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "LoRA"])
def test_replayed_graphs_have_the_bits_of_launches(lora):
    from liger.core import graphs

    stock = checkpointed(model_on("cuda", num_hidden_layers=3))
    stock, before = with_lora(stock) if lora else stock, graphs.outcomes["replayed"]
    models = [forced(stock, unpad=True, cuda_graphs=on) for on in (False, True)]
    for lengths in ((60, 50, 40, 33), (9, 4, 7), (60, 58, 9)):
        assert_identical(*(step(model, padded_batch("cuda", lengths)) for model in models))
    assert graphs.outcomes["replayed"] > before
    assert set(outcomes(models[1]).values()) == {None}
