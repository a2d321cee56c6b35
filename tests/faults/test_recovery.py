"""A call that fails leaves nothing behind, and a long run holds no more than a short one."""

import gc
import inspect
import itertools
import random
import re
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import liger
from liger.core import registry
from support.compare import assert_identical, run
from support.models import batch, small, step
from support.table import OPS, every_op, every_public_op

HEADS = {name: op for name, op in OPS.items() if "scratch_bytes" in inspect.signature(op.bare).parameters}


class RunsOut(TorchDispatchMode):
    """Among PyTorch's usual ops that allocate, the one of that number fails for want of memory."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if re.search("empty|mm|sum|where", function.__name__):
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError
        return function(*args, **(kwargs or {}))


@pytest.fixture
def after_each_failure(monkeypatch):
    """Yields a work's results after it has failed at one place, for places all along it."""
    monkeypatch.setattr(registry, "_needs_dispatcher", lambda *_: False)  # a mode does not see inside an op

    def results(work, places):
        with RunsOut(-1) as counter:
            work()
        count = -1 - counter.left
        for number in range(1, count, max(1, count // places)):
            with pytest.raises(torch.OutOfMemoryError), RunsOut(number):
                work()
            yield work()

    return results


@every_op
@pytest.mark.sampled(one_in=16, each_op=False)
def test_an_op_is_right_after_memory_ran_out_in_it(op, device, after_each_failure):
    inputs = op.inputs(device, leading=(2, 2))
    expected = op.check(inputs)
    for results in after_each_failure(partial(run, op.ours, inputs), 4):
        assert_identical(results, expected)


@pytest.mark.parametrize("model_type", ["qwen3", pytest.param("qwen3_moe", marks=pytest.mark.long)])
def test_a_model_is_right_after_memory_ran_out_in_it(model_type, reference_device, after_each_failure):
    model = small(model_type, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    liger.apply(model)
    expected, ids = step(model), batch("cpu")["input_ids"]
    for results in after_each_failure(partial(step, model), 25):
        assert_identical(results, expected)
    for logits in after_each_failure(lambda: (step(model), model(ids).logits)[1], 5):
        assert type(logits) is torch.Tensor


@pytest.mark.gpu
def test_a_model_is_right_after_a_batch_that_the_device_cannot_hold():
    model = small("qwen3", "cuda", torch.bfloat16)
    liger.apply(model)
    expected, inputs = step(model), batch("cuda")
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (256 << 20)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            step(model, {name: t.repeat(30_000, 1) for name, t in inputs.items()})
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.testing.assert_close(step(model), expected)


@every_public_op
@pytest.mark.sampled(one_in=16, each_op=False)
def test_an_op_is_right_after_a_refused_argument(op, device):
    inputs = op.inputs(device)
    for name, t in inputs.items():
        with pytest.raises(TypeError, match=name):
            op.ours(**{**inputs, name: t.to(torch.complex64)})
    op.check(inputs)


def test_a_model_is_right_after_refused_labels(reference_device):
    model = small("qwen3")
    liger.apply(model)
    expected, inputs = step(model), batch("cpu")
    for labels, error in ((inputs["labels"].float(), TypeError), (inputs["labels"] + 1000, ValueError)):
        with pytest.raises(error, match="target"):
            step(model, {**inputs, "labels": labels})
        assert type(model(inputs["input_ids"]).logits) is torch.Tensor
        assert_identical(step(model), expected)


@pytest.mark.parametrize("op", HEADS.values(), ids=HEADS)
def test_too_small_a_budget_names_the_smallest_that_works(op, device):
    inputs = op.inputs(device, leading=(3,))

    def within(budget):
        return op._replace(options={**op.options, "scratch_bytes": budget})

    with pytest.raises(ValueError, match="scratch_bytes is 1, expected at least") as refusal:
        run(within(1).ours, inputs)
    least = int(re.search(r"at least (\d+)", str(refusal.value))[1])
    with pytest.raises(ValueError, match=f"expected at least {least}"):
        run(within(least - 1).ours, inputs)
    within(least).check(inputs, factors={"dweight": 2.5})


def held():
    """Python's objects, and the bytes that the GPU's allocator has given out and has taken."""
    gc.collect()
    return len(gc.get_objects()), torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@pytest.mark.parametrize(
    ("where", "steps"), [("cpu", 60), pytest.param("cuda", 2000, marks=pytest.mark.gpu)], ids=["cpu", "cuda"]
)
def test_memory_stays_flat_over_changing_lengths(where, steps, reference_device, monkeypatch):
    from liger.core import bound
    from liger.core.kernels import launch

    monkeypatch.setattr("liger.blocks.recompute._MIN_BYTES", 0)
    monkeypatch.setattr(launch, "_compiled", {})
    model = small("qwen3", where, torch.bfloat16, hidden_size=64, head_dim=16)
    liger.apply(model, scratch_bytes=1 << 17)
    optimizer, draw = torch.optim.AdamW(model.parameters(), 1e-3), random.Random(0)
    longest, marks, losses = (600 if where == "cuda" else 30), [], torch.zeros(steps, device=where)
    for i in range(steps):
        ids = torch.arange(draw.randint(2, longest) if i % 25 else longest, device=where).repeat(2, 1) % 90
        losses[i] = step(model, {"input_ids": ids, "labels": ids})["loss"]
        optimizer.step()
        if (i + 1) % (steps // 4) == 0:
            del ids
            remembered = len(launch._compiled)
            launch._compiled.clear()  # these have bounds of their own
            bound.forget()
            marks.append(held())
    assert losses[-1] < losses[0] - 1
    assert 0 < remembered <= 4096 or where == "cpu"
    for (objects, allocated, reserved), later in itertools.pairwise(marks[1:]):
        assert later[0] < objects + steps // 4, marks
        assert later[1] <= allocated, marks
        assert later[2] <= reserved + (2 << 20), marks  # one block of the allocator
