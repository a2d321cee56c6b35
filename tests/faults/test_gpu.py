"""Every op on streams, in CUDA graphs, and past the limits of 32-bit offsets and of the grid."""

import inspect
import re

import pytest
import torch

from liger import functional
from support.compare import assert_close, assert_identical, in_float64, run, upstream_for
from support.table import OPS, every_dtype, every_op, every_row, to

pytestmark = pytest.mark.gpu


def ones(outputs):
    return [torch.ones_like(y) for y in outputs]


@every_row
@every_dtype
def test_the_host_never_waits(op, dtype):
    inputs = op.inputs("cuda", dtype)
    expected = run(op.ours, inputs, upstream=ones)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(op.ours, inputs, upstream=ones)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(results, expected)


@every_op
def test_a_remembered_kernel_is_not_used_for_another_alignment(op):
    inputs = op.inputs("cuda")
    op.check(inputs)
    for name, t in inputs.items():
        op.check({**inputs, name: torch.cat((t.new_zeros(1), t.flatten()))[1:].view(t.shape)})


@every_row
def test_a_captured_graph_replays_on_new_values(op):
    inputs, fresh = op.inputs("cuda"), op.inputs("cuda")
    expected = run(op.ours, fresh, upstream=ones)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(op.ours, inputs, upstream=ones)
    for name in inputs:
        inputs[name].copy_(fresh[name])
    graph.replay()
    assert_identical(results, expected)


@every_row
def test_work_goes_to_the_current_stream(op):
    inputs = op.inputs("cuda")
    expected = run(op.ours, inputs, upstream=ones)
    late = {name: torch.zeros_like(t) for name, t in inputs.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a launch on another stream would read the zeros
        for name in late:
            late[name].copy_(inputs[name])
        results = run(op.ours, late, upstream=ones)
    torch.cuda.synchronize()
    assert_identical(results, expected)


@every_op
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_work_goes_to_the_tensors_device(op):
    op.check(op.inputs("cuda:1"))


def loss_scaled(outputs):
    """Without a loss scale, the fp16 gradients of a mean over so many tokens are nearly all subnormal."""
    return [g if g.dim() else 16 * g for g in upstream_for(outputs)]


@every_op
@every_dtype
def test_enough_rows_to_fill_the_device(op, dtype):
    # Alpha's gradient is one sum of two million terms that cancel. In `tests/ops` they do not.
    op.check(op.inputs("cuda", dtype, leading=(3, 1111), width=576), frozen=["alpha"], upstream=loss_scaled)


OVER_A_VOCABULARY = {
    name: op for name, op in OPS.items() if re.search("entropy|div|tvd|jsd|token|probs|max", op.function)
}


@pytest.mark.parametrize("op", OVER_A_VOCABULARY.values(), ids=OVER_A_VOCABULARY)
def test_a_vocabulary_of_262144(op):
    is_head = "vocabulary" in inspect.signature(op.make).parameters
    op.check(to(op.make((2, 5), *((64, 262144) if is_head else (262144,))), "cuda", torch.bfloat16))


@pytest.mark.usefixtures("alone")
def test_just_under_2_to_the_31_elements_in_one_row():
    """A count of blocks that rounds up would overflow."""
    x = torch.ones(2**31 - 8, dtype=torch.bfloat16, device="cuda")
    assert (functional.swiglu(x, x) == torch.nn.functional.silu(x[0])).all()
    assert (functional.relu_squared(x) == 1).all()
    assert functional.tvd(x, -x, reduction="mean").item() == pytest.approx(1)


@every_op
@pytest.mark.usefixtures("alone")
def test_past_2_to_the_31_elements_and_65535_sequences(op):
    """Many copies of one sequence: the last one's results must be those of that sequence alone."""
    if torch.cuda.mem_get_info()[1] < 70 << 30:
        pytest.skip("needs 70 GiB of device memory")
    is_head = "vocabulary" in inspect.signature(op.make).parameters
    if "reduction" in inspect.signature(op.bare).parameters:
        op = op._replace(options={**op.options, "reduction": "none" if is_head else "sum"})
    width = 1024 if op.function == "group_norm" else 2048  # it has six channels of that
    small = to(op.make((1, 4), width), "cuda", torch.bfloat16)
    if op.function == "token_nll":
        pytest.skip("its only result is a sum over the copies; `token_logp` runs its kernels")
    if op.function == "embedding":
        pytest.skip("the copies would read the same rows; `tests/ops/test_embedding.py` has its own case")
    copies = 2**31 // next(iter(small.values())).numel() + 3
    shared = [name for name, t in op.make((2, 4), width).items() if len(t) == len(small[name])]
    huge = {
        name: t if name in shared else t.repeat(copies, *[1] * (t.dim() - 1)) for name, t in small.items()
    }
    assert copies > 65535

    def last_only(outputs):
        if outputs[0].dim() == 0:
            return ones(outputs)
        gradients = [torch.zeros_like(y) for y in outputs]
        for gradient, last in zip(gradients, upstream_for([y[-1:] for y in outputs])):
            gradient[-1:] = last
        return gradients

    frozen = ["cos", "sin"]
    ours = run(op.ours, huge, frozen, last_only)
    ours = {
        n: t / copies if t.dim() == 0 else t if n[1:] in shared else t[-1:].clone() for n, t in ours.items()
    }
    del huge
    eager, truth = run(op.formula, small, frozen), run(op.formula, in_float64(small), frozen)
    for name in truth:
        assert_close(name, ours[name], eager[name], truth[name], torch.finfo(torch.bfloat16).eps)
