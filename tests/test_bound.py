"""Bound launches give what their function gives, bit for bit, and do not run its Python."""

import contextlib
import gc
import threading
import weakref
from collections import Counter

import pytest
import torch
import triton
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode
from triton import knobs

from liger import functional
from liger.blocks import projection
from liger.core import bound as module
from liger.core import recorder
from liger.core.bound import bound
from liger.core.kernels import launch
from liger.core.replay import scratch
from liger.ops.gemm.ragged_dispatch import ragged_backend
from liger.ops.gemm.ragged_reference import Groups
from support import bodies
from support.layouts import lazily_negated
from support.projections import Case, read

pytestmark = pytest.mark.every_case


@pytest.fixture(autouse=True)
def outcomes(monkeypatch):
    """With grad mode off, each signature is recorded at its first call."""
    monkeypatch.setattr(module, "RECORD_AT_CALL", 1)
    monkeypatch.setattr(module, "outcomes", Counter())
    module.forget()
    with torch.no_grad():
        yield module.outcomes
    module.forget()


def check(function, tensors, settings=None):
    results, expected = bound(function, settings, tensors), function(settings, tensors)
    assert type(results) is type(expected)
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert torch.equal(ours, theirs)
            facts = [(t.dtype, t.stride(), t._is_view(), t.requires_grad) for t in (ours, theirs)]
            assert facts[0] == facts[1]
    return results


def gated(_, tensors):
    x, weight = tensors
    return [functional.swiglu(*x.mm(weight.t()).chunk(2, -1)), functional.swiglu(x, x)]


def gated_inputs(device, tokens=4):
    return [torch.randn(tokens, 16, device=device), torch.randn(32, 16, device=device)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_is_replayed_on_new_tensors(mode, device, outcomes):
    s = bodies.Layer(16, torch.bfloat16)
    with mode():
        for _ in range(2):
            tensors = bodies.layer_inputs(s, device)
            check(bodies.backward, [*tensors, *check(bodies.forward, tensors, s)], s)
    assert outcomes == {"recorded": 2, "replayed": 2}


def test_a_replay_runs_none_of_the_functions_python_and_all_its_launches(triton_device, launches):
    calls = []

    def noted(settings, tensors):
        calls.append(settings)
        return gated(settings, tensors)

    for _ in range(3):
        bound(noted, "settings", gated_inputs(triton_device))
    assert (calls, launches["glu._glu"]) == (["settings"], 6)


def shifted(x, by):
    return torch.cat((x.new_zeros(by), x.flatten()))[by:].view(x.shape)


CHANGES = {
    "tokens": lambda x, w: [x[:3].clone(), w],
    "strides": lambda x, w: [x.t().contiguous().t(), w],
    "dtype": lambda x, w: [x.half(), w.half()],
    "alignment": lambda x, w: [shifted(x, 1), w],
    "parameter": lambda x, w: [x, torch.nn.Parameter(w)],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_other_tensors_get_a_recording_of_their_own(change, triton_device, outcomes):
    for _ in range(2):
        check(gated, gated_inputs(triton_device))
        check(gated, change(*gated_inputs(triton_device)))
    assert outcomes == {"recorded": 2, "replayed": 2}


def test_a_tensor_given_twice_or_not_at_all(outcomes):
    def difference(_, tensors):
        first, *rest = tensors
        return [first - sum(t for t in rest if t is not None)]

    a, b, c = (torch.randn(4) for _ in range(3))
    for tensors in ([a, a, b], [a, b, c], [a, b, None], [a, None, b], [a, b]) * 2:
        check(difference, tensors)
    assert outcomes == {"recorded": 5, "replayed": 5}


def test_views_follow_their_inputs_offset(triton_device, outcomes):
    def views(_, tensors):
        (x,) = tensors
        y = functional.swiglu(x[1:3], x[2:])
        return x, x[1:, ::2], x[2].exp(), y, y[1].detach(), y.view(torch.int32)[:, 1:], x.detach().t()

    for offset in (4, 0, 64):
        x = shifted(torch.randn(4, 16, device=triton_device), offset).detach().requires_grad_()
        results = check(views, [x])
        assert results[0] is x
        assert results[1].data_ptr() == x[1].data_ptr()
        results[4].zero_()
        assert results[3]._version == results[4]._version > 0  # autograd would notice that write
    assert outcomes == {"recorded": 1, "replayed": 2}


def test_a_lazily_negated_tensor_has_a_recording_of_its_own(triton_device, outcomes):
    def gated(_, tensors):
        return [functional.swiglu(tensors[0][1:], tensors[0][:-1]), tensors[0][1:] + 1]

    x = torch.randn(4, 16, device=triton_device)
    for given in (lazily_negated(x), x) * 2:
        check(gated, [given])
    assert outcomes == {"recorded": 2, "replayed": 2}


def many_ops(_, tensors):
    a, b, total = tensors
    out = a.new_empty(8, 4)
    torch.mm(a, b, out=out[:4])
    torch.addmm(a[0], a, b.t(), beta=0.5, alpha=2, out=out[4:])
    total[1:].add_(out[:3], alpha=3).mul_(2)
    joined = torch.cat((a, out), 0, out=a.new_empty(12, 4))
    joined[0].zero_(), joined[1].fill_(2), joined[2].copy_(b[:, 0]), joined[4:8].addmm_(a, b)
    sums = joined.sum(0), joined.sum((0, 1), keepdim=True, dtype=torch.float64), joined.sum()
    written = torch.add(a, b, out=a.new_empty(4, 4)), torch.mul(a, 2, out=a.new_empty(4, 4))
    more = torch.sum(a, 1, out=a.new_empty(4)), a[None].bmm(b[None]), torch.cat([a, b], 1), *a.max(0)
    return [joined.half(), a.t().contiguous(), a.t().reshape(-1), a * b + 1, *sums, *written, *more, None]


def test_pytorchs_ops_and_their_writes(triton_device, outcomes):
    for _ in range(2):
        a, b, total = (torch.randn(4, 4, device=triton_device) for _ in range(3))
        check(many_ops, [a, b, total.clone()])
        expected, version = total.clone(), total._version
        many_ops(None, [a, b, expected]), bound(many_ops, None, [a, b, total])
        assert torch.equal(total, expected)
        assert total._version > version
    assert outcomes == {"recorded": 1, "replayed": 3}


@pytest.mark.gpu
def test_wide_products(outcomes):
    def wide(_, tensors):
        out = torch.mm(*tensors, out_dtype=torch.float32)
        torch.addmm(out, *tensors, out_dtype=out.dtype, out=out)
        return [out, torch.mm(*tensors, out_dtype=out.dtype, out=torch.empty_like(out))]

    for _ in range(2):
        check(wide, [torch.randn(16, 16, device="cuda").bfloat16() for _ in range(2)])
    assert outcomes == {"recorded": 1, "replayed": 1}


def test_autocast_around_and_inside(triton_device, outcomes):
    def mixed(_, tensors):
        x, weight = tensors
        with torch.autocast(x.device.type, enabled=False):
            wide = x.mm(weight.t())
        return [wide, torch.nn.functional.linear(x, weight)]

    for dtype in (torch.bfloat16, torch.float16, None) * 2:
        x, weight = gated_inputs(triton_device)
        with torch.autocast(triton_device.type, dtype, enabled=dtype is not None):
            torch.nn.functional.linear(x, weight.requires_grad_())  # autocast keeps that cast
            results = check(mixed, [x, weight])
        assert [t.dtype for t in results] == [torch.float32, dtype or torch.float32]
    assert outcomes == {"recorded": 3, "replayed": 3}


def test_a_function_that_reads_the_gemms_precision(outcomes):
    def by_precision(_, tensors):
        return [tensors[0] * len(torch.backends.cuda.matmul.fp32_precision.strip("e"))]

    for precision in ("ieee", "tf32") * 2:
        torch.backends.cuda.matmul.fp32_precision = precision
        check(by_precision, [torch.ones(2)])
    assert outcomes == {"recorded": 2, "replayed": 2}


def test_descriptors_and_kernels_that_are_not_remembered(triton_device, outcomes):
    def others(_, tensors):
        x, weight, used = tensors
        out = x.new_empty(1, len(x), len(weight))
        ragged_backend(x).multiply(x, weight.t()[None], Groups(used), out)
        return [out, functional.sparsemax(x)]

    for _ in range(2):
        check(others, [*gated_inputs(triton_device), torch.full((1,), 4, device=triton_device).int()])
    assert outcomes == {"recorded": 1, "replayed": 1}


def test_an_unknown_tritons_launches_are_replayed_through_it(triton_device, launches, outcomes, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "4.0.0")
    monkeypatch.setattr(launch, "_compiled", {})
    for _ in range(2):
        check(gated, gated_inputs(triton_device))
    assert (outcomes["replayed"], launches["glu._glu"], launch._compiled) == (1, 8, {})


HIDDEN = torch.ones(3)
UNRECORDABLE = {
    "reads a value on the host": lambda x: x * x.sum().item(),
    "nonzero": lambda x: x.nonzero(),
    "neither an input nor made by an op": lambda x: x + HIDDEN,
    "sets a tensor's layout": lambda x: x.clone().unsqueeze_(0),
    "resized its output": lambda x: torch.add(x, x, out=x.new_empty(0)),
    "an offset into a storage": lambda x: x.as_strided((1,), (1,), 1),
    "on another device": lambda x: x + len(x.new_empty(3, device="meta")),
}


@pytest.mark.parametrize(("reason", "step"), UNRECORDABLE.items(), ids=UNRECORDABLE)
def test_what_cannot_be_recorded_is_called(reason, step, outcomes):
    def function(_, tensors):
        return [step(tensors[0]).exp()]

    for _ in range(3):
        check(function, [torch.randn(3).relu()])
    assert [(reason in outcome, count) for outcome, count in outcomes.items()] == [(True, 1)]


@contextlib.contextmanager
def launch_hook():
    knobs.runtime.launch_enter_hook.add(hook := lambda metadata: None)
    try:
        yield
    finally:
        knobs.runtime.launch_enter_hook.remove(hook)


@pytest.mark.parametrize(
    "watcher", [lambda: FlopCounterMode(display=False), TorchFunctionMode, torch.enable_grad, launch_hook]
)
def test_a_watched_call_is_not_replayed(watcher, triton_device, outcomes, monkeypatch):
    monkeypatch.setattr(
        TorchFunctionMode, "__torch_function__", lambda _, f, t, a=(), k=None: f(*a, **k or {})
    )
    check(gated, gated_inputs(triton_device))
    with watcher():
        check(gated, gated_inputs(triton_device))
    assert outcomes == {"recorded": 1}


def test_subclasses_meta_tensors_and_the_compiler_get_the_function(outcomes):
    def doubled(_, tensors):
        return [2 * tensors[0]]

    x = torch.randn(3)
    check(doubled, [x])
    assert torch.equal(bound(doubled, None, [TwoTensor(x, -x)])[0].b, -2 * x)
    assert bound(doubled, None, [x.to("meta")])[0].is_meta
    compiled = torch.compile(lambda x: bound(doubled, None, [x]), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x)[0], 2 * x)
    assert outcomes == {"recorded": 1}


def test_a_call_after_an_error_in_the_recording_or_the_replay(outcomes):
    def picked(_, tensors):
        return [tensors[0].exp().index_select(0, tensors[1])]

    for _ in range(2):
        with torch.autocast("cpu"):
            with pytest.raises(IndexError):
                bound(picked, None, [torch.randn(3), torch.tensor([7])])
            assert torch.is_autocast_enabled("cpu")
            assert torch.is_autocast_cache_enabled()
            check(picked, [torch.randn(3), torch.tensor([1])])
    assert outcomes == {"recorded": 1, "replayed": 1}


def test_a_recording_is_not_disturbed_by_another_thread(outcomes):
    def waits(_, tensors):
        thread = threading.Thread(target=lambda: HIDDEN + 1)
        thread.start(), thread.join()
        return [tensors[0] + 1]

    for _ in range(2):
        check(waits, [torch.randn(3)])
    assert outcomes == {"recorded": 1, "replayed": 1}


def test_on_autograds_thread(triton_device, outcomes):
    for _ in range(2):
        with torch.enable_grad():
            x, weight = gated_inputs(triton_device)
            x.requires_grad_().register_hook(lambda dx, weight=weight: check(gated, [dx, weight])[1])
            x.square().sum().backward()
    assert outcomes == {"recorded": 1, "replayed": 1}


def chain(_, tensors):
    x = tensors[0]
    for _ in range(6):
        x = x.exp().t().neg()
    return [x.sum()]


def peak_bytes(work):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as trace:
        work()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    return torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max()


def test_neither_recording_nor_replay_raises_the_peak_of_memory(outcomes):
    x = torch.randn(256, 256)
    called = peak_bytes(lambda: chain(None, [x]))
    for _ in range(2):
        assert x.nbytes < peak_bytes(lambda: bound(chain, None, [x])) <= called
    assert outcomes == {"recorded": 1, "replayed": 1}


def kernels_in_a_row(_, tensors):
    """Of its seven tensors, one is returned and one is read by PyTorch. The first outlives three others."""
    (x,) = tensors
    y = first = functional.swiglu(x, x)
    for _ in range(3):
        y = functional.swiglu(y, x)
    y = functional.swiglu(y[1:], first[1:])
    return [functional.swiglu(y, y).exp(), functional.swiglu(y, x[1:])]


@pytest.mark.parametrize(
    ("max_bytes", "expected"),
    [(1 << 20, [4096, 768, 768]), (2048, [1024, 2048, 1024, 768, 768]), (0, [*[1024] * 4, *[768] * 3])],
)
def test_temporaries_of_kernels_share_an_allocation(max_bytes, expected, triton_device, monkeypatch):
    allocated, allocate = [], recorder._allocator(torch.empty(0, device=triton_device).device)

    def noted(*layout):
        allocated.append((tensor := allocate(*layout)).nbytes)
        return tensor

    monkeypatch.setattr(scratch, "MAX_BYTES", max_bytes)
    monkeypatch.setattr(recorder, "_allocator", lambda device: noted)
    for _ in range(2):
        check(kernels_in_a_row, [torch.randn(4, 64, device=triton_device)])
    assert sorted(allocated) == sorted(expected)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_adapters_are_replayed(dropout, triton_device, outcomes):
    case = Case(lora={"lora_dropout": dropout}, autocast=torch.bfloat16)
    group, parameters = read(case.model(triton_device).values(), case.inputs(triton_device)["x"])
    group, needs = group._replace(autocast=case.autocast), [t.requires_grad for t in parameters]

    def both_ways(_, tensors):
        x, seed, *rest = tensors
        ys, kept = projection.forward(group, rest, x, seed, 0)
        dx, carried = projection.input_gradient(group, rest, kept, seed, 0, ys, needs, True)
        return [dx, *projection.parameter_gradients(group, rest, kept, carried, x, seed, 0, ys, needs)]

    for _ in range(2):
        check(both_ways, [case.inputs(triton_device)["x"], projection.new_seed(triton_device), *parameters])
    assert outcomes == {"recorded": 1, "replayed": 1}


def test_the_cache_is_bounded_and_holds_no_tensor(triton_device, monkeypatch):
    monkeypatch.setattr(module, "_MAX_CACHE_ENTRIES", 2)
    alive = []
    for tokens in (1, 2, 3, 3):
        tensors = gated_inputs(triton_device, tokens)
        alive += map(weakref.ref, [*tensors, *bound(gated, None, tensors)])
    del tensors
    gc.collect()
    assert [reference() for reference in alive] == [None] * 16
    assert len(module._signatures) == len(module._shapes) == 2


@pytest.mark.parametrize(("layers", "recorded", "replayed"), [(1, 0, 0), (6, 0, 0), (20, 4, 13 + 3 * 18)])
def test_changing_lengths_are_recorded_only_where_that_pays(
    layers, recorded, replayed, outcomes, monkeypatch
):
    monkeypatch.setattr(module, "RECORD_AT_CALL", 8)
    for tokens in range(2, 6):
        bound(chain, None, [torch.ones(tokens, 2).t()])  # a first layer whose input has other strides
        for _ in range(layers):
            bound(chain, None, [torch.ones(2, tokens)])
    assert (outcomes["recorded"], outcomes["replayed"]) == (recorded, replayed)


@pytest.mark.gpu
@pytest.mark.parametrize("recorded_before", [False, True])
def test_in_a_cuda_graph(recorded_before, outcomes):
    tensors, graph = gated_inputs("cuda"), torch.cuda.CUDAGraph()
    bound(gated, None, tensors) if recorded_before else gated(None, tensors)
    with torch.cuda.graph(graph):  # on a stream of its own
        results = bound(gated, None, tensors) + bound(gated, None, tensors)
    tensors[0].normal_()
    graph.replay()
    assert all(map(torch.equal, results, 2 * gated(None, tensors)))
    assert outcomes == {"recorded": 1, "replayed": 1 + recorded_before}


@pytest.mark.gpu
def test_after_running_out_of_memory(outcomes):
    def large(_, tensors):
        return [tensors[0].new_empty(1 << 28).fill_(1)[:4] + tensors[0]]

    x = torch.randn(4, device="cuda")
    for _ in range(2):
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + (64 << 20)
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        try:
            with pytest.raises(torch.OutOfMemoryError):
                bound(large, None, [x])
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        check(large, [x])
    assert outcomes == {"recorded": 1, "replayed": 1}


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_on_another_than_the_current_device(outcomes):
    for _ in range(2):
        check(gated, gated_inputs("cuda:1"))
    assert outcomes == {"recorded": 1, "replayed": 1}
