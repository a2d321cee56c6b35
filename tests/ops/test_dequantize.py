"""4-bit weights come out as bitsandbytes gives them."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from liger.ops.dequantize.op import dequantize
from liger.ops.dequantize.reference import Scales
from support.compare import assert_identical

pytestmark = pytest.mark.every_case


@pytest.mark.parametrize("double", [False, True], ids=["single", "double"])
@pytest.mark.parametrize(
    ("kind", "shape", "block_size", "dtype", "storage"),
    [
        ("nf4", (130, 256), 64, torch.bfloat16, torch.uint8),
        ("fp4", (130, 256), 32, torch.float32, torch.bfloat16),
        ("nf4", (37, 129), 128, torch.float32, torch.uint8),
        ("fp4", (3, 4096), 4096, torch.float16, torch.float32),
    ],
)
@torch.compiler.set_stance("force_eager")  # bitsandbytes compiles its fallback for odd shapes
def test_the_bits_are_those_of_bitsandbytes(kind, shape, block_size, dtype, storage, double, device):
    options = {"blocksize": block_size, "compress_statistics": double, "quant_storage": storage}
    packed, state = quantize_4bit(torch.randn(shape).to(device, dtype), quant_type=kind, **options)
    nested = (state.state2.code, state.state2.absmax, state.offset) if double else ()
    weight = dequantize(packed, Scales(state.code, state.absmax, *nested), block_size, list(shape), dtype)
    if not weight.is_cuda:  # its vectorised code for CPUs rounds to 16 bits in another way
        state.dtype = torch.float32
    assert_identical(weight, dequantize_4bit(packed, state).to(dtype))


def test_a_shard_of_a_weight_is_refused():
    packed, state = quantize_4bit(torch.randn(4, 64))
    with pytest.raises(ValueError, match="hold 128 elements, expected 256"):
        dequantize(packed[:64], Scales(state.code, state.absmax), 64, [4, 64], torch.float32)
