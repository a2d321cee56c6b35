"""The embedding: runs of every length, the padding's row, and indices outside the table."""

from functools import partial

import pytest
import torch

from liger import functional, nn
from support import formulas
from support.compare import assert_identical, assert_right, run
from support.table import to


def shuffled_runs(*lengths):
    """Row i of the table is read `lengths[i]` times."""
    indices = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    return indices[torch.randperm(len(indices))]


@pytest.mark.parametrize("padding_idx", [None, 0, 4, -1])
@pytest.mark.parametrize("width", [5, 70])
def test_runs_on_both_sides_of_each_tile_and_threshold(padding_idx, width, device):
    indices = shuffled_runs(33, 32, 0, 31, 257, 1, 128, 129, 9, 8, 34)
    inputs = to({"indices": indices, "weight": torch.randn(11, width)}, device, torch.bfloat16)
    ours, formula = (partial(home.embedding, padding_idx=padding_idx) for home in (functional, formulas))
    assert not assert_right(ours, formula, inputs)["dweight"][2].any()


def test_a_frequent_row_is_summed_in_fp32(device):
    """In bf16, a sum of ones stops at 256."""
    weight = torch.zeros(2, 8, dtype=torch.bfloat16, device=device, requires_grad=True)
    functional.embedding(shuffled_runs(1024, 3), weight).sum().backward()
    assert weight.grad.T.tolist() == [[1024, 3]] * 8


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.uint8], ids=str)
def test_indices_of_any_integer_dtype_and_on_the_host(dtype, device):
    inputs = {"indices": shuffled_runs(2, 0, 3), "weight": torch.randn(3, 8, device=device)}
    narrow = {**inputs, "indices": inputs["indices"].to(dtype)}
    assert_identical(run(functional.embedding, narrow), run(formulas.embedding, to(inputs, device, None)))


@pytest.mark.no_launch
@pytest.mark.parametrize("stray", [-1, 3, 2**32 + 1])
def test_an_index_outside_the_table_never_trains_silently(stray, device):
    inputs = {"indices": torch.tensor([2, stray, 0]), "weight": torch.randn(3, 8, device=device)}
    if device.type == "cpu":
        with pytest.raises(IndexError, match=f"indices holds {stray}, expected a row from 0 to 2"):
            run(functional.embedding, inputs)
    else:
        results = run(functional.embedding, inputs)
        assert results["output 0"].isnan().all(1).tolist() == [False, True, False]
        assert results["dweight"].any(1).tolist() == [True, False, True]


@pytest.mark.gpu
@pytest.mark.usefixtures("alone")
def test_a_table_and_an_output_past_2_to_the_31_elements():
    weight = torch.randn(2**19 + 3, 4096, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    y = functional.embedding(torch.arange(len(weight), device="cuda").flip(0), weight)
    assert torch.equal(y, weight.flip(0))
    assert torch.equal(torch.autograd.grad(y, weight, y)[0], weight)


def test_the_modules_padding_stays_zero(device):
    module = nn.LigerEmbedding(5, 3, padding_idx=1).to(device)
    y = module(torch.tensor([[1, 4], [4, 0]], device=device))
    y.sum().backward()
    assert not y[0, 0].any()
    assert module.weight.grad[:, 0].tolist() == [1, 0, 0, 0, 2]


@pytest.mark.parametrize(
    "options", [{}, {"max_norm": 0.5}, {"scale_grad_by_freq": True}, {"sparse": True}], ids=str
)
@pytest.mark.every_case
def test_from_pretrained_has_pytorchs_options(options, triton_device, launches):
    table, indices = torch.randn(4, 8, device=triton_device), shuffled_runs(2, 1, 0, 3).to(triton_device)
    results = []
    for kind in (nn.LigerEmbedding, torch.nn.Embedding):
        module = kind.from_pretrained(table.clone(), freeze=False, padding_idx=1, **options)
        y = module(indices)
        y.square().sum().backward()
        results.append((y, module.weight.grad))
    torch.testing.assert_close(*results)
    assert bool(launches) == (not options)
