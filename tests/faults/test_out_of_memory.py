"""Memory runs out in the middle of a step, at one allocation after another: the next step is right.

`test_recovery.py` injects its failures with a dispatch mode, under which launches are neither recorded nor
replayed, and CUDA graphs are off. Here a profiling function injects them, which changes no path.
"""

import contextlib
import copy
import gc
import re
import sys

import pytest
import torch

import liger
from liger.core import accumulation, bound, graphs
from support.checkpoints import KINDS
from support.compare import assert_identical
from support.models import assert_same_step, padded_batch, quantized, reason_left, small, step, with_lora

ALLOCATES = re.compile(
    r"empty|zeros|mm_?$|^(linear|cat|clone|to|sum|index_select|scaled_dot_product_attention)$"
)


class Allocations:
    """Counts the calls that allocate while `when()` holds. The one numbered `failing` runs out of memory."""

    def __init__(self, failing=None, when=lambda: True):
        self.failing, self.when, self.count = failing, when, 0

    def __call__(self, frame, event, function):
        if event != "c_call" or not ALLOCATES.search(function.__name__):
            return
        if frame.f_globals.get("__name__", "").startswith(("triton", "numpy", "support")) or not self.when():
            return
        self.count += 1
        if self.count - 1 == self.failing:
            if torch.cuda.is_available():  # the allocator's own failure, with all that it tries first
                torch.empty(1 << 42, dtype=torch.uint8, device="cuda")
            raise torch.OutOfMemoryError

    @contextlib.contextmanager
    def watching(self):
        with torch.autograd.set_multithreading_enabled(False):  # a profiling function belongs to one thread
            sys.setprofile(self)
            try:
                yield self
            finally:
                sys.setprofile(None)


def runs_out(work, allocations):
    """Whether the error reached the caller. `pytest.raises` would keep the failed step's frames alive."""
    try:
        with allocations.watching():
            work()
    except torch.OutOfMemoryError:
        return True
    return False


def places(work, most, when=lambda: True):
    """The numbers of up to `most` allocations, all along `work`."""
    with Allocations(when=when).watching() as counted:
        work()
    assert counted.count > 10
    return sorted({round(i * (counted.count - 1) / (most - 1)) for i in range(most)})


def live_tensors():
    return sum(type(found) is torch.Tensor for found in gc.get_objects())


def prepared(device, family="qwen3", adapter=None, checkpointing=None, dtype=torch.float32, **options):
    experts = {"num_local_experts": 4, "output_router_logits": True} if family == "mixtral" else {}
    model = small(family, device, dtype, hidden_size=64, **experts, **options)
    if checkpointing:
        KINDS[checkpointing](model)
    return model if adapter is None else adapter(model)


def with_dropout(model):
    return with_lora(model, lora_dropout=0.3)


def with_qlora(model):
    return with_lora(quantized(model))


#: The options of `prepared`, and the switches of `apply`.
SETUPS = {
    "all weights": ({}, {}),
    "checkpointed": ({"checkpointing": "stock"}, {"any_loss": True}),
    "LoRA, reentrant": ({"adapter": with_lora, "checkpointing": "reentrant"}, {}),
    "unpadded, a budget": ({"checkpointing": "stock"}, {"unpad": True, "activation_bytes": 80_000}),
    "LoRA, a budget": ({"adapter": with_lora, "checkpointing": "stock"}, {"activation_bytes": 120_000}),
    "QLoRA, unpadded": ({"adapter": with_qlora, "checkpointing": "stock"}, {"unpad": True}),
    "experts, unpadded": ({"family": "mixtral", "checkpointing": "stock"}, {"unpad": True}),
}


def accumulated(model):
    """Two micro-batches. The second one's GEMMs add to `.grad`, as under a trainer."""
    model.zero_grad()
    losses = []
    for seed in range(2):
        loss = model(**padded_batch(model.device, seed=seed), use_cache=False).loss
        with accumulation.in_place():
            loss.backward()
        losses.append(loss.detach())
    return {"loss": sum(losses), **{n: p.grad for n, p in model.named_parameters() if p.grad is not None}}


@pytest.fixture(autouse=True)
def _same_allocations_in_each_step(monkeypatch):
    """No launch is recorded unless a test asks for that. Rotated q and k are recomputed, however small."""
    monkeypatch.setattr(bound, "RECORD_AT_CALL", 1 << 30)
    monkeypatch.setattr("liger.blocks.recompute._MIN_BYTES", 0)


@pytest.fixture
def most_places(request):
    return 40 if request.config.getoption("long") else 8


@pytest.fixture
def without_collector():
    """A failed step has to give its memory back at once: a retry cannot wait for Python's cycle collector."""
    gc.disable()
    yield
    gc.enable()


#: On a CPU, variable-length attention reads its bounds on the host: an unpadded dense layer is not replayed.
CASES = [
    (setup, launches_are)
    for setup, (options, switches) in SETUPS.items()
    for launches_are in ("launched", "recorded", "replayed")
    if launches_are == "launched" or "unpad" not in switches or "family" in options
]


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize(("setup", "launches_are"), CASES)
def test_the_next_step_is_right(
    setup, launches_are, reference_device, most_places, monkeypatch, without_collector
):
    if launches_are != "launched":
        monkeypatch.setattr(bound, "RECORD_AT_CALL", 1)
    options, switches = SETUPS[setup]
    stock = prepared(reference_device, **options)
    liger.apply(model := copy.deepcopy(stock), **switches)
    expected = accumulated(model)
    assert_same_step(expected, accumulated(stock))
    report = liger.report(model)
    assert {"fusions", *switches} - {"any_loss"} <= {entry.op for entry in report.swapped}, str(report)

    def work():
        if launches_are == "recorded":
            bound.forget()
        accumulated(model)

    numbers = places(work, most_places)
    tensors = live_tensors()
    for number in numbers:
        assert runs_out(work, Allocations(number)), number
        replays = bound.outcomes["replayed"]
        assert_identical(accumulated(model), expected)
        assert (bound.outcomes["replayed"] > replays) == (launches_are != "launched"), number
        assert liger.report(model) == report, number
        assert live_tensors() <= tensors, number
        assert torch.is_autocast_cache_enabled(), number  # a recording switches it off


@pytest.mark.parametrize("setup", ["checkpointed", "experts, unpadded"])
def test_memory_runs_out_in_the_first_step(setup, reference_device, most_places):
    """That step makes the plans, and probes whether the padding matters to the experts."""
    options, switches = SETUPS[setup]
    model, inputs = prepared(reference_device, **options), padded_batch(reference_device)
    liger.apply(model, **switches)
    expected, report = step(model, inputs), liger.report(model)
    liger.apply(model, **switches)
    for number in places(lambda: step(model, inputs), most_places):
        liger.apply(model, **switches)
        assert runs_out(lambda: step(model, inputs), Allocations(number)), number
        assert_identical(step(model, inputs), expected)
        assert liger.report(model) == report, number


@pytest.mark.parametrize("setup", ["all weights", "unpadded, a budget", "LoRA, a budget", "checkpointed"])
def test_a_failed_backward_can_be_repeated(setup, reference_device, most_places):
    options, switches = SETUPS[setup]
    liger.apply(model := prepared(reference_device, **options), **switches)
    trained, inputs = [p for p in model.parameters() if p.requires_grad], padded_batch(reference_device)

    def backward():
        return torch.autograd.grad(loss, trained, retain_graph=True)

    loss = model(**inputs, use_cache=False).loss
    expected = backward()
    loss = None  # it holds its share of the budget
    loss = model(**inputs, use_cache=False).loss
    for number in places(backward, most_places):
        loss = None
        loss = model(**inputs, use_cache=False).loss
        assert runs_out(backward, Allocations(number)), number
        assert_identical(backward(), expected)


# On a GPU. One sequence fits one tile of attention, whose gradient then has no atomics to differ by.

ON_A_GPU = {
    "all weights": ({}, {}),
    "LoRA with dropout": ({"adapter": with_dropout, "checkpointing": "stock"}, {}),
    "QLoRA, a budget": ({"adapter": with_qlora, "checkpointing": "stock"}, {"activation_bytes": 4e5}),
    "offloaded": ({"checkpointing": "stock"}, {"activation_bytes": 0}),
}


class OnGpu:
    """A model, and the results of an undisturbed step without graphs."""

    def __init__(self, setup):
        options, self.switches = ON_A_GPU[setup]
        self.model = prepared("cuda", dtype=torch.bfloat16, num_hidden_layers=3, **options)
        self.inputs = padded_batch("cuda")
        self.apply(cuda_graphs=False)
        self.expected = self.step()

    def apply(self, cuda_graphs=True):
        """This drops the model's graphs."""
        liger.apply(self.model, unpad=True, cuda_graphs=cuda_graphs, **self.switches)

    def step(self):
        torch.manual_seed(1)
        return step(self.model, self.inputs)

    def check_step(self):
        assert_identical(self.step(), self.expected)


@pytest.mark.gpu
@pytest.mark.parametrize("setup", ON_A_GPU)
def test_a_step_whose_capture_fails_is_right_and_so_is_the_next(setup):
    run, capturing = OnGpu(setup), torch.cuda.is_current_stream_capturing
    run.apply()
    for number in places(run.check_step, 10, capturing):  # in the captures of forward and of backward
        run.apply()
        assert not runs_out(run.check_step, Allocations(number, capturing)), number
        assert not capturing(), number
        run.check_step()
        assert reason_left(run.model, "cuda_graphs").startswith("a capture failed: CUDA out of memory"), (
            number
        )
    torch.rand(1, device="cuda")  # a generator that is left in capture mode refuses this
    run.apply()
    run.check_step()
    assert reason_left(run.model, "cuda_graphs") is None


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["recorded launches", "replayed launches", "new graphs", "replayed graphs"])
@pytest.mark.parametrize("setup", ON_A_GPU)
def test_on_a_gpu_the_next_step_is_right(setup, mode, monkeypatch):
    monkeypatch.setattr(bound, "RECORD_AT_CALL", 1)
    run = OnGpu(setup)
    run.apply(cuda_graphs="graphs" in mode)
    run.check_step()
    run.check_step()

    def start():
        if mode == "recorded launches":
            bound.forget()
        elif mode == "new graphs":
            run.apply()

    def outside_captures():
        return torch.cuda.current_stream() == torch.cuda.default_stream()

    start()
    for number in places(run.step, 10, outside_captures):
        start()
        assert runs_out(run.step, Allocations(number, outside_captures)), number
        outcomes = graphs.outcomes if "graphs" in mode else bound.outcomes
        replays = outcomes["replayed"]
        run.check_step()
        assert outcomes["replayed"] > replays, number


@pytest.mark.gpu
def test_a_call_whose_first_launch_failed_is_launched_again_before_its_capture():
    """Kernels that the launch did not reach would otherwise be compiled and loaded inside the capture."""
    x, captured = torch.ones(4, device="cuda"), []

    def function(settings, tensors):
        captured.append(torch.cuda.is_current_stream_capturing())
        if len(captured) == 1:
            raise torch.OutOfMemoryError
        return [2 * tensors[0]]

    launcher = graphs.Graphs(x.device)
    with torch.no_grad():
        with pytest.raises(torch.OutOfMemoryError):
            launcher(function, None, [x])
        assert [launcher(function, None, [x])[0].sum().item() for _ in range(3)] == [8] * 3
    assert captured == [False, False, True]
