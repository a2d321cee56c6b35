"""Projections against the real PEFT and bitsandbytes modules, and through every kind of fault."""

import copy
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from liger.blocks import projection
from support import layouts
from support.compare import assert_identical, upstream_for
from support.projections import SALT, Case, assert_right, mask_of, ours, read, run

pytestmark = pytest.mark.every_case
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DROPOUT = {"lora_dropout": 0.25}
LOW_RANK = {"low_rank._contract", "low_rank._reduce", "low_rank._expand"}
DRAW, DEQUANTIZE = {"low_rank._dropout_mask"}, {"dequantize._dequantize"}

#: Each case with the kernels that it launches.
CASES = {
    "plain": (Case(bias=True), set()),
    "plain, residual": (Case((48,), residual=BF16), set()),
    "plain, bias and residual": (Case((48,), bias=True, residual=BF16), set()),
    "plain, autocast": (Case(dtype=FP32, bias=True, autocast=BF16), set()),
    "plain, autocast, residual": (Case((48,), dtype=FP32, autocast=FP16, residual=FP32), set()),
    "plain, autocast to the other half": (Case(dtype=FP16, autocast=BF16), set()),
    "fp32 adapters": (Case(lora={}), LOW_RANK),
    "fp32 adapters, autocast": (Case(lora={}, autocast=BF16), LOW_RANK),
    "fp32 adapters on fp16": (Case(dtype=FP16, lora={}), set()),
    "bf16 adapters": (Case(lora={}, adapter_dtype=BF16), LOW_RANK),
    "fp16 adapters": (Case(dtype=FP16, lora={}, adapter_dtype=FP16), LOW_RANK),
    "all fp32": (Case(dtype=FP32, lora=DROPOUT), DRAW),
    "all fp32, autocast": (Case(dtype=FP32, lora={}, autocast=FP16), LOW_RANK),
    "float64": (Case(dtype=torch.float64, lora=DROPOUT, adapter_dtype=torch.float64), set()),
    "some targets": (Case(lora={"target_modules": ["p0", "p2"], **DROPOUT}), LOW_RANK),
    "ranks that differ": (Case(lora={"r": 8, "rank_pattern": {"p1": 40, "p2": 1}, **DROPOUT}), LOW_RANK),
    "a rank past the kernels": (
        Case(lora={"rank_pattern": {"p1": 256}, **DROPOUT}), LOW_RANK - {"low_rank._expand"} | DRAW,
    ),
    "rank 65, autocast": (Case(lora={"r": 65}, autocast=BF16), set()),
    "rsLoRA": (Case(lora={"use_rslora": True, "alpha_pattern": {"p1": 3}}), LOW_RANK),
    "five members": (Case((16, 7, 1, 300, 16), lora={"r": 4, **DROPOUT}), LOW_RANK),
    "dropout, autocast": (Case(lora=DROPOUT, autocast=BF16), LOW_RANK),
    "dropout of all": (Case(lora={"lora_dropout": 1.0}), LOW_RANK),
    "trained biases": (Case(bias=True, lora={"bias": "all", "lora_bias": True}), LOW_RANK),
    "residual": (Case((48,), lora={}, residual=BF16), LOW_RANK),
    "fp32 residual": (Case((48,), dtype=FP32, bias=True, lora={}, autocast=BF16, residual=FP32), LOW_RANK),
    "NF4": (Case(quantized={"compress_statistics": False}, bias=True), DEQUANTIZE),
    "QLoRA": (Case(quantized={}, lora=DROPOUT), LOW_RANK | DEQUANTIZE),
    "QLoRA in FP4, stored as bf16": (
        Case((48,), quantized={"quant_type": "fp4", "quant_storage": BF16}, lora={}, residual=BF16),
        LOW_RANK | DEQUANTIZE,
    ),
    "QLoRA, fp32 stream": (Case(quantized={}, lora={}, x_dtype=FP32, autocast=BF16), LOW_RANK | DEQUANTIZE),
    "QLoRA, computed in fp32": (Case(quantized={"compute_dtype": FP32}, lora={}), LOW_RANK | DEQUANTIZE),
    "QLoRA, computed as the input": (Case(quantized={"compute_dtype": None}, lora={}), LOW_RANK | DEQUANTIZE),
}  # fmt: skip


@pytest.mark.no_launch
@pytest.mark.parametrize("name", CASES)
def test_a_group_gives_what_its_modules_do(name, device, launches, request):
    case, kernels = CASES[name]
    assert_right(case.model(device), case.inputs(device), case.autocast)
    if request.node.callspec.params["device"] == "triton":
        assert launches.keys() == kernels


def some(*names):
    return pytest.mark.parametrize("case", [CASES[name][0] for name in names], ids=names)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("some targets", "aot_eager"),
        *(
            pytest.param(name, "inductor", marks=pytest.mark.long)
            for name in ("plain, autocast", "some targets", "fp32 residual")
        ),
    ],
)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_length_with_the_same_bits(name, backend, triton_device):
    case = CASES[name][0]
    compiled = torch.compile(ours, backend=backend, fullgraph=True, dynamic=True)
    model, seed = case.model(triton_device), projection.new_seed(triton_device)
    for tokens in (5, 9):
        arguments = model, case.inputs(triton_device, tokens), case.autocast, seed
        results, expected = run(compiled, *arguments), run(ours, *arguments)
        for key in [key for key in expected if key.endswith("bias")]:  # the compiler's own sum
            torch.testing.assert_close(results.pop(key), expected.pop(key))
        assert_identical(results, expected)


@pytest.mark.parametrize("form", [*layouts.FORMS, layouts.expanded_scalar])
@some("residual", "some targets")
def test_any_layout_of_inputs_and_incoming_gradients(case, form, triton_device):
    inputs = {name: form(t) for name, t in case.inputs(triton_device).items()}
    assert_right(case.model(triton_device), inputs, upstream=lambda ys: [*map(form, upstream_for(ys))])


def test_parameters_that_are_transposed_or_misaligned(triton_device):
    case = Case(lora={})
    model = case.model(triton_device)
    for i, parameter in enumerate(model.parameters()):
        parameter.data = (layouts.transposed, layouts.offset)[i % 2](parameter.data)
    assert_right(model, case.inputs(triton_device))


@pytest.mark.parametrize(
    ("tokens", "in_features", "widths"),
    [(1, 80, (48,)), (40, 1, (70, 1)), (40, 7, (7,)), (200, 40, (24,)), (3, 260, (257, 4100))],
)
def test_any_size(tokens, in_features, widths, device):
    case = Case(widths, in_features, lora=DROPOUT)
    assert_right(case.model(device), case.inputs(device, tokens))


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [None, BF16])
@pytest.mark.parametrize("rank", [8, 16, 32, 64])
@pytest.mark.parametrize("dropout", [0.0, 0.05])
def test_the_size_of_a_model(dropout, rank, autocast):
    case = Case((4096, 1024, 1024), 2048, lora={"r": rank, "lora_dropout": dropout})
    assert_right(case.model("cuda"), case.inputs("cuda", 3001), autocast)


@pytest.mark.gpu
def test_the_last_row_past_two_to_the_31_elements(alone):
    case = Case((4096,), 4096, lora={})
    model, x = case.model("cuda"), torch.randn((1 << 19) + 3, 4096, dtype=BF16, device="cuda")

    def in_the_last_rows(ys):
        dy = torch.zeros_like(ys[0])
        dy[-3:] = upstream_for([dy[-3:]])[0]
        return [dy]

    few = run(ours, model, {"x": x[-3:]})
    for name, value in run(ours, model, {"x": x}, upstream=in_the_last_rows).items():
        value = value[-3:] if len(value) == len(x) else value
        assert (value - few[name]).float().norm() < 0.01 * few[name].float().norm(), name


@some("plain, autocast", "trained biases", "QLoRA", "fp32 residual")
def test_no_tokens_give_zero_gradients(case, triton_device):
    results = run(ours, case.model(triton_device), case.inputs(triton_device, 0), case.autocast)
    assert results["output 0"].shape == (0, case.widths[0])
    assert results["dx"].shape == (0, case.in_features)
    assert not any(t.any() for t in results.values())


@pytest.mark.parametrize("trained", ["x", "lora_A", "lora_B", "p1.lora", "base_layer.weight", "bias"])
def test_only_the_gradients_that_are_needed_are_computed(trained, triton_device, launches):
    case = Case(bias=True, lora={})
    model = case.model(triton_device)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_right(model, case.inputs(triton_device), frozen=() if trained == "x" else ("x",))
    in_backward = {"x": 1, "lora_A": 2, "lora_B": 1, "p1.lora": 2}.get(trained, 0)
    assert launches["low_rank._contract"] == 1 + in_backward
    assert launches["low_rank._expand"] == 1 + (trained == "x")


@some("dropout, autocast", "fp32 residual", "plain, autocast", "QLoRA")
def test_calls_repeat_their_bits_write_to_no_input_and_ignore_ambient_autocast(case, triton_device):
    model, inputs = case.model(triton_device), case.inputs(triton_device)
    with torch.autocast(triton_device.type, case.autocast, enabled=case.autocast is not None):
        group, tensors = read(model.values(), inputs["x"])
    x, seed, needs = inputs["x"], projection.new_seed(triton_device), [t.requires_grad for t in tensors]
    dys = [torch.randn(len(x), width).to(triton_device, case.residual or BF16) for width in case.widths]
    given = [*tensors, *inputs.values(), seed, *dys]
    before = [t.detach().clone() for t in given]

    @torch.no_grad()
    def everything(outputs):
        ys, kept = projection.forward(group, tensors, x, seed, SALT, inputs.get("residual"), outputs)
        assert len(ys) == (len(dys) if outputs else 0)
        dx, carried = projection.input_gradient(group, tensors, kept, seed, SALT, dys, needs, True)
        gradients = projection.parameter_gradients(group, tensors, kept, carried, x, seed, SALT, dys, needs)
        for tensor, needed, g in zip(tensors, needs, gradients, strict=True):
            assert (g.dtype, g.stride()) == (tensor.dtype, tensor.stride()) if needed else g is None
        return ys, [*kept, dx, *gradients]

    first = everything(True)
    assert_identical(everything(False)[1], first[1])
    torch.full((1 << 16,), torch.nan, device=triton_device)  # freed at once, for the next call to find
    with torch.autocast(triton_device.type, FP16):
        assert_identical(everything(True), first)
    assert_identical([t.detach() for t in given], before)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_tiny_adapter_does_not_break_the_residuals_ties(autocast, device):
    """Two bf16 numbers often sum to a tie. A term that decided those would count for half a last place."""
    (module,) = Case((48,), lora={}).model(device).values()
    module.lora_B["default"].weight.data *= 1e-6
    x, residual = (torch.randn(64, width).to(device, BF16) for width in (80, 48))
    with torch.autocast(device.type, BF16, autocast):
        differs = ours([module], x, residual)[0] != residual + module(x)
    assert differs.float().mean() < 0.01


def test_fp32_adapters_keep_more_bits_than_bf16_has(triton_device):
    case = Case(lora={})
    model, inputs = case.model(triton_device), case.inputs(triton_device)
    results = run(ours, model, inputs)
    truth = run(ours, copy.deepcopy(model).double(), {"x": inputs["x"].double()})
    for name in (name for name in results if "lora" in name):
        assert (results[name] - truth[name]).norm() < 2**-16 * truth[name].norm()


def save_everything(ctx, function, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE


@pytest.mark.parametrize("selective", [False, True], ids=["whole", "selective"])
@some("dropout, autocast", "residual", "QLoRA")
def test_a_checkpoint_repeats_the_draw(case, selective, triton_device):
    model, inputs = case.model(triton_device), case.inputs(triton_device)
    options = (
        {"context_fn": partial(create_selective_checkpoint_contexts, save_everything)} if selective else {}
    )

    def checkpointed(modules, x, **rest):
        return checkpoint(partial(ours, modules, **rest), x, use_reentrant=False, **options)

    results = []
    for function in (ours, checkpointed):
        torch.manual_seed(1)
        results.append(run(function, model, inputs, case.autocast))
    assert_identical(*results)


def test_dropout_is_independent_between_members_calls_and_neighbours(triton_device):
    """The tests above show that the kernels apply these very masks."""
    case, shape = Case(lora={"lora_dropout": 0.05}), (512, 512)
    group, _ = read(case.model(triton_device).values(), case.inputs(triton_device)["x"])
    seeds = [projection.new_seed(triton_device) for _ in range(2)]
    masks = [mask_of(group, seed, member, shape) for seed in seeds for member in range(3)]
    masks += [mask_of(group, seeds[0], 0, shape, SALT + 1), masks[0].roll(1, 0)]
    masks += [masks[0].roll(shift, 1) for shift in (1, 2, 4, 8)]
    dropped = 1 - torch.stack(masks).flatten(1).double().cpu()
    five_sigmas = 5 / dropped.shape[1] ** 0.5
    assert (dropped.mean(1) - 0.05).abs().max() < five_sigmas * (0.05 * 0.95) ** 0.5
    assert (dropped.corrcoef() - torch.eye(len(masks))).abs().max() < five_sigmas


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace.startswith("liger"):
            self.ours.append((function, tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["QLoRA", pytest.param("plain, autocast", marks=pytest.mark.long)])
def test_registrations_pass_opcheck(name, triton_device):
    case = CASES[name][0]._replace(widths=(16,))
    model, inputs = case.model(triton_device), case.inputs(triton_device, 3)
    with Calls() as calls:
        run(ours, model, inputs, case.autocast)
    assert calls.ours
    for function, args in calls.ours:
        torch.library.opcheck(function, args)


@pytest.mark.gpu
@some("dropout, autocast", "QLoRA")
def test_a_cuda_graph_draws_anew_at_each_replay(case):
    model, inputs, side = case.model("cuda"), case.inputs("cuda"), torch.cuda.Stream()
    dys = [torch.randn(37, width, dtype=BF16, device="cuda") for width in case.widths]
    step = partial(run, ours, model, inputs, case.autocast, upstream=lambda ys: dys)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        seed = projection.new_seed("cuda")
        results = step(seed)
    seeds = set()
    for _ in range(2):
        graph.replay()
        seeds.add(seed.item())
        assert_identical(results, step(seed))
    assert len(seeds) == 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(3, 80)}, TypeError, "x has dtype torch.float32 but weight has torch.bfloat16"),
        ({"x": torch.zeros(3, 80).long()}, TypeError, "x has dtype torch.int64"),
        ({"x": torch.zeros(3, 79, dtype=BF16)}, ValueError, r"\(3, 79\), expected \(tokens, 80\)"),
        ({"residual": torch.zeros(37, 47)}, ValueError, r"residual has shape \(37, 47\)"),
    ],
)
def test_misuse_raises_before_any_launch(change, error, message, launches):
    case = Case((48,), lora={})
    with pytest.raises(error, match=message):
        run(
            lambda modules, **inputs: ours(modules, **{**inputs, **change}),
            case.model("cpu"),
            case.inputs("cpu"),
        )
    assert not launches
