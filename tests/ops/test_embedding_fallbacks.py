"""`LigerEmbedding` runs PyTorch's code for what an `nn.Embedding` takes and the op does not."""

import pytest
import torch
from torch import nn

from liger.nn import LigerEmbedding


def modules(table):
    return [cls.from_pretrained(table) for cls in (LigerEmbedding, nn.Embedding)]


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float8_e4m3fn, torch.complex64], ids=str)
def test_a_table_in_a_dtype_that_the_op_refuses(dtype):
    ours, stock = (module(torch.tensor([3, 0, 3])) for module in modules(torch.randn(5, 4).to(dtype)))
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_indices(layout):
    indices = torch.nested.nested_tensor([torch.tensor([1, 2, 1]), torch.tensor([4])], layout=layout)
    torch.testing.assert_close(*(module(indices).unbind() for module in modules(torch.randn(5, 4))))


def test_per_sample_gradients():
    table, indices = torch.randn(5, 4), torch.tensor([[1, 2, 1], [4, 0, 2]])

    def gradients(module):
        def loss(weight, sample):
            return torch.func.functional_call(module, {"weight": weight}, sample).square().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(table, indices)

    torch.testing.assert_close(*map(gradients, modules(table)))


def test_the_checks_do_not_break_the_graph(reference_device):
    ours, stock = modules(torch.randn(5, 4))
    indices = torch.tensor([1, 2, 1])
    torch.testing.assert_close(torch.compile(ours, backend="eager", fullgraph=True)(indices), stock(indices))
