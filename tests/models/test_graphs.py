"""`cuda_graphs`: a replayed model equals one without graphs bit for bit, whatever happens between calls."""

import copy
import threading

import pytest
import torch

import liger
from liger.core import graphs
from support.compare import assert_identical
from support.models import padded_batch, quantized, reason_left, small, step, with_lora

# One sequence fits one tile of attention, whose gradient then has no atomics to differ by.
BATCHES = [(60, 50, 40, 33), (9, 4, 7), (60, 58, 9), (9, 5, 7)]


@pytest.fixture
def replays(monkeypatch):
    monkeypatch.setattr(graphs, "_OWN_COPY_BYTES", 1 << 14)
    graphs.outcomes.clear()
    return graphs.outcomes


def both(prepare=with_lora, checkpointing=True, **switches):
    """Two equal models: one without CUDA graphs, and one with them."""
    base = small("qwen3", "cuda", torch.bfloat16, num_hidden_layers=3, hidden_size=64)
    if checkpointing:
        base.activation_checkpointing_enable()
    models = (base := prepare(base)), copy.deepcopy(base)
    for model, on in zip(models, (False, True)):
        liger.apply(model, unpad=True, cuda_graphs=on, **switches)
    return models


def batches():
    return [padded_batch("cuda", lengths, seed=seed) for seed, lengths in enumerate(BATCHES)]


def assert_alike(models, action, replays):
    results = [torch.manual_seed(1) and action(model) for model in models]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert replays["replayed"]


def steps(model):
    return [step(model, inputs) for inputs in batches()]


SETUPS = {
    "LoRA": {},
    "all weights": {"prepare": lambda model: model},
    "dropout": {"prepare": lambda model: with_lora(model, lora_dropout=0.3)},
    "QLoRA": {"prepare": lambda model: with_lora(quantized(model))},
    "no checkpointing": {"checkpointing": False},
    "a budget": {"activation_bytes": 4e5},
    "offloaded": {"activation_bytes": 0},
}


@pytest.mark.gpu
@pytest.mark.parametrize("setup", SETUPS)
def test_steps_of_several_lengths(setup, replays):
    models = both(**SETUPS[setup])
    assert_alike(models, steps, replays)
    assert (reason_left(models[1], "cuda_graphs"), replays["replayed"] > replays["captured"]) == (None, True)


def accumulated(model):
    for inputs in batches():
        model(**inputs).loss.backward()
    return [p.grad for p in model.parameters()]


def one_backward(model):
    with torch.autocast("cuda", torch.bfloat16):
        sum(model(**inputs).loss for inputs in batches()).backward()
    return [p.grad for p in model.parameters()]


def evaluated_between(model):
    first, second, *_ = batches()
    loss = model(**first).loss
    with torch.no_grad():
        others = [model.eval()(**inputs).loss for inputs in (first, second)]
    with torch.inference_mode():
        others.append(model(**first).loss.clone())
    model.train()
    loss.backward()
    return others, [p.grad for p in model.parameters()]


def changed_between(model):
    results = [steps(model)]
    for parameter in model.parameters():
        parameter.data = 1.5 * parameter.data
    results.append(steps(model.cpu().cuda()))
    model.add_adapter("other", model.peft_config["default"])
    model.set_adapter("other")
    results.append(steps(model))
    model.load_state_dict({name: 0.5 * t for name, t in model.state_dict().items()})
    with model.disable_adapter(), torch.no_grad():
        results.append(model(**batches()[0]).loss)
    return results, steps(model)


def on_another_stream_and_thread(model):
    results = [steps(model)]

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            results.append(model(**batches()[0]).loss.item())

    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert len(results) == 2
    return results


@pytest.mark.gpu
@pytest.mark.parametrize(
    "action", [accumulated, one_backward, evaluated_between, changed_between, on_another_stream_and_thread]
)
def test_between_the_calls(action, replays):
    assert_alike(both(), action, replays)


@pytest.mark.gpu
def test_a_batch_without_padding_is_replayed_too(replays):
    _, model = both()
    inputs = padded_batch("cuda", (50,))
    first, second = step(model, inputs), step(model, inputs)
    assert_identical(second, first)
    assert reason_left(model, "cuda_graphs") is None
    assert replays["captured"] == 2


@pytest.mark.gpu
def test_beyond_the_cap_it_launches(replays, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    assert_alike(models := both(), steps, replays)
    assert replays["captured"] == 2
    assert "2 graphs are the most" in reason_left(models[1], "cuda_graphs")


@pytest.mark.gpu
def test_after_a_failed_capture_it_launches_and_says_so(replays, monkeypatch):
    models, empty_like = both(), torch.empty_like

    def failing(*args, **kwargs):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return empty_like(*args, **kwargs)

    monkeypatch.setattr(torch, "empty_like", failing)
    torch.testing.assert_close(*map(steps, models), rtol=0, atol=0)
    assert reason_left(models[1], "cuda_graphs") == "a capture failed: CUDA out of memory"


@pytest.mark.gpu
def test_memory_stays_flat_and_revert_returns_it(replays):
    _, model = both()
    reserved = []
    for _ in range(4):
        steps(model)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]
    pools = {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}
    liger.revert(model)
    assert {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} < pools


def test_without_a_gpu_the_report_says_so(reference_device):
    liger.apply(model := small("llama"), cuda_graphs=True)
    step(model)
    assert reason_left(model, "cuda_graphs") == "they need a CUDA device"
