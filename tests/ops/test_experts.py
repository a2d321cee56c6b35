import math
from functools import partial

import pytest
import torch

from liger.functional import experts
from liger.ops.experts import kernel as kernels
from support import formulas
from support.compare import assert_identical, assert_right, run
from support.table import every_dtype, experts_inputs, to


def check(inputs, **options):
    return assert_right(partial(experts, **options), partial(formulas.experts, **options), inputs)


GATES = {
    "gpt-oss": {"layout": "interleaved", "limit": 1.0, "alpha": 1.702, "lift": 1.0},
    "clamped": {"limit": 0.5},
    "gelu": {"activation": "gelu"},
    "gelu_tanh": {"activation": "gelu_tanh", "layout": "interleaved"},
    "ungated": {"activation": "relu_squared", "layout": "ungated"},
}


@pytest.mark.parametrize("options", GATES.values(), ids=GATES)
@pytest.mark.parametrize("inner", [7, pytest.param(1030, marks=pytest.mark.long)])
def test_each_gate(options, inner, device):
    inputs = experts_inputs((6,), 20, inner=inner)
    if options.get("layout") == "ungated":
        inputs.update({name: inputs[name][:, :inner] for name in ("up_weight", "up_bias")})
    check(to(inputs, device, torch.float32), **options)


ROUTERS = {
    "one expert has none": lambda index: index.masked_fill(index == 1, 2),
    "the first and the last have none": lambda index: index.clamp(1, 3),
    "all on one": lambda index: torch.full_like(index, 3),
    "some elsewhere": lambda index: index.masked_fill(index == 0, 5),
    "all elsewhere": lambda index: torch.full_like(index, 5),
    "int32": lambda index: index.int(),
}


@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
@every_dtype
def test_any_routing(router, dtype, device, monkeypatch):
    monkeypatch.setattr(kernels, "_PAIRS_PER_BLOCK", 64)  # several blocks of pairs
    inputs = to(experts_inputs((70,), 24, experts=5), device, dtype)
    inputs["index"] = router(inputs["index"])
    inputs["weights"] = inputs["weights"].float()  # as many routers give them
    torch.use_deterministic_algorithms(True, warn_only=True)  # what is not written then holds NaN
    try:
        check(inputs)
    finally:
        torch.use_deterministic_algorithms(False)


def test_without_biases_and_in_the_transposed_order(device):
    inputs = {
        n: t for n, t in to(experts_inputs((9,), 24), device, torch.bfloat16).items() if "bias" not in n
    }
    inputs.update({name: inputs[name].mT.contiguous().mT for name in ("up_weight", "down_weight")})
    results = check(inputs)
    assert all(results[f"d{name}"].stride() == inputs[name].stride() for name in ("up_weight", "down_weight"))


def test_frozen_experts_cost_no_gradient(triton_device, launches):
    inputs = to(experts_inputs((9,), 24), triton_device, torch.bfloat16)
    frozen = ["up_weight", "down_weight", "up_bias", "down_bias"]
    assert_right(experts, formulas.experts, inputs, frozen=frozen)
    assert (launches["gemm._grouped_gemm"], launches["gemm._grouped_outer"]) == (4, 0)


def test_a_nan_stays_with_its_token_and_its_experts(device):
    inputs = to(experts_inputs((9,), 24, experts=4, choices=1), device, torch.float32)
    inputs["index"][:] = torch.arange(9)[:, None] % 4
    clean = run(experts, inputs)
    inputs["x"][0, 0] = math.nan
    spoiled = run(experts, inputs)
    assert spoiled["output 0"][0].isnan().all()
    assert_identical(*({name: t[1:] for name, t in results.items()} for results in (spoiled, clean)))


@pytest.mark.parametrize("stray", [-1, 4, 2**32 + 1])
@pytest.mark.no_launch
def test_an_expert_that_does_not_exist(stray, device):
    inputs = to(experts_inputs((9,), 24), device, torch.float32)
    clean = run(experts, inputs)
    inputs["index"][0, 1] = stray
    if device.type == "cpu":
        with pytest.raises(ValueError, match=f"index holds {stray}, expected an expert from 0 to 2"):
            experts(**inputs)
    else:
        results = run(experts, inputs)
        assert results["output 0"][0].isnan().all()
        assert_identical(results["output 0"][1:], clean["output 0"][1:])


def test_the_kernels_turn_a_stray_index_into_nan(triton_device, launches, monkeypatch):
    """As on a GPU, where the host does not look at the indices."""
    route = kernels.route
    monkeypatch.setattr(kernels, "route", lambda index, routes: route(index.where(index != 3, 99), routes))
    inputs = to(experts_inputs((9,), 24), triton_device, torch.float32)
    inputs["index"][0, 1] = 3
    assert experts(**inputs).isnan().all(1).tolist() == [True, *[False] * 8]
    assert launches["experts._combine"]


@pytest.mark.gpu
@pytest.mark.parametrize(("count", "inner", "choices"), [(128, 768, 8), (4, 2880, 2)])
def test_many_tiles_for_each_program(count, inner, choices):
    check(to(experts_inputs((3001,), 1024, count, inner, choices), "cuda", torch.bfloat16))


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_the_unused_rows_are_no_anomaly(device):
    inputs = to(experts_inputs((9,), 24, experts=9, choices=1), device, torch.float32)
    inputs["index"].zero_()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.autograd.detect_anomaly():
            check(inputs)
    finally:
        torch.use_deterministic_algorithms(False)
