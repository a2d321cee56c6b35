"""Every op under torch.compile, the op checker and activation checkpointing."""

import itertools
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from support.compare import assert_identical, assert_right, run, takes_gradient
from support.table import OBJECTIVES, OPS, every_op, every_row


@every_op
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_one_graph_and_the_same_bits(op, dynamic, triton_device, launches):
    """Dynamo and AOTAutograd make the graph, so every op can afford this. Inductor only takes longer."""
    assert_one_graph(op, "aot_eager", dynamic, triton_device, launches)


@every_op
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.sampled(one_in=32, each_op=False)
def test_inductor_keeps_the_graph_and_the_bits(op, dynamic, triton_device, launches):
    assert_one_graph(op, "inductor", dynamic, triton_device, launches)


@torch._dynamo.config.patch(error_on_recompile=True)
def assert_one_graph(op, backend, dynamic, device, launches):
    ours = op.ours
    compiled = torch.compile(
        lambda **inputs: ours(**inputs), backend=backend, fullgraph=True, dynamic=dynamic
    )
    for length in (5, 7) if dynamic else (5, 5):
        inputs = op.inputs(device, leading=(2, length))
        launches.clear()
        results = assert_right(compiled, op.formula, inputs, frozen=["cos", "sin"])
        assert op.kernels <= launches.keys()
        for name, expected in run(ours, inputs, frozen=["cos", "sin"]).items():
            # Uncompiled, these form their gradients in forward, and scale them afterwards.
            if expected.dim() and (
                name.startswith("output") or op not in (OPS["token_logp"], OPS["token_nll"])
            ):
                assert_identical(results[name], expected)


@pytest.mark.long
@pytest.mark.parametrize("op", OBJECTIVES.values(), ids=OBJECTIVES)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_an_objective_is_one_graph_for_every_length(op, triton_device, launches):
    ours = op.ours
    compiled = torch.compile(lambda **inputs: ours(**inputs), fullgraph=True, dynamic=True)
    for length in (5, 7):
        inputs = op.inputs(triton_device, torch.float32, leading=(3, length))
        torch.testing.assert_close(run(compiled, inputs), run(op.formula, inputs), rtol=1e-4, atol=1e-5)
    assert op.kernels <= launches.keys()


@every_row
@pytest.mark.sampled
def test_the_reference_path_compiles_with_every_gradient(op, reference_device):
    ours = op.ours
    compiled = torch.compile(lambda **inputs: ours(**inputs), backend="aot_eager", fullgraph=True)
    assert_right(compiled, op.formula, op.inputs(reference_device))


@every_op
@pytest.mark.sampled
def test_one_tensor_as_two_arguments_compiles(op, reference_device):
    """A policy and its reference share one frozen head, for example."""
    inputs = op.inputs(reference_device, torch.float32, width=24)
    kinds = {name: (t.shape, t.dtype) for name, t in inputs.items()}
    twins = {b: a for a, b in itertools.combinations(inputs, 2) if kinds[a] == kinds[b]}
    frozen = [a for b, a in twins.items() if b.startswith("teacher") and a != "x"]
    twins.pop("teacher_x", None)
    if op.function == "kl_div":  # its target has to be positive
        inputs["input"] = inputs["target"].abs()

    def aliased(function):
        return lambda **rest: function(**rest, **{b: rest[a] for b, a in twins.items()})

    rest = {name: t for name, t in inputs.items() if name not in twins}
    compiled = torch.compile(aliased(op.ours), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run(compiled, rest, frozen), run(aliased(op.ours), rest, frozen))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.first = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace.startswith("liger"):
            self.first.setdefault(function, tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args))
        return function(*args, **(kwargs or {}))


@every_op
@pytest.mark.sampled(one_in=12)
def test_registrations_pass_opcheck(op, triton_device):
    with Calls() as calls:
        run(op.ours, op.inputs(triton_device, leading=(2, 2)))
    assert calls.first
    for function, args in calls.first.items():
        torch.library.opcheck(function, args)


@every_op
def test_a_traced_graph_holds_our_op_and_refuses_a_backward(op, device):
    """Tracers that see through `autograd.Function` must not end up with silently missing gradients."""
    inputs = op.inputs(device)
    graph = make_fx(lambda *values: op.ours(**dict(zip(inputs, values))))(*inputs.values())
    fresh = [t.requires_grad_(takes_gradient(name, t)) for name, t in op.inputs(device).items()]
    outputs = graph(*fresh)
    assert_identical(outputs, op.ours(**dict(zip(inputs, fresh))))
    with pytest.raises(RuntimeError, match="traced or exported without its backward"):
        torch.utils._pytree.tree_leaves(outputs)[0].sum().backward()


def save_ours(ctx, function, *args, **kwargs):
    ours = function.namespace.startswith("liger")
    return CheckpointPolicy.MUST_SAVE if ours else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "whole": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(create_selective_checkpoint_contexts, save_ours),
    },
}


@every_row
@pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.sampled
def test_checkpointing_changes_nothing(op, options, device):
    inputs = op.inputs(device)

    def gradients(wrap):
        values = [t.detach().requires_grad_(takes_gradient(name, t)) for name, t in inputs.items()]
        outputs = wrap(lambda *values: op.ours(**dict(zip(inputs, values))), *values)
        sum(3 * y.float().square().sum() for y in torch.utils._pytree.tree_leaves(outputs)).backward()
        return [t.grad for t in values]

    assert_identical(gradients(partial(checkpoint, **options)), gradients(lambda f, *values: f(*values)))
