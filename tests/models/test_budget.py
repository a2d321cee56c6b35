"""`activation_bytes`: the same gradients whatever is kept, and no more memory than was allowed."""

import copy
import gc
from types import SimpleNamespace

import pytest
import torch

import liger
from liger.blocks.budget import Budget, Keep
from liger.integrations.checkpointing import SHARE
from support.checkpoints import KINDS
from support.models import assert_same_step, padded_batch, reason_left, small, step, with_lora

#: With `unpad` a dense layer is one segment, and without it attention is a call between two.
routes = pytest.mark.parametrize("unpad", [True, False], ids=["one segment", "with calls"])


@pytest.fixture
def leases(monkeypatch):
    """What each layer was allowed to keep, and its bytes."""
    seen, lease = [], Budget.lease

    def noting(*args):
        found = lease(*args)
        seen.append((found.keep, found.nbytes))
        return found

    monkeypatch.setattr(Budget, "lease", noting)
    return seen


def budgeted(budget, device="cpu", family="qwen3", dtype=torch.float32, lora=None, **switches):
    stock = small(family, device, dtype, num_hidden_layers=4)
    stock.activation_checkpointing_enable()
    stock = stock if lora is None else with_lora(stock, **lora)
    liger.apply(model := copy.deepcopy(stock), activation_bytes=budget, **switches)
    return stock, model


def held(model):
    return vars(model.get_decoder().layers[0])[SHARE].budget._held()


@routes
@pytest.mark.parametrize("family", ["qwen3", "mixtral", "gemma3_text"])
def test_any_budget_gives_the_stock_gradients_within_it(unpad, family, reference_device, leases):
    inputs, kept = padded_batch("cpu"), []
    for budget in (float("inf"), 60_000, 25_000, 15_000):
        stock, model = budgeted(budget, family=family, lora={}, unpad=unpad)
        leases.clear()
        assert_same_step(step(model, inputs), step(stock, inputs))
        assert sum(nbytes for _, nbytes in leases) <= budget
        kept.append([keep for keep, _ in leases])
    assert kept[0] == [Keep.ALL] * 4
    assert Keep.ALL not in kept[-1]
    assert kept[1][0] <= kept[1][-1]


def test_attention_is_kept_first_in_long_sequences(device, leases):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    inputs, results = padded_batch(device, (60, 4)), []
    for budget in (None, 4 * 64 * 32 * dtype.itemsize * 2.3):
        torch.manual_seed(0)
        results.append(step(budgeted(budget, device, dtype=dtype, unpad=True)[1], inputs))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert [keep for keep, _ in leases] == [Keep.ATTENTION] * 4


@routes
def test_what_is_kept_is_not_recomputed(unpad, triton_device, launches):
    _, model = budgeted(float("inf"), triton_device, unpad=unpad)
    loss = model(**padded_batch(triton_device)).loss
    launches.clear()
    loss.backward()
    assert launches
    assert not launches["norm._forward"]


@routes
def test_dropout_draws_the_same_whatever_is_kept(unpad, reference_device):
    results = []
    for budget in (None, float("inf")):
        torch.manual_seed(0)
        results.append(
            step(budgeted(budget, lora={"lora_dropout": 0.3}, unpad=unpad)[1], padded_batch("cpu"))
        )
    assert_same_step(*results)


@routes
def test_two_forwards_share_the_budget_and_backward_frees_it(unpad, reference_device):
    (stock, model), inputs = budgeted(80_000, unpad=unpad), padded_batch("cpu")
    gc.disable()
    try:
        loss = model(**inputs).loss
        first = held(model)
        loss = loss + model(**inputs).loss
        assert (
            40_000 < first < held(model) <= 80_000 + 4 * 27 * 32 * 4
        )  # the CPU has nowhere to put the inputs
        loss.backward(retain_graph=True)
        loss.backward()
        assert held(model) == 0
        model(**inputs)
        assert held(model) == 0
    finally:
        gc.enable()
    expected = step(stock, inputs)
    assert_same_step({"loss": loss / 2, **{n: p.grad / 4 for n, p in model.named_parameters()}}, expected)


def test_the_report_says_why_it_does_not_apply(reference_device):
    _, model = budgeted(1e9)
    KINDS["reentrant"](model)
    step(model)
    assert "reentrant" in reason_left(model, "activation_bytes")
    model.activation_checkpointing_disable()
    step(model)
    assert reason_left(model, "activation_bytes") == "gradient checkpointing is off"


@pytest.mark.parametrize("budget", ["8GB", -1, float("nan"), True, [1], torch.tensor(1)], ids=repr)
def test_a_budget_that_is_no_size_changes_nothing(budget):
    model = small("llama")
    with pytest.raises(ValueError, match=r"activation_bytes is .*, expected a number of bytes"):
        liger.apply(model, activation_bytes=budget)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.gpu
@routes
@pytest.mark.parametrize("inputs_kept", [0, 2])
def test_a_budget_below_the_inputs_moves_them_to_the_host(unpad, inputs_kept, leases):
    inputs, results, memory = padded_batch("cuda", (128, *[64] * 62)), [], []
    tokens = 4096 if unpad else 63 * 128
    for budget in (None, inputs_kept * tokens * 32 * 2):
        torch.manual_seed(0)
        _, model = budgeted(budget, "cuda", dtype=torch.bfloat16, unpad=unpad)
        results.append(step(model, inputs))
        before, loss = torch.cuda.memory_allocated(), model(**inputs).loss
        memory.append(torch.cuda.memory_allocated() - before)
        del loss
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert [keep for keep, _ in leases[:4]] == [Keep.NOTHING] * (4 - inputs_kept) + [Keep.INPUT] * inputs_kept
    assert memory[0] - memory[1] >= (3 - inputs_kept) * tokens * 32 * 2


@pytest.mark.gpu
def test_auto_waits_for_the_optimizer_and_leaves_room_for_a_long_batch(leases, monkeypatch):
    _, model = budgeted("auto", "cuda", dtype=torch.bfloat16, unpad=True)
    optimizer, short = torch.optim.AdamW(model.parameters()), padded_batch("cuda")
    torch.cuda.reset_peak_memory_stats()
    step(model, short)
    assert "until the optimizer has its state" in reason_left(model, "activation_bytes")
    optimizer.step()
    transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    unused = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (20 * transient + (1 << 20) - unused, 1 << 40))
    for inputs, keep in ((short, Keep.ALL), (padded_batch("cuda", (64, *[63] * 499)), Keep.INPUT)):
        leases.clear()
        step(model, inputs)
        assert {kept for kept, _ in leases} == {keep}


def test_auto_remembers_a_peak_that_a_callback_resets(monkeypatch):
    """On a pretended device of 1000 bytes, where 100 stay allocated and a step needs 800 more."""
    peak = 900
    for name, answer in {
        "max_memory_allocated": lambda *_: peak,
        "memory_allocated": lambda *_: 100,
        "memory_reserved": lambda *_: 100,
        "mem_get_info": lambda *_: (900, 1000),
        "get_per_process_memory_fraction": lambda *_: 1.0,
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    budget, x = Budget(None), SimpleNamespace(shape=torch.Size((1, 4, 8)), nbytes=1, is_cuda=True, device=0)
    budget.lease(x, {Keep.ALL: 300}, 1, 4)
    torch.optim.SGD([torch.zeros(1)]).step()
    peak = 100
    assert [budget.lease(x, {Keep.ALL: size}, 1, 4).keep for size in (300, 50)] == [Keep.INPUT, Keep.ALL]
