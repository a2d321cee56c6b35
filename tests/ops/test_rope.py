from functools import partial

import pytest
import torch

from liger.functional import rope
from support import formulas, fused
from support.compare import assert_identical, assert_right
from support.table import every_dtype, to


def inputs_of(q, k, table):
    return {"q": torch.randn(q), "k": torch.randn(k), "cos": torch.randn(table), "sin": torch.randn(table)}


def check(inputs, **options):
    return assert_right(partial(rope, **options), partial(formulas.rope, **options), inputs)


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize("half_width", [False, True], ids=["full", "half_width"])
@pytest.mark.parametrize(("features", "rotated"), [(80, 80), (96, 24), (128, 64), (35, 2)])
def test_head_sizes_and_partial_rotation(interleaved, half_width, features, rotated, device):
    table = (2, 3, rotated // 2 if half_width else rotated)
    inputs = to(inputs_of((2, 6, 3, features), (2, 2, 3, features), table), device, torch.bfloat16)
    check(inputs, interleaved=interleaved, half_width=half_width)


LAYOUTS = {
    "one table for all sequences": ((2, 4, 3, 16), (2, 2, 3, 16), (1, 3, 16), 1),
    "one position for all tokens": ((2, 4, 3, 16), (2, 2, 3, 16), (2, 1, 16), 1),
    "tokens first": ((2, 3, 4, 16), (2, 3, 2, 16), (2, 3, 16), 2),
    "a table without a batch": ((2, 4, 3, 16), (2, 2, 3, 16), (3, 16), 0),
    "vision": ((5, 4, 16), (5, 4, 16), (5, 16), -2),
    "more heads than a tile": ((1, 71, 2, 64), (1, 33, 2, 64), (1, 2, 64), 1),
    "keys of another size": ((2, 4, 3, 24), (1, 1, 3, 16), (1, 3, 16), 1),
    "a single angle vector": ((4, 16), (2, 16), (16,), 0),
}


@pytest.mark.parametrize(("q", "k", "table", "unsqueeze_dim"), LAYOUTS.values(), ids=LAYOUTS)
def test_tables_broadcast_as_in_pytorch(q, k, table, unsqueeze_dim, device):
    check(to(inputs_of(q, k, table), device, torch.float32), unsqueeze_dim=unsqueeze_dim)


@every_dtype
def test_forward_has_the_bits_of_the_models_own_function(dtype, device):
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    inputs = to(inputs_of((2, 4, 5, 64), (2, 2, 5, 64), (2, 5, 64)), device, dtype)
    assert_identical(rope(**inputs), apply_rotary_pos_emb(**inputs))


def test_queries_and_keys_of_two_dtypes(device):
    inputs = to(inputs_of((2, 4, 3, 16), (2, 2, 3, 16), (2, 3, 16)), device, torch.bfloat16)
    check({**inputs, "k": inputs["k"].float()})


def test_one_launch_each_way_and_no_change_of_layout(triton_device, launches):
    q, k = (
        torch.randn(2, 5, h, 16, device=triton_device, requires_grad=True).transpose(1, 2) for h in (4, 2)
    )
    outputs = rope(q, k, *torch.randn(2, 1, 5, 16, device=triton_device))
    gradients = torch.autograd.grad(outputs, (q, k), [torch.ones(y.shape, device=y.device) for y in outputs])
    assert [t.stride() for t in (*outputs, *gradients)] == [q.stride(), k.stride()] * 2
    assert launches == {"rope._rope": 2}


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize(("casting_mode", "offset"), [("llama", 0.0), ("gemma", 1.0), ("none", 0.0)])
@pytest.mark.parametrize(
    ("features", "table"), [(80, 80), (128, 64), (96, 24)], ids=["full", "half_width", "partial"]
)
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=str)
def test_fused_with_the_norms(interleaved, casting_mode, offset, features, table, weights, device):
    q, k = (torch.randn(2, 3, heads, features).transpose(1, 2) for heads in (20, 5))
    tables = {f"fixed_{name}": torch.randn(1, 3, table) for name in ("cos", "sin")}
    inputs = to({"q": q, "k": k, **tables}, device, torch.bfloat16)
    inputs.update({f"{x}_weight": torch.randn(features).to(device, weights) for x in "qk"})
    options = {
        "casting_mode": casting_mode,
        "offset": offset,
        "interleaved": interleaved,
        "half_width": table == 64,
    }
    ours = assert_right(partial(fused.norm_rope, **options), partial(formulas.norm_rope, **options), inputs)
    if casting_mode != "none" and weights == torch.bfloat16:
        assert (ours["output 0"] != formulas.norm_rope(**inputs, **options)[0]).float().mean() < 0.005
