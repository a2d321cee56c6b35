"""A planned layer through the kinds of fault that every op must survive, with its launches replayed."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import liger
from liger.core import bound
from support import layouts
from support.compare import assert_close, assert_identical
from support.fp8 import HAS_FP8, emulated
from support.models import assert_planned, small

OWN_GEMM = "LoRA, on our GEMM"
KINDS = {
    "all weights": (False, False),
    "LoRA": (True, False),
    "LoRA, checkpointed": (True, True),
    OWN_GEMM: (True, False),
}
KINDS |= {"FP8": (False, False), "FP8, LoRA, checkpointed": (True, True)} if HAS_FP8 else {}
every_kind = pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=pytest.mark.long if "FP8" in kind else ()) for kind in KINDS]
)


@pytest.fixture(autouse=True)
def _replay_at_once(monkeypatch):
    monkeypatch.setattr(bound, "RECORD_AT_CALL", 1)
    bound.forget()
    yield
    bound.forget()


@pytest.fixture(autouse=True)
def _on_our_gemm(request, launches):
    """It takes no width that is not a multiple of 8."""
    params = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    if params.get("kind") == OWN_GEMM:
        request.getfixturevalue("own_gemm")
    yield
    if params.get("kind") == OWN_GEMM and launches and not params.get("sizes"):
        assert launches["gemm._project"]


def layers(kind, device, dtype=torch.bfloat16, dropout=0.0, **sizes):
    """A stock Qwen3 layer, and a planned one."""
    (lora, checkpointed), model = KINDS[kind], small("qwen3", device, dtype, num_hidden_layers=1, **sizes)
    if checkpointed:
        model.activation_checkpointing_enable()
    stock = model.model.layers[0]
    if lora:
        targets = [name for name, _ in stock.named_modules() if name.endswith("_proj")]
        config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False, lora_dropout=dropout)
        inject_adapter_in_model(config, stock)
    liger.apply(ours := copy.deepcopy(stock), fp8="FP8" in kind and "force")
    return emulated(stock) if "FP8" in kind else stock, ours


def inputs(layer, leading=(2, 5)):
    weight, size = layer.input_layernorm.weight, layer.self_attn.head_dim
    angles = torch.randn(*leading, size // 2).repeat(1, 1, 2)
    made = {"x": torch.randn(*leading, len(weight)), "cos": angles.cos(), "sin": angles.sin()}
    return {name: t.to(weight) for name, t in {**made, "dy": torch.randn_like(made["x"])}.items()}


def run(layer, x, cos, sin, dy, call=None):
    """The output, and every gradient as one vector."""
    x = x.detach().requires_grad_()
    y = (layer if call is None else call)(x, position_embeddings=(cos, sin))
    dx, *rest = torch.autograd.grad(y, [x, *(p for p in layer.parameters() if p.requires_grad)], dy)
    return {"y": y.detach(), "dx": dx, "dparameters": torch.cat([g.flatten() for g in rest])}


def assert_right(stock, ours, given):
    truth = run(copy.deepcopy(stock).double(), **{name: t.double() for name, t in given.items()})
    eager, before = run(stock, **given), bound.outcomes["replayed"]
    first, second = run(ours, **given), run(ours, **given)
    for name, result in first.items():
        assert_close(name, result, eager[name], truth[name], torch.finfo(result.dtype).eps)
    assert_identical(second, first)
    assert bound.outcomes["replayed"] - before >= 4
    assert_planned(ours)


@every_kind
@pytest.mark.parametrize("form", layouts.FORMS)
def test_tensor_forms(kind, form, device):
    stock, ours = layers(kind, device)
    given = inputs(stock)
    run(ours, **given)  # what is recorded for dense tensors must not serve the others
    assert_right(stock, ours, {name: form(t) for name, t in given.items()})


@every_kind
@pytest.mark.parametrize(
    ("leading", "sizes"),
    [((1, 2), {}), ((3, 47), {"hidden_size": 36, "intermediate_size": 37, "head_dim": 80})],
    ids=["two tokens", "odd sizes"],
)
def test_sizes(kind, leading, sizes, device):
    if "FP8" in kind:  # odd multiples of 16
        sizes = {name: -(-size // 32) * 32 + 16 for name, size in sizes.items()}
    stock, ours = layers(kind, device, **sizes)
    assert_right(stock, ours, inputs(stock, leading))


@every_kind
def test_nothing_is_overwritten_and_a_second_backward_equals_the_first(kind, device):
    _, layer = layers(kind, device, dropout=0.2)
    given = inputs(layer)
    kept, x = copy.deepcopy((given, layer.state_dict())), given["x"].requires_grad_()
    y = layer(x, position_embeddings=(given["cos"], given["sin"])) + x  # both get the same incoming gradient
    leaves = [x, *(p for p in layer.parameters() if p.requires_grad)]
    assert_identical(*(torch.autograd.grad(y, leaves, given["dy"], retain_graph=True) for _ in range(2)))
    assert_identical((given, layer.state_dict()), kept)


@every_kind
def test_a_nan_in_one_sequence_comes_out_there_and_nowhere_else(kind, device):
    _, layer = layers(kind, device)
    given = inputs(layer)
    given["x"][1, 0, 3] = torch.nan
    assert run(layer, **given)["y"].isnan().flatten(1).any(1).tolist() == [False, True]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_the_bits_are_the_same(mode, device):
    _, layer = layers("LoRA, checkpointed", device)
    given = inputs(layer)
    expected = run(layer, **given)["y"]
    for _ in range(2):
        with mode():
            assert_identical(layer(given["x"], position_embeddings=(given["cos"], given["sin"])), expected)
    assert_identical(run(layer, **given)["y"], expected)


def test_frozen_weights_cost_no_gradient(reference_device):
    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            made.update(t.shape for t in tree_leaves(result) if torch.is_tensor(t) and not function.is_view)
            return result

    _, layer = layers("all weights", reference_device)
    for frozen in (False, True):
        made = set()
        layer.mlp.requires_grad_(not frozen)
        with Shapes():
            run(layer, **inputs(layer))
        assert made.isdisjoint({(48, 32), (32, 48)}) == frozen
    assert_planned(layer)


@every_kind
@pytest.mark.parametrize("mode", ["static", "dynamic", pytest.param("inductor", marks=pytest.mark.long)])
def test_compiled_whole(kind, mode, triton_device, launches):
    from torch._dynamo.testing import CompileCounterWithBackend

    _, layer = layers(kind, triton_device)
    counter = CompileCounterWithBackend("inductor" if mode == "inductor" else "aot_eager")
    compiled, frames = torch.compile(layer, fullgraph=True, dynamic=mode == "dynamic", backend=counter), []
    for length in (5, 7 if mode == "dynamic" else 5):
        given = inputs(layer, (2, length))
        torch.testing.assert_close(
            run(layer, **given, call=compiled), run(layer, **given), rtol=2e-2, atol=2e-2
        )
        frames.append(counter.frame_count)
    assert frames[0] == frames[1]
    assert_planned(layer)


@every_kind
@pytest.mark.no_launch
def test_on_the_meta_device(kind):
    _, layer = layers(kind, "cpu")
    results = run(layer.to("meta"), **inputs(layer))
    assert (results["y"].shape, results["dx"].shape) == ((2, 5, 32),) * 2
    assert_planned(layer)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda given: {"x": given["x"][..., :16]}, r"weight has shape \(32,\), expected \(16,\)"),
        (lambda given: {"x": given["x"].float()}, "x has dtype torch.float32 but weight has torch.bfloat16"),
        (lambda given: {"cos": given["cos"][:, :3], "sin": given["sin"][:, :3]}, "cos has shape"),
    ],
    ids=["width", "dtype", "tables"],
)
def test_what_the_stock_layer_refuses_is_refused_by_name(change, message, reference_device):
    stock, ours = layers("all weights", reference_device)
    given = inputs(stock)
    with pytest.raises(RuntimeError):
        run(stock, **{**given, **change(given)})
    with pytest.raises((TypeError, ValueError), match=message):
        run(ours, **{**given, **change(given)})


@every_kind
@pytest.mark.gpu
def test_the_host_never_waits_and_freed_memory_does_not_matter(kind):
    _, layer = layers(kind, "cuda", dropout=0.1)
    given, found = inputs(layer, (3, 47)), []
    for i in range(3):
        torch.manual_seed(1)
        poison = [
            torch.full((1 << size,), torch.nan, device="cuda") for size in range(6, 20) for _ in range(8)
        ]
        del poison
        torch.cuda.set_sync_debug_mode("error" if i else "default")
        try:
            found.append(run(layer, **given))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_identical(found[1:], found[:1] * 2)


@every_kind
@pytest.mark.gpu
def test_on_a_side_stream_and_in_a_captured_graph(kind):
    _, layer = layers(kind, "cuda")
    if KINDS[kind][1]:  # as in the stock layer, a generator's state cannot be read during a capture
        layer._gradient_checkpointing_func.keywords["preserve_rng_state"] = False
    given, fresh, side = inputs(layer), inputs(layer), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        expected = run(layer, **fresh)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        results = run(layer, **given)
    for name in given:
        given[name].copy_(fresh[name])
    graph.replay()
    assert_identical(results, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["all weights", "LoRA", OWN_GEMM])
def test_the_last_sequence_of_more_than_2_to_the_31_activations(kind, alone):
    _, layer = layers(kind, "cuda", intermediate_size=16384, initializer_range=0.02)
    given = inputs(layer, (1040, 128))
    whole, last = run(layer, **given), run(layer, **{name: t[-1:] for name, t in given.items()})
    for name in ("y", "dx"):
        assert (whole[name][-1:] - last[name]).norm() <= 2**-6 * last[name].norm(), name
